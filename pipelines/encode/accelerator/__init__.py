"""gigatoken as a faster encoder for byte-level BPE. `tokenizers` stays the reference, and decides the ids."""

from pipelines.encode.accelerator.engine import Accelerator, load_accelerator, try_accelerator

__all__ = ["Accelerator", "load_accelerator", "try_accelerator"]
