"""Name a dataset's shards and a job's benchmarks, so that any worker can open them."""

from collections.abc import Iterator

from formats.dataset import Snapshot
from formats.dataset.layout import Layout, work_path
from formats.dataset.open import open_named_shard
from formats.shard.reader import Shard
from schemas.curation_stages import ShardPlace
from schemas.manifest import TokenizerInfo


def places_of(snapshot: Snapshot, split: str) -> Iterator[tuple[ShardPlace, int]]:
    """Yield each shard of a split, with the line from which its documents' lines count."""
    table = snapshot.shards(split)
    for index in range(len(table)):
        counts = {name: getattr(table, name).item(index) for name in ("size", "documents", "tokens")}
        yield ShardPlace(root=snapshot.layout.root, hash=table.name(index), **counts), table.first_line.item(index)


def open_shard(place: ShardPlace, tokenizer: TokenizerInfo) -> Shard:
    return open_named_shard(Layout(place.root), place.hash, (place.size, place.documents, place.tokens), tokenizer)


def items_path(name: str) -> str:
    return work_path(name, "items")
