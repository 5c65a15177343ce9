"""Write a shard as its documents arrive, holding only its index in memory."""

from typing import IO, Any

import numpy as np
import xxhash

from formats.documents import Documents, Int64, Mask, offsets_of
from formats.shard.header import BLOCK_SIZE, HEADER_SIZE, REQUIRED, Header, Section, SectionType, aligned
from schemas.stages import ShardEntry


def length_counts(lengths: Int64) -> tuple[int, ...]:
    """Count, for each k, the documents of 2^k to 2^(k+1) - 1 tokens."""
    return tuple(np.bincount(np.frexp(lengths)[1] - 1).tolist())


class _Bits:
    """Flags packed eight to a byte as they arrive. Tokens that came without any get `default`."""

    def __init__(self, default: bool) -> None:
        self.used = False
        self._default, self._count = default, 0
        self._packed = bytearray()
        self._rest: Mask = np.empty(0, bool)

    def extend(self, start: int, flags: Mask) -> None:
        flags = np.concatenate([self._rest, np.full(start - self._count, self._default), flags])
        self._count += len(flags) - len(self._rest)
        whole = len(flags) & ~7
        self._packed += np.packbits(flags[:whole], bitorder="little").data
        self._rest, self.used = flags[whole:].copy(), True

    def finish(self, count: int) -> bytearray:
        self.extend(count, np.empty(0, bool))
        return self._packed + np.packbits(self._rest, bitorder="little").tobytes()


class ShardWriter:
    """The bytes depend on the documents alone, not on how `add` batches them."""

    def __init__(self, file: IO[bytes], width: int, fingerprint: str, block_size: int = BLOCK_SIZE) -> None:
        self.tokens = 0
        self._file, self._width, self._fingerprint, self._block_size = file, width, fingerprint, block_size
        self._lengths: list[Int64] = []
        self._lines: list[Int64] = []
        self._targets, self._prefix = _Bits(True), _Bits(False)
        self._checksums: list[int] = []
        self._open_block = xxhash.xxh3_64()
        self._written = 0
        file.seek(HEADER_SIZE)

    def add(self, documents: Documents, lines: Int64) -> None:
        """Append documents, none of them empty, with the line that each came from."""
        for bits, flags in ((self._targets, documents.targets), (self._prefix, documents.prefix)):
            if flags is not None:
                bits.extend(self.tokens, flags)
        self._write(np.ascontiguousarray(documents.tokens, f"<u{self._width}"))
        self._lengths.append(documents.lengths)
        self._lines.append(lines)
        self.tokens += len(documents.tokens)

    def finish(self, split: str) -> ShardEntry:
        lengths = np.concatenate(self._lengths)
        parts: dict[int, Any] = {
            SectionType.OFFSETS: offsets_of(lengths).astype("<u8"),
            SectionType.LINES: np.concatenate(self._lines).astype("<u8"),
        }
        for section, bits in ((SectionType.TARGETS, self._targets), (SectionType.PREFIX, self._prefix)):
            if bits.used:
                parts[section] = bits.finish(self.tokens)
        sections = {int(SectionType.TOKENS): Section(REQUIRED, HEADER_SIZE, self._written)}
        for part, data in parts.items():
            sections[part] = Section(REQUIRED, self._pad(), memoryview(data).nbytes)
            self._write(data)
        end = self._pad()
        if self._written % self._block_size:
            self._checksums.append(self._open_block.intdigest())
        table = np.array(self._checksums, "<u8").tobytes()
        sections[SectionType.CHECKSUMS] = Section(REQUIRED, end, len(table))
        counts = (self._width, len(lengths), self.tokens, self._block_size)
        page = Header(*counts, self._fingerprint, xxhash.xxh3_128_digest(table), sections).encode()
        self._file.write(table)
        self._file.seek(0)
        self._file.write(page)
        return ShardEntry(
            hash=page[-16:].hex(),
            split=split,
            size=end + len(table),
            documents=len(lengths),
            tokens=self.tokens,
            lengths=length_counts(lengths),
        )

    def _pad(self) -> int:
        self._write(bytes(aligned(self._written) - self._written))
        return HEADER_SIZE + self._written

    def _write(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        self._file.write(view)
        while view:
            room = self._block_size - self._written % self._block_size
            part, view = view[:room], view[room:]
            self._written += len(part)
            if len(part) == self._block_size:
                self._checksums.append(xxhash.xxh3_64_intdigest(part))
                continue
            self._open_block.update(part)
            if len(part) == room:
                self._checksums.append(self._open_block.intdigest())
                self._open_block.reset()
