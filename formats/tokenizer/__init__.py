"""The tokenizer that travels with a dataset and a run."""

from formats.tokenizer.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
