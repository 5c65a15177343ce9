import io
import struct
from dataclasses import replace

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from formats.documents import Documents
from formats.shard.header import HEADER_SIZE, REQUIRED, Header, Section, SectionType
from formats.shard.reader import Shard
from formats.shard.writer import ShardWriter
from schemas.errors import DamagedError, DatasetError

FINGERPRINT = "ab" * 16


def shard_bytes(batches, width=2, block_size=64):
    file = io.BytesIO()
    writer = ShardWriter(file, width, FINGERPRINT, block_size)
    for documents in batches:
        writer.add(documents, documents.lengths * 3)
    writer.finish("train")
    return file.getvalue()


def small():
    tokens = np.arange(100, 175)
    return Documents(tokens, np.array([40, 1, 34]), tokens % 3 == 0, tokens % 5 == 0)


def resealed(data, offset, value):
    """The shard with other bytes in its header, and a header checksum that agrees."""
    page = data[:offset] + value + data[offset + len(value) : HEADER_SIZE - 16]
    return page + xxhash.xxh3_128_digest(page) + data[HEADER_SIZE:]


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    path = tmp_path_factory.mktemp("shard") / "one.tok"

    def open_bytes(data):
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        return Shard(str(path))

    return open_bytes


@given(st.data(), st.sampled_from([2, 4]), st.sampled_from([8, 64, 65536]), st.booleans())
def test_round_trip_whatever_the_batches(opened, data, width, block_size, flagged):
    token = st.tuples(st.integers(0, 256**width - 1), st.booleans(), st.booleans())
    lists = data.draw(st.lists(st.lists(token, min_size=1, max_size=40), min_size=2, max_size=12))
    ids, targets, prefix = map(np.array, zip(*(entry for document in lists for entry in document), strict=True))
    documents = Documents(ids, np.array(list(map(len, lists))), *([targets, prefix] if flagged else []))
    at = data.draw(st.integers(1, len(lists) - 1))
    written = shard_bytes([documents.slice(0, at), documents.slice(at, len(lists))], width, block_size)
    assert written == shard_bytes([documents], width, block_size)
    shard = opened(written)
    shard.verify(256**width)
    for number, document in enumerate(lists):
        read = shard.documents(number, number + 1)
        flags = (read.targets, read.prefix) if flagged else ([entry[at] for entry in document] for at in (1, 2))
        assert list(zip(read.tokens, *flags, strict=True)) == document
        assert shard.line(number) == 3 * len(document)


def test_documents_without_flags_among_flagged_ones_are_all_targets(opened):
    plain = Documents(np.array([1, 2, 3]), np.array([3]))
    read = opened(shard_bytes([plain, small(), plain])).documents(0, 5)
    assert read.targets.tolist() == [True] * 3 + small().targets.tolist() + [True] * 3
    assert read.prefix.tolist() == [False] * 3 + small().prefix.tolist() + [False] * 3


def test_a_shard_cut_at_any_length_or_grown_is_refused_on_opening(opened):
    data = shard_bytes([small()])
    for other in [*(data[:length] for length in range(len(data))), data + b"\0"]:
        with pytest.raises(DamagedError, match="one.tok"):
            opened(other)


def test_any_flipped_bit_is_refused(opened):
    data = shard_bytes([small()])
    for byte in range(len(data)):
        for bit in [byte % 8] if 300 < byte < HEADER_SIZE - 16 else range(8):
            damaged = bytearray(data)
            damaged[byte] ^= 1 << bit
            with pytest.raises(DamagedError, match="one.tok"):
                opened(damaged).verify(2**16)


def test_a_block_is_checked_when_touched_and_not_before(opened):
    damaged = bytearray(shard_bytes([small()]))
    damaged[HEADER_SIZE + 70] ^= 1
    shard = opened(damaged)
    assert shard.tokens(0, 32).tolist() == list(range(100, 132))
    for _ in range(2):
        with pytest.raises(DamagedError, match="block at byte 4,160"):
            shard.tokens(31, 33)


@pytest.mark.parametrize("offset", [16, 24, 32, 72, 88, 96])
def test_a_header_that_claims_2_to_the_63_is_refused(opened, offset):
    with pytest.raises(DamagedError):
        opened(resealed(shard_bytes([small()]), offset, struct.pack("<Q", 2**63)))


def test_a_newer_major_version_is_refused_and_a_newer_minor_read(opened):
    data = shard_bytes([small()])
    with pytest.raises(DatasetError, match="version 2.*Upgrade"):
        opened(resealed(data, 8, struct.pack("<H", 2)))
    assert opened(resealed(data, 10, struct.pack("<H", 9))).tokens(0, 1).tolist() == [100]


def test_an_unknown_section_is_skipped_unless_required(opened):
    data, prefix_entry = shard_bytes([small()]), 80 + 4 * 24
    shard = opened(resealed(data, prefix_entry, struct.pack("<II", 99, 0)))
    shard.verify(2**16)
    assert shard.documents(0, 3).prefix is None
    with pytest.raises(DatasetError, match="requires section 99"):
        opened(resealed(data, prefix_entry, struct.pack("<II", 99, REQUIRED)))


def test_an_id_beyond_the_vocabulary_fails_verification(opened):
    with pytest.raises(DamagedError, match="id 174"):
        opened(shard_bytes([small()])).verify(174)


def test_a_sparse_shard_over_4_gib_gives_the_right_values(tmp_path):
    block, count = 1 << 20, 2**31 + 2**20
    last = np.zeros(block // 2, "<u2")
    last[-3:] = 7, 8, 9
    index = np.array([0, count - 3, count, 0, 2**33], "<u8").tobytes()
    hashes = [xxhash.xxh3_64_intdigest(part) for part in (bytes(block), last, index)]
    table = np.array(hashes[:1] * (2 * count // block - 1) + hashes[1:], "<u8").tobytes()
    sizes = {
        SectionType.TOKENS: 2 * count,
        SectionType.OFFSETS: 24,
        SectionType.LINES: 16,
        SectionType.CHECKSUMS: len(table),
    }
    starts = np.cumsum([HEADER_SIZE, *sizes.values()]).tolist()
    sections = {
        kind: Section(REQUIRED, start, size) for (kind, size), start in zip(sizes.items(), starts, strict=False)
    }
    header = replace(
        Header(2, 2, count, block, FINGERPRINT, b"", sections), checksums_hash=xxhash.xxh3_128_digest(table)
    )
    with open(tmp_path / "big.tok", "wb") as file:
        file.write(header.encode())
        file.seek(HEADER_SIZE + 2 * count - block)
        file.write(last.tobytes() + index + table)
    shard = Shard(str(tmp_path / "big.tok"))
    assert shard.size > 4 << 30
    assert (shard.documents(1, 2).tokens.tolist(), shard.line(1)) == ([7, 8, 9], 2**33)
