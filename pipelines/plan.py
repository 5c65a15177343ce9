"""Cut sources into tasks. The plan depends on the sources and the settings, never on the workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec
import xxhash

from formats import storage
from formats.layout import hash_bytes, hash_json
from formats.peers.arrays import even_edges
from formats.sniff import COMPRESSED, HEAD_SIZE, Content, sniff
from pipelines import jsonl, parquet
from schemas.job import Piece, Recipe, Source, Task, dump

_SMALL_SHARE = 16  # A file below this fraction of a task shares one with its neighbours.
_MOST_FILES = 4096  # A group has about this many files at most, since each costs a request.

Cutter = Callable[[Source, int], list[Piece]]


def cut_records(source: Source, task_size: int) -> list[Piece]:
    """A file of records in pieces: byte ranges if it is plain, row groups if it is Parquet, else whole."""
    if source.size > task_size:
        head = storage.read(source.url, 0, HEAD_SIZE)
        content = sniff(head, source.name)
        if content is Content.PARQUET:
            return parquet.cut(source, task_size)
        if content not in COMPRESSED:
            jsonl.check_head(head, source)
            edges = even_edges(source.size, source.size, task_size)
            return [Piece(source=source, size=stop - start, start=start, stop=stop) for start, stop in edges]
    return [Piece(source=source, size=source.size)]


def plan_tasks(sources: Sequence[Source], recipe: Recipe, fingerprint: str, cut: Cutter = cut_records) -> list[Task]:
    """The tasks, which cover the sources in order."""
    remote = next((source.url for source in sources if not storage.is_local(source.url)), "")
    pieces = storage.in_parallel(lambda source: cut(source, recipe.task_size), sources, remote)
    salt = hash_json([msgspec.to_builtins(recipe), fingerprint])
    tasks = []
    for index, group in enumerate(_groups(pieces, recipe.task_size)):
        # A source's name is left out: it can change when other INPUTs are added, and no shard holds it.
        inputs = [
            (p.source.url, p.source.size, p.source.stamp, p.source.split, p.start, p.stop, p.layout) for p in group
        ]
        tasks.append(Task(index=index, key=hash_bytes(dump([salt, inputs])), pieces=tuple(group)))
    return tasks


def _groups(pieces_by_source: Iterable[list[Piece]], task_size: int) -> Iterator[list[Piece]]:
    """A hash of its name decides whether a small file ends its group, so a new file moves no other group's edges."""
    group: list[Piece] = []
    weight = 0
    for pieces in pieces_by_source:
        source = pieces[0].source
        small = len(pieces) == 1 and pieces[0].size * _SMALL_SHARE < task_size
        if group and (not small or group[0].source.split != source.split):
            yield group
            group, weight = [], 0
        if not small:
            yield from ([piece] for piece in pieces)
            continue
        own = max(pieces[0].size, task_size // _MOST_FILES)
        group.append(pieces[0])
        weight += own
        if xxhash.xxh3_64_intdigest(source.name.encode()) % task_size < own or weight >= 3 * task_size:
            yield group
            group, weight = [], 0
    if group:
        yield group
