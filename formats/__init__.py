"""Bytes at rest: the shard, the dataset, storage, the embedded tokenizer and other tools' formats."""

from typing import TYPE_CHECKING, Any

from schemas.errors import TokenmillError

if TYPE_CHECKING:
    from formats.dataset import Dataset, open_dataset

__all__ = ["Dataset", "TokenmillError", "open_dataset"]


def __getattr__(name: str) -> Any:
    """Import a dataset's reader on first use, so that `--help` does not wait for numpy."""
    if name not in __all__:
        raise AttributeError(f"module 'formats' has no attribute {name!r}")
    from formats import dataset

    return getattr(dataset, name)
