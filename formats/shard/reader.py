"""Read a shard. Each block is checked on first use, so opening is cheap and no damaged byte is returned."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
import xxhash

from formats import storage
from formats.documents import Documents, Ids, Int64, Mask
from formats.shard.header import HEADER_SIZE, Header, SectionType, damaged
from formats.storage.faults import reporting

_SCAN_BYTES = 8 << 20
# What shows that a file was written to. A cache marks its copies as used, which moves their `st_ctime`.
_STAMP = attrgetter("st_size", "st_mtime_ns", "st_ctime_ns")
_COPY_STAMP = attrgetter("st_size", "st_mtime_ns")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_MAP_FAILED = ctypes.c_void_p(-1).value


class Shard:
    """A local shard is memory-mapped. A remote one is read by ranges, each checked as it arrives."""

    def __init__(self, url: str, size: int | None = None, name: str | None = None, read_ahead: int = 0) -> None:
        """Open a shard. `name` is what errors call it.

        A remote one needs its `size`, and is fetched in ranges of at least `read_ahead` bytes.
        """
        self.url, self.name, self.read_ahead = url, name or url, read_ahead
        self._map: memoryview | None = None
        self._recent: dict[int, tuple[int, memoryview]] = {}
        if storage.is_local(url):
            with reporting("read", url), open(url, "rb") as file:
                found = os.fstat(file.fileno())
                size, self._map = found.st_size, _map_file(file.fileno(), found.st_size)
            self._stamp_of = _STAMP if self.name == url else _COPY_STAMP
            self._stamp = self._stamp_of(found)
        assert size is not None
        self.size = size
        page = bytes(self._map[:HEADER_SIZE]) if self._map is not None else storage.read(url, 0, HEADER_SIZE)
        self.header = Header.decode(page, size, self.name)
        self.hash = page[-16:].hex()
        self.dtype = np.dtype(f"<u{self.header.width}")
        self.has_targets = SectionType.TARGETS in self.header.sections
        width, self._token_count = self.header.width, self.header.tokens
        self._block_tokens = self.header.block_size // width
        mapped = memoryview(b"") if self._map is None else self._map[HEADER_SIZE:][: self._token_count * width]
        self._mapped_tokens = mapped.cast("H") if width == 2 else mapped.cast("I")
        self._body_end = self.header.sections[SectionType.CHECKSUMS].offset
        self._checked = bytearray(self.header.sections[SectionType.CHECKSUMS].size // 8)

    def __len__(self) -> int:
        return self.header.documents

    def has_changed(self) -> bool:
        """Tell whether a mapped file was written to since it was opened, and so must be opened again.

        The map would show new bytes in blocks that count as checked, and a read past a truncation kills the process.
        """
        if self._map is None:
            return False
        try:
            return bool(self._stamp_of(os.stat(self.url)) != self._stamp)
        except OSError:  # The map of a deleted file stays whole.
            return False

    def tokens(self, start: int, stop: int) -> Ids:
        """Give a read-only view of the tokens from `start` to `stop`."""
        width = self.header.width
        return np.frombuffer(self._section(SectionType.TOKENS, start * width, stop * width), self.dtype)

    @staticmethod
    def gather(shards: Sequence["Shard"], starts: Sequence[int], count: int) -> tuple[Ids, dict[int, int]]:
        """Read a row of `count` tokens from each of some shards of one width, with the lengths of those that ran out.

        This is the loader's hot path: a row in mapped blocks that are checked already costs one slice.
        """
        rows: list[Any] = []
        short, last = {}, count - 1
        for shard, start in zip(shards, starts, strict=True):
            size, checked = shard._block_tokens, shard._checked
            if (
                start + last < shard._token_count
                and last < size
                and checked[start // size]
                and checked[(start + last) // size]
            ):
                rows.append(shard._mapped_tokens[start : start + count])
                continue
            row = shard.tokens(start, min(start + count, shard._token_count))
            if len(row) < count:
                short[len(rows)] = len(row)
                row = np.pad(row, (0, count - len(row)))
            rows.append(row)
        return np.frombuffer(b"".join(rows), shards[0].dtype).reshape(-1, count), short

    def flags(self, section: SectionType, start: int, stop: int) -> Mask | None:
        """Read the target or prefix flags of these tokens, where the shard has them."""
        if section not in self.header.sections:
            return None
        packed = np.frombuffer(self._section(section, start // 8, -(-stop // 8)), np.uint8)
        return np.unpackbits(packed, bitorder="little")[start % 8 : start % 8 + stop - start].view(bool)

    @cached_property
    def offsets(self) -> Int64:
        """Where each document starts, and where the last one ends."""
        offsets = np.frombuffer(self._section(SectionType.OFFSETS, 0, 8 * (len(self) + 1)), "<i8")
        if offsets[0] != 0 or offsets[-1] != self.header.tokens or (offsets[1:] <= offsets[:-1]).any():
            raise damaged(self.name, "its index does not divide its tokens into documents")
        return offsets

    def extent(self, document: int) -> tuple[int, int]:
        """Give where one document starts and ends, without reading the whole index."""
        start, stop = np.frombuffer(self._section(SectionType.OFFSETS, 8 * document, 8 * document + 16), "<i8").tolist()
        if not 0 <= start < stop <= self.header.tokens:
            raise damaged(self.name, "its index does not divide its tokens into documents")
        return start, stop

    def documents_at(self, places: Int64) -> Int64:
        """Find the document that has the token at each of these places."""
        return self.offsets.searchsorted(places, "right") - 1

    def line(self, document: int) -> int:
        """Give the document's line among those that its task read, from 0."""
        return int.from_bytes(self._section(SectionType.LINES, 8 * document, 8 * document + 8), "little")

    def lines(self, start: int, stop: int) -> Int64:
        return np.frombuffer(self._section(SectionType.LINES, 8 * start, 8 * stop), "<i8")

    def runs(self, start: int, stop: int, tokens: int, documents: int = 1 << 62) -> Iterator[tuple[int, int]]:
        """Cut the documents from `start` to `stop` into runs of about so many `tokens`, and at most `documents`."""
        offsets = self.offsets[start : stop + 1].copy()  # The caller may go on after the file has changed.
        first = start
        while start < stop:
            end = first + int(np.searchsorted(offsets, offsets[start - first] + max(tokens, 1)))
            end = min(end, stop, start + documents)
            yield start, end
            start = end

    def documents(self, start: int, stop: int) -> Documents:
        offsets = self.offsets[start : stop + 1]
        first, last = int(offsets[0]), int(offsets[-1])
        targets = self.flags(SectionType.TARGETS, first, last)
        prefix = self.flags(SectionType.PREFIX, first, last)
        return Documents(self.tokens(first, last), np.diff(offsets), targets, prefix)

    def verify(self, vocab_size: int, advance: Callable[[int], None] = lambda size: None) -> None:
        """Check every byte, the index, and each id against the vocabulary. `advance` gets the bytes done."""
        tokens_end = HEADER_SIZE + self.header.tokens * self.header.width
        for start in range(HEADER_SIZE, self._body_end, _SCAN_BYTES):
            data = self._read(0, start, min(start + _SCAN_BYTES, self._body_end))
            if start < tokens_end:
                highest = np.frombuffer(data[: tokens_end - start], self.dtype).max()
                if highest >= vocab_size:
                    raise damaged(self.name, f"it holds id {highest}, beyond its vocabulary of {vocab_size:,}")
            advance(len(data))
        _ = self.offsets
        advance(self.size - (self._body_end - HEADER_SIZE))

    @cached_property
    def _checksums(self) -> memoryview:
        table = self._fetch(self._body_end, self.size)
        if xxhash.xxh3_128_digest(table) != self.header.checksums_hash:
            raise damaged(self.name, "its table of checksums fails its checksum")
        return np.frombuffer(table, "<u8").astype(np.uint64, copy=False).data

    def _section(self, section: SectionType, start: int, stop: int) -> memoryview:
        offset = self.header.sections[section].offset
        return self._read(section, offset + start, offset + stop)

    def _fetch(self, start: int, stop: int) -> memoryview:
        if self._map is not None:
            return self._map[start:stop]
        data = storage.read(self.url, start, stop)
        if len(data) != stop - start:
            raise damaged(self.name, "it is shorter than its header says")
        return memoryview(data)

    def _read(self, section: int, start: int, stop: int) -> memoryview:
        size = self.header.block_size
        first, last = (start - HEADER_SIZE) // size, (stop - HEADER_SIZE + size - 1) // size
        if self._map is not None:
            while (first := self._checked.find(0, first, last)) >= 0:
                offset = HEADER_SIZE + first * size
                self._check(first, self._map[offset : min(offset + size, self._body_end)])
                self._checked[first] = 1
            return self._map[start:stop]
        # Each section keeps its last range, so that reading documents in turn fetches a block once.
        offset, data = self._recent.get(section, (0, memoryview(b"")))
        if not offset <= start <= stop <= offset + len(data):
            offset = HEADER_SIZE + first * size
            if self.read_ahead and section:
                extent = self.header.sections[SectionType(section)]
                end = min(start + self.read_ahead, extent.offset + extent.size)
                last = max(last, (end - HEADER_SIZE + size - 1) // size)
            data = self._fetch(offset, min(HEADER_SIZE + last * size, self._body_end))
            for block in range(first, last):
                self._check(block, data[(block - first) * size :][:size])
            self._recent[section] = offset, data
        return data[start - offset : stop - offset]

    def _check(self, block: int, data: memoryview) -> None:
        if xxhash.xxh3_64_intdigest(data) != self._checksums[block]:
            offset = HEADER_SIZE + block * self.header.block_size
            raise damaged(self.name, f"the block at byte {offset:,} fails its checksum")


class _Pages:
    """Mapped memory, as numpy takes it. It is unmapped when the last view of it goes."""

    def __init__(self, address: int, size: int) -> None:
        is_read_only = True
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, is_read_only)}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False  # A thread may still read at exit.


def _map_file(descriptor: int, size: int) -> memoryview:
    """Give a read-only view of a file's first `size` bytes. The descriptor may then be closed.

    Before Python 3.13, `mmap` keeps a descriptor for each map, so `ulimit -n` would bound the number of open shards.
    """
    if size == 0:
        return memoryview(b"")
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Pages(address, size)).data
