"""Read every byte that a manifest names, and give up the column files that fail."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import msgspec

from formats import storage
from formats.dataset.columns import LOST_COLUMNS, with_provenance, write_file_table
from formats.dataset.layout import columns_path
from formats.dataset.manifest import update_manifest
from formats.dataset.open import Snapshot
from formats.dataset.tables import LocationTable, ShardTable
from formats.hashes import check_file
from formats.machine import available_cores
from schemas.errors import DamagedError, DatasetError


def verify(snapshot: Snapshot, advance: Callable[[int], None] = lambda size: None) -> list[str]:
    """Return a message for each fault found. `advance` hears of the shard bytes done."""
    manifest, faults = snapshot.manifest, []

    def attempt(check: Callable[[], object]) -> None:
        try:
            check()
        except DatasetError as error:
            faults.append(str(error))

    def shard(table: ShardTable, index: int) -> None:
        snapshot.open_shard(table, index).verify(manifest.tokenizer.vocab_size, advance)

    def checks() -> Iterator[Callable[[], object]]:
        yield lambda: snapshot.sources
        yield lambda: snapshot.tokenizer
        yield lambda: snapshot.table(manifest.provenance.locations, LocationTable.decode)
        if manifest.rejects:
            yield partial(check_file, snapshot.layout.rejects(manifest.rejects), manifest.rejects)
        for listed in snapshot.drop_lists:
            yield partial(check_file, snapshot.layout.drops(listed.hash), listed.hash)
        for group in manifest.provenance.columns:
            try:
                yield from (partial(_check_columns, snapshot, name) for name in filter(None, snapshot.files_of(group)))
            except DatasetError as error:
                faults.append(str(error))
        for split in manifest.splits:
            table = snapshot.shards(split)
            yield from (partial(shard, table, index) for index in range(len(table)))

    pending = checks()
    with storage.RequestThreads(available_cores() if storage.is_local(snapshot.layout.root) else 16) as pool:
        while chunk := list(islice(pending, 1024)):
            list(pool.map(attempt, chunk))
    return sorted(set(faults))


def _check_columns(snapshot: Snapshot, name: str) -> None:
    check_file(snapshot.layout.url(columns_path(name)), name, LOST_COLUMNS)


def forget_damaged_columns(snapshot: Snapshot, warn: Callable[[str], None]) -> None:
    """Take the damaged column files out of a version. Their rows are then null."""

    def if_intact(name: str | None) -> str | None:
        try:
            if name:
                _check_columns(snapshot, name)
        except DamagedError:
            return None
        return name

    groups = []
    for group in snapshot.manifest.provenance.columns:
        try:
            listed = snapshot.files_of(group)
        except DamagedError:
            warn(f"The columns {', '.join(group.types)} are given up, since the table of their files is damaged.")
            continue
        intact = list(storage.in_parallel(if_intact, listed, snapshot.layout.root))
        if lost := intact.count(None) - listed.count(None):
            warn(f"The columns {', '.join(group.types)} are now null in the rows of {lost:,} of their files.")
            origin = "annotation" if group.origin == "measure" else group.origin  # A filter must measure them anew.
            group = msgspec.structs.replace(group, origin=origin, table=write_file_table(snapshot.layout, intact))
        groups.append(group)
    update_manifest(snapshot.layout, snapshot.manifest, with_provenance(snapshot.manifest, columns=tuple(groups)))
