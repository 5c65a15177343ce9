"""What all of a mixture's tasks know of its datasets: their settings, their sources and their columns."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from formats.dataset import Snapshot
from formats.dataset.columns import first_spellings, stored_types
from formats.dataset.layout import Layout
from formats.documents import Int64, offsets_of
from formats.hashes import hash_json
from formats.shard.reader import Shard
from pipelines.job.curating.opening import open_shard
from pipelines.job.packing.replacing import KnownSource, known_sources
from pipelines.job.state import read_data
from schemas.job import Job
from schemas.manifest import ColumnOrigin, Manifest
from schemas.mix import BundleTask, MixSettings


class MergedSources:
    """The sources of all the datasets. A file that several have is listed once.

    No location may decide the mixture's id. So a file is known by its name, size and lines, unless it gave as many
    documents with other tokens. Two files of one name get their datasets' numbers before it, as in `2/part-0.jsonl`.
    """

    def __init__(self, datasets: Sequence[Snapshot]) -> None:
        self._datasets, self._numbers = datasets, list[Int64]()
        self.known, self.lines, owners = list[KnownSource](), list[int](), list[int]()
        alike: dict[tuple[object, ...], list[tuple[int, int, int]]] = defaultdict(list)
        for owner, dataset in enumerate(datasets, 1):
            table, numbers = dataset.sources, []
            counts = np.diff(table.first_line).tolist(), table.documents.tolist(), table.tokens.tolist()
            for source, lines, documents, tokens in zip(known_sources(dataset), *counts, strict=True):
                seen = alike[source.name, source.size, source.split, lines]
                same = (number for number, *theirs in seen if theirs[0] != documents or theirs[1] == tokens)
                numbers.append(number := next(same, len(self.known)))
                if number == len(self.known):
                    seen.append((number, documents, tokens))
                    self.known.append(source)
                    self.lines.append(lines)
                    owners.append(owner)
            self._numbers.append(np.array(numbers, np.int64))
        for _ in datasets:  # A new name may be one that another dataset has.
            clashes = {name for name, uses in Counter(source.name for source in self.known).items() if uses > 1}
            self.known = [
                source._replace(name=f"{owners[number]}/{source.name}") if source.name in clashes else source
                for number, source in enumerate(self.known)
            ]
        self.first_line = offsets_of(self.lines)

    def lines_of(self, dataset: int, lines: Int64) -> Int64:
        """Turn lines among the sources of one dataset into lines among all."""
        sources, within = self._datasets[dataset].sources.place(lines)
        first_lines: Int64 = self.first_line[self._numbers[dataset][sources]]
        return first_lines + within - 1


class MergedColumn(NamedTuple):
    type: Any
    origin: ColumnOrigin


def merged_columns(manifests: Sequence[Manifest]) -> dict[str, MergedColumn]:
    """Join the datasets' columns by name. A measure that some dataset lacks is not known for each document."""
    from formats.dataset.column_types import common_type

    found: dict[str, list[MergedColumn]] = {}
    for manifest in manifests:
        types = stored_types(manifest)
        for group in manifest.provenance.columns:
            for name in group.types:
                found.setdefault(name.lower(), []).append(MergedColumn(types[name], group.origin))
    merged = {}
    for key, name in first_spellings(name for manifest in manifests for name in manifest.column_names()).items():
        origins = [column.origin for column in found[key]]
        is_measure = origins == ["measure"] * len(manifests)
        origin: ColumnOrigin = "measure" if is_measure else "field" if "field" in origins else "annotation"
        merged[name] = MergedColumn(reduce(common_type, (column.type for column in found[key])), origin)
    return merged


def source_column(manifests: Sequence[Manifest]) -> str:
    """Name the column that tells each document's dataset. A dataset's own `source` keeps its name."""
    taken = {name.lower() for manifest in manifests for name in manifest.column_names()}
    names = ("source" if number == 1 else f"source_{number}" for number in count(1))
    return next(name for name in names if name not in taken)


class Mixture:
    """What a process's tasks share."""

    def __init__(self, job: Job) -> None:
        self.settings, self._job = MixSettings.of(job), job
        self.manifests = [each.manifest for each in self.settings.inputs]

    @cached_property
    def sources(self) -> MergedSources:
        return MergedSources([Snapshot(Layout(each.root), each.manifest) for each in self.settings.inputs])

    @cached_property
    def columns(self) -> dict[str, MergedColumn]:
        return merged_columns(self.manifests)

    @cached_property
    def validation(self) -> NDArray[np.uint64]:
        """The hashes of all validation documents, in order."""
        name = self.settings.validation
        return np.frombuffer(read_data(self._job, name) if name else b"", "<u8")

    def open(self, task: BundleTask) -> Shard:
        return open_shard(task.shard, self.manifests[task.dataset].tokenizer)


def task_key(plan: str, stage: str, index: int) -> str:
    """Any change to a mixture changes all its partitions, so a task's key is the whole plan's."""
    return hash_json([plan, stage, index])
