"""Read a shard. Each block is checked when it is first touched, so opening is free and no damaged byte is returned."""

import mmap
import os
from collections.abc import Callable
from functools import cached_property

import numpy as np
import xxhash

from formats import storage
from formats.documents import Documents, Ids, Int64, Mask
from formats.header import HEADER_SIZE, Header, SectionType, damaged

_SCAN_BYTES = 8 << 20


class Shard:
    """A local shard is memory-mapped. A remote one is read by ranges, each checked as it arrives."""

    def __init__(self, url: str, size: int | None = None, name: str | None = None) -> None:
        """`size` is needed for a remote shard. `name` is what errors call it."""
        self.url, self.name = url, name or url
        self._map: memoryview | None = None
        self._recent: dict[int, tuple[int, memoryview]] = {}
        if storage.is_local(url):
            with storage.reporting("read", url), open(url, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                self._map = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b"")
        assert size is not None
        self.size = size
        page = bytes(self._map[:HEADER_SIZE]) if self._map is not None else storage.read(url, 0, HEADER_SIZE)
        self.header = Header.decode(page, size, self.name)
        self.hash = page[-16:].hex()
        self.dtype = np.dtype(f"<u{self.header.width}")
        self.has_targets = SectionType.TARGETS in self.header.sections
        self.token_count, self._block_tokens = self.header.tokens, self.header.block_size // self.header.width
        self._body_end = self.header.sections[SectionType.CHECKSUMS].offset
        self._checked = bytearray(self.header.sections[SectionType.CHECKSUMS].size // 8)

    def __len__(self) -> int:
        return self.header.documents

    def token_bytes(self, start: int, stop: int) -> memoryview:
        """The loader's hot path: a row within one or two blocks that are checked already costs one slice."""
        width, checked = self.header.width, self._checked
        first, last = start // self._block_tokens, (stop - 1) // self._block_tokens
        if 0 <= last - first < 2 and checked[first] and checked[last] and self._map is not None:
            return self._map[HEADER_SIZE + start * width : HEADER_SIZE + stop * width]
        return self._read(SectionType.TOKENS, HEADER_SIZE + start * width, HEADER_SIZE + stop * width)

    def tokens(self, start: int, stop: int) -> Ids:
        """A read-only view of the tokens from `start` to `stop`."""
        return np.frombuffer(self.token_bytes(start, stop), self.dtype)

    def flags(self, kind: SectionType, start: int, stop: int) -> Mask | None:
        """The target or prefix flags of these tokens, where the shard has them."""
        if kind not in self.header.sections:
            return None
        packed = np.frombuffer(self._section(kind, start // 8, -(-stop // 8)), np.uint8)
        return np.unpackbits(packed, bitorder="little")[start % 8 : start % 8 + stop - start].view(bool)

    @cached_property
    def offsets(self) -> Int64:
        """Where each document starts, and where the last one ends."""
        offsets = np.frombuffer(self._section(SectionType.OFFSETS, 0, 8 * (len(self) + 1)), "<i8")
        if offsets[0] != 0 or offsets[-1] != self.header.tokens or (offsets[1:] <= offsets[:-1]).any():
            raise damaged(self.name, "its index does not divide its tokens into documents")
        return offsets

    def line(self, document: int) -> int:
        """The document's line among those that its task read, from 0."""
        return int.from_bytes(self._section(SectionType.LINES, 8 * document, 8 * document + 8), "little")

    def documents(self, start: int, stop: int) -> Documents:
        offsets = self.offsets[start : stop + 1]
        first, last = int(offsets[0]), int(offsets[-1])
        targets, prefix = (self.flags(kind, first, last) for kind in (SectionType.TARGETS, SectionType.PREFIX))
        return Documents(self.tokens(first, last), np.diff(offsets), targets, prefix)

    def verify(self, vocab_size: int, advance: Callable[[int], None] = lambda size: None) -> None:
        """Check every byte, the index, and each id against the vocabulary. `advance` hears of the bytes done."""
        tokens_end = HEADER_SIZE + self.header.tokens * self.header.width
        for start in range(HEADER_SIZE, self._body_end, _SCAN_BYTES):
            data = self._read(0, start, min(start + _SCAN_BYTES, self._body_end))
            if (
                start < tokens_end
                and (top := np.frombuffer(data[: tokens_end - start], self.dtype).max()) >= vocab_size
            ):
                raise damaged(self.name, f"it holds id {top}, beyond its vocabulary of {vocab_size:,}")
            advance(len(data))
        _ = self.offsets
        advance(self.size - (self._body_end - HEADER_SIZE))

    @cached_property
    def _checksums(self) -> memoryview:
        table = self._fetch(self._body_end, self.size)
        if xxhash.xxh3_128_digest(table) != self.header.checksums_hash:
            raise damaged(self.name, "its table of checksums fails its own")
        return np.frombuffer(table, "<u8").astype(np.uint64, copy=False).data

    def _section(self, kind: SectionType, start: int, stop: int) -> memoryview:
        offset = self.header.sections[kind].offset
        return self._read(kind, offset + start, offset + stop)

    def _fetch(self, start: int, stop: int) -> memoryview:
        if self._map is not None:
            return self._map[start:stop]
        data = storage.read(self.url, start, stop)
        if len(data) != stop - start:
            raise damaged(self.name, "it is shorter than its header says")
        return memoryview(data)

    def _read(self, kind: int, start: int, stop: int) -> memoryview:
        size = self.header.block_size
        first, last = (start - HEADER_SIZE) // size, (stop - HEADER_SIZE + size - 1) // size
        if self._map is not None:
            while (first := self._checked.find(0, first, last)) >= 0:
                at = HEADER_SIZE + first * size
                self._check(first, self._map[at : min(at + size, self._body_end)])
                self._checked[first] = 1
            return self._map[start:stop]
        # Each section keeps its last range, so that reading documents in turn fetches a block once.
        at, data = self._recent.get(kind, (0, memoryview(b"")))
        if not at <= start <= stop <= at + len(data):
            at = HEADER_SIZE + first * size
            data = self._fetch(at, min(HEADER_SIZE + last * size, self._body_end))
            for block in range(first, last):
                self._check(block, data[(block - first) * size :][:size])
            self._recent[kind] = at, data
        return data[start - at : stop - at]

    def _check(self, block: int, data: memoryview) -> None:
        if xxhash.xxh3_64_intdigest(data) != self._checksums[block]:
            at = HEADER_SIZE + block * self.header.block_size
            raise damaged(self.name, f"the block at byte {at:,} fails its checksum")
