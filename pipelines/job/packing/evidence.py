"""Hold a receipt against the files that it names, before it is reused and before it is committed."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from formats import storage
from formats.dataset.layout import Layout, rejects_path
from formats.hashes import read_checked
from formats.shard.header import HEADER_SIZE, Header, damaged
from formats.shard.reader import Shard
from formats.shard.writer import length_counts
from schemas.errors import DamagedError, DatasetError, NotFoundError
from schemas.job import FIRST_WITH_CHECKSUM, Job
from schemas.manifest import TokenizerInfo
from schemas.stages import EncodeReceipt, EncodeTask, PackSettings, ShardEntry, Tally
from schemas.stored import load

_REDO = "Run the command again, which redoes its task."


def bears_out(job: Job, task: EncodeTask, receipt: EncodeReceipt) -> bool:
    """Tell whether an earlier job's receipt agrees with its files. One with no checksum must prove every number."""
    layout, tokenizer = Layout(job.output), PackSettings.of(job).tokenizer
    try:
        check_lists(layout, receipt)
        for shard in receipt.shards:
            check_header(layout, shard, tokenizer)
        return receipt.version >= FIRST_WITH_CHECKSUM or _proves_its_numbers(layout, receipt)
    except (DamagedError, NotFoundError, ValueError):
        return False


def adds_up(tallies: Sequence[Tally], shards: Sequence[ShardEntry]) -> bool:
    """Tell whether the shards hold as many documents and tokens as were read."""
    read = sum(tally.documents for tally in tallies), sum(tally.tokens for tally in tallies)
    stored = sum(shard.documents for shard in shards), sum(shard.tokens for shard in shards)
    return read == stored


def check_shards(layout: Layout, shards: Iterable[ShardEntry], tokenizer: TokenizerInfo) -> None:
    """Refuse unless each shard is there, with the size and the header that its receipt gives."""
    sizes = {file.url: file.size for file in storage.walk(layout.url("shards"))}

    def check(shard: ShardEntry) -> None:
        url = layout.shard(shard.hash)
        if sizes.get(url) != shard.size:
            raise DatasetError(
                f"{url} is gone since its task ended, so nothing was committed. "
                "Check that every worker sees the same --output, and run the command again."
            )
        check_header(layout, shard, tokenizer)

    for _ in storage.in_parallel(check, dict.fromkeys(shards), layout.root):
        pass


def check_lists(layout: Layout, receipt: EncodeReceipt) -> None:
    if receipt.rejects:
        read_checked(layout.url(rejects_path(receipt.key)), receipt.rejects, _REDO)
    if receipt.drops:
        read_checked(layout.drops(receipt.drops), receipt.drops, _REDO)


def check_header(layout: Layout, shard: ShardEntry, tokenizer: TokenizerInfo) -> None:
    url = layout.shard(shard.hash)
    page = storage.read(url, 0, HEADER_SIZE)
    header = Header.decode(page, shard.size, url)
    found = (page[-16:].hex(), header.documents, header.tokens, header.fingerprint, header.width)
    if found != (shard.hash, shard.documents, shard.tokens, tokenizer.fingerprint, tokenizer.token_width):
        raise damaged(url, "its header differs from its task's receipt")


def _proves_its_numbers(layout: Layout, receipt: EncodeReceipt) -> bool:
    if not adds_up(receipt.tallies, receipt.shards) or not all(map(_leaves_nothing_unproven, receipt.tallies)):
        return False
    task_lines = sum(tally.lines for tally in receipt.tallies)
    rejected_lines = _rejected_lines(layout, receipt)
    for entry in receipt.shards:
        shard = Shard(layout.shard(entry.hash), entry.size)
        if entry.split not in ("train", "val") or entry.lengths != length_counts(np.diff(shard.offsets)):
            return False
        if shard.line(len(shard) - 1) >= task_lines or any(_holds_line(shard, line) for line in rejected_lines):
            return False
    return True


def _leaves_nothing_unproven(tally: Tally) -> bool:
    """Tell whether each count follows from the others. No file shows blank lines, repairs or unknown tokens."""
    records = tally.documents + tally.empty + tally.rejected
    return tally.lines == records and not tally.repaired and not tally.unknown_tokens


def _rejected_lines(layout: Layout, receipt: EncodeReceipt) -> set[int]:
    """Read the lines, among its task's, of a receipt's rejects. Raises ValueError where its tallies have others."""
    tallies, lines = receipt.tallies, set[int]()
    expected_pieces = [piece for piece, tally in enumerate(tallies) for _ in range(tally.rejected)]
    if not expected_pieces:
        return lines
    first_lines = [0, *accumulate(tally.lines for tally in tallies)]
    entries = storage.read(layout.url(rejects_path(receipt.key))).splitlines()
    for entry, expected_piece in zip(entries, expected_pieces, strict=True):
        piece, line, _ = load(entry, tuple[int, int, str])
        if piece != expected_piece or not 0 <= line < tallies[piece].lines or first_lines[piece] + line in lines:
            raise ValueError("a reject is out of place")
        lines.add(first_lines[piece] + line)
    return lines


def _holds_line(shard: Shard, line: int) -> bool:
    document = bisect_left(range(len(shard)), line, key=shard.line)
    return document < len(shard) and shard.line(document) == line
