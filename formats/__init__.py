"""Bytes at rest: the shard, the dataset, storage, the embedded tokenizer and other tools' formats."""

from formats.dataset import Dataset, open_dataset
from schemas.errors import TokenmillError

__all__ = ["Dataset", "TokenmillError", "open_dataset"]
