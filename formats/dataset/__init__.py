"""A dataset: its manifest, its tables and the places of its files, and how one is opened and verified."""

from formats.dataset.open import Dataset, Origin, Snapshot, open_dataset

__all__ = ["Dataset", "Origin", "Snapshot", "open_dataset"]
