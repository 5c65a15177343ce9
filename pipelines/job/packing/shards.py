"""Write one split's documents into a series of shards."""

import contextlib
from typing import Any

import numpy as np

from formats import storage
from formats.dataset.layout import Layout
from formats.documents import Documents, Int64
from formats.shard.writer import ShardWriter
from schemas.manifest import TokenizerInfo
from schemas.stages import ShardEntry

_WRITE_AHEAD = 4 << 20


class ShardSeries:
    """A shard ends before the document that would take it past `shard_size`. Leaving drops an unfinished one."""

    def __init__(
        self, layout: Layout, tokenizer: TokenizerInfo, shard_size: int, split: str, spares_cache: bool = False
    ) -> None:
        self.entries: list[ShardEntry] = []
        self._layout, self._tokenizer, self._split = layout, tokenizer, split
        self._spares_cache = spares_cache
        self._capacity = shard_size // tokenizer.token_width
        self._cleanup = contextlib.ExitStack()
        self._writer: ShardWriter | None = None
        self._handed_over = 0

    def add(self, documents: Documents, lines: Int64) -> None:
        start = 0
        while start < len(documents):
            room = self._capacity - (self._writer.tokens if self._writer else 0)
            stop = int(np.searchsorted(documents.offsets, documents.offsets[start] + room, "right")) - 1
            if stop <= start and self._writer:
                self.finish()
                continue
            stop = max(stop, start + 1)  # A document that is larger than a shard gets one to itself.
            writer = self._writer or self._begin()
            writer.add(documents.slice(start, stop), lines[start:stop])
            self._write_ahead()
            start = stop

    def finish(self) -> None:
        """Publish the shard that is being written, if any."""
        if self._writer:
            entry = self._writer.finish(self._split)
            self._file.close()
            storage.publish(self._path, self._layout.shard(entry.hash))
            self.entries.append(entry)
            self._cleanup.close()
            self._writer = None

    def __enter__(self) -> "ShardSeries":
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.__exit__(*error)  # It turns a full disk's OSError into a `StorageError`.

    def _begin(self) -> ShardWriter:
        self._path = self._cleanup.enter_context(storage.staging(self._layout.url("shards")))
        self._file = self._cleanup.enter_context(open(self._path, "r+b"))  # noqa: SIM115
        self._handed_over = 0
        self._writer = ShardWriter(self._file, self._tokenizer.token_width, self._tokenizer.fingerprint)
        return self._writer

    def _write_ahead(self) -> None:
        if self._file.tell() - self._handed_over > _WRITE_AHEAD and storage.is_local(self._layout.root):
            storage.write_ahead(self._file, 0 if self._spares_cache else self._handed_over)
            self._handed_over = self._file.tell()
