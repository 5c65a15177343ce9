"""A shard's header: the first page of the file. docs/format.md is the specification."""

import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import xxhash

from schemas.errors import DamagedError, DatasetError
from schemas.stored import for_version

MAGIC = b"\x89TOKMILL"
MAJOR, MINOR = 1, 0
HEADER_SIZE = 4096
BLOCK_SIZE = 64 << 10
REQUIRED = 1

_FIXED = struct.Struct("<8sHHIQQQ16s16sQ")
_ENTRY = struct.Struct("<IIQQ")
_CHECKSUM_AT = HEADER_SIZE - 16


class SectionType(IntEnum):
    TOKENS = 1
    OFFSETS = 2
    LINES = 3
    TARGETS = 4
    PREFIX = 5
    CHECKSUMS = 6


class Section(NamedTuple):
    flags: int
    offset: int
    size: int


def aligned(offset: int) -> int:
    return (offset + 7) & ~7


def damaged(name: str, fault: str) -> DamagedError:
    return DamagedError(
        f"Shard {name} is damaged: {fault}. Restore it from a copy, or delete it and run the "
        "same `tokenmill pack` or `import` again, which redoes only its task."
    )


@dataclass(frozen=True)
class Header:
    """The header holds the hash of the block checksums, so the header's checksum stands for the whole file."""

    width: int
    documents: int
    tokens: int
    block_size: int
    fingerprint: str
    checksums_hash: bytes
    sections: dict[int, Section]

    def encode(self) -> bytes:
        counts = (self.width, self.documents, self.tokens, self.block_size)
        hashes = (bytes.fromhex(self.fingerprint), self.checksums_hash)
        page = _FIXED.pack(MAGIC, MAJOR, MINOR, *counts, *hashes, len(self.sections))
        page += b"".join(_ENTRY.pack(section_type, *section) for section_type, section in self.sections.items())
        page = page.ljust(_CHECKSUM_AT, b"\0")
        return page + xxhash.xxh3_128_digest(page)

    @classmethod
    def decode(cls, page: bytes, size: int, name: str) -> "Header":
        """Parse the first page of a file of `size` bytes, trusting no length before it is checked."""
        if page[: len(MAGIC)] != MAGIC[: len(page)]:
            raise damaged(name, "it does not start with a shard's magic number")
        if len(page) < HEADER_SIZE:
            raise damaged(name, f"it ends after {len(page):,} bytes, inside its header")
        if xxhash.xxh3_128_digest(page[:_CHECKSUM_AT]) != page[_CHECKSUM_AT:]:
            raise damaged(name, "its header fails its checksum")
        major = _FIXED.unpack_from(page)[1]
        return for_version(READERS, major, f"Shard {name} has format", DatasetError)(page, size, name)

    @classmethod
    def _decode_version_1(cls, page: bytes, size: int, name: str) -> "Header":
        width, documents, tokens, block_size, fingerprint, digest, count = _FIXED.unpack_from(page)[3:]
        if width not in (2, 4) or not 0 < documents <= tokens or not 0 < block_size <= 1 << 30 or block_size % 8:
            raise damaged(name, "its header holds impossible counts")
        if _FIXED.size + count * _ENTRY.size > _CHECKSUM_AT:
            raise damaged(name, f"its header claims {count:,} sections")
        sections: dict[int, Section] = {}
        end = HEADER_SIZE
        for section_type, *fields in _ENTRY.iter_unpack(page[_FIXED.size : _FIXED.size + count * _ENTRY.size]):
            section = Section(*fields)
            if section.flags & REQUIRED and section_type not in set(SectionType):
                raise DatasetError(
                    f"Shard {name} requires section {section_type}, unknown to this release. Upgrade Tokenmill."
                )
            if section_type in sections or section.offset != aligned(end):
                raise damaged(name, f"section {section_type} is repeated or out of place")
            sections[section_type], end = section, section.offset + section.size
        if end != size:
            raise damaged(name, f"it has {size:,} bytes where its header accounts for {end:,}")
        header = cls(width, documents, tokens, block_size, fingerprint.hex(), digest, sections)
        header._check_sizes(name)
        return header

    def _check_sizes(self, name: str) -> None:
        present = list(self.sections)
        needed = {SectionType.OFFSETS, SectionType.LINES}
        if present[:1] + present[-1:] != [SectionType.TOKENS, SectionType.CHECKSUMS] or not needed <= set(present):
            raise damaged(name, "a section is missing")
        body = self.sections[SectionType.CHECKSUMS].offset - HEADER_SIZE
        sizes = {
            SectionType.TOKENS: self.tokens * self.width,
            SectionType.OFFSETS: (self.documents + 1) * 8,
            SectionType.LINES: self.documents * 8,
            SectionType.TARGETS: -(-self.tokens // 8),
            SectionType.PREFIX: -(-self.tokens // 8),
            SectionType.CHECKSUMS: -(-body // self.block_size) * 8,
        }
        for section_type, size in sizes.items():
            if section_type in self.sections and self.sections[section_type].size != size:
                raise damaged(
                    name, f"its {section_type.name.lower()} section does not have the size that its counts imply"
                )


# For each major version, what parses a header that has passed its checksum.
READERS = {1: Header._decode_version_1}
