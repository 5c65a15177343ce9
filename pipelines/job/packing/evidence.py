"""Hold a receipt against the files that it names, before it is reused and before it is committed."""

from collections.abc import Iterable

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

_REDO = "Run the command again, which redoes its task."


def bears_out(job: Job, task: EncodeTask, receipt: EncodeReceipt) -> bool:
    """Tell whether an earlier job's receipt agrees with its files. One with no checksum must prove every number."""
    layout, tokenizer = Layout(job.output), PackSettings.of(job).tokenizer
    try:
        check_rejects(layout, receipt)
        for shard in receipt.shards:
            _check_header(layout, shard, tokenizer)
        if receipt.version >= FIRST_WITH_CHECKSUM:
            return True
        return (
            adds_up(receipt.tallies, receipt.shards)
            and all(map(_leaves_nothing_unproven, receipt.tallies))
            and all(_has_its_lengths(layout, shard) for shard in receipt.shards)
        )
    except (DamagedError, NotFoundError):
        return False


def adds_up(tallies: Iterable[Tally], shards: Iterable[ShardEntry]) -> bool:
    """Tell whether the shards hold as many documents and tokens as were read."""
    counts = [(tally.documents, tally.tokens) for tally in tallies]
    counts += [(-shard.documents, -shard.tokens) for shard in shards]
    return not any(map(sum, zip(*counts, strict=True)))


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
        _check_header(layout, shard, tokenizer)

    for _ in storage.in_parallel(check, dict.fromkeys(shards), layout.root):
        pass


def check_rejects(layout: Layout, receipt: EncodeReceipt) -> None:
    if receipt.rejects:
        read_checked(layout.url(rejects_path(receipt.key)), receipt.rejects, _REDO)


def _check_header(layout: Layout, shard: ShardEntry, tokenizer: TokenizerInfo) -> None:
    url = layout.shard(shard.hash)
    page = storage.read(url, 0, HEADER_SIZE)
    header = Header.decode(page, shard.size, url)
    found = (page[-16:].hex(), header.documents, header.tokens, header.fingerprint, header.width)
    if found != (shard.hash, shard.documents, shard.tokens, tokenizer.fingerprint, tokenizer.token_width):
        raise damaged(url, "its header differs from its task's receipt")


def _leaves_nothing_unproven(tally: Tally) -> bool:
    """Tell whether each count follows from the others. No shard shows rejects, repairs or blank lines."""
    has_other_counts = tally.rejected or tally.repaired or tally.unknown_tokens
    return tally.lines == tally.documents + tally.empty and not has_other_counts


def _has_its_lengths(layout: Layout, shard: ShardEntry) -> bool:
    offsets = Shard(layout.shard(shard.hash), shard.size).offsets
    return shard.split in ("train", "val") and shard.lengths == length_counts(np.diff(offsets))
