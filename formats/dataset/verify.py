"""Read every byte that a manifest names."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from formats import storage
from formats.dataset.open import Snapshot
from formats.dataset.tables import LocationTable, ShardTable
from formats.hashes import check_file
from formats.machine import available_cores
from schemas.errors import DatasetError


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
        for split in manifest.splits:
            table = snapshot.shards(split)
            yield from (partial(shard, table, index) for index in range(len(table)))

    pending = checks()
    with storage.RequestThreads(available_cores() if storage.is_local(snapshot.layout.root) else 16) as pool:
        while chunk := list(islice(pending, 1024)):
            list(pool.map(attempt, chunk))
    return sorted(faults)
