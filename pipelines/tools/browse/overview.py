"""A dataset at a glance: its counts, the histograms of its columns, and its versions."""

from typing import NamedTuple

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.manifest import read_manifest
from formats.storage import urls
from pipelines.tools.browse.dataset import BrowsedDataset
from pipelines.tools.browse.histograms import (
    Histogram,
    Histograms,
    column_histograms,
    length_histogram,
    source_histogram,
)
from pipelines.tools.inspection import inspect
from schemas.errors import DamagedError, DatasetError, StorageError
from schemas.manifest import Manifest
from schemas.results import InspectResult

_MOST_VERSIONS = 10


class Overview(NamedTuple):
    """The `leading` histograms are those that most people look for first. `damage` says why columns are left out."""

    summary: InspectResult
    leading: list[Histogram]
    others: list[Histogram]
    sample: Histograms
    damage: str | None
    versions: list[Manifest]


def overview(dataset: BrowsedDataset, of_all_shards: bool) -> Overview:
    summary, table, damage = inspect(dataset.snapshot, details=True, reads_columns=False), dataset.documents, None
    try:
        sample = column_histograms(dataset, table.stored, of_all_shards)
    except DamagedError as error:
        sample, damage = Histograms({}, 0, 0), str(error)
    others = dict(sample.by_name)
    named = table.labels(dataset.manifest.provenance.source_column, "language")
    named += table.labels("domain") or table.labels("url")
    leading = [source_histogram(summary), *(others.pop(field.name) for field in named if field.name in others)]
    return Overview(
        summary=summary,
        leading=[*leading, length_histogram(summary)],
        others=list(others.values()),
        sample=sample,
        damage=damage,
        versions=_versions(dataset.snapshot),
    )


def _versions(snapshot: Snapshot) -> list[Manifest]:
    """Read the newest versions. A reader may have no right to list a folder, and another version may be damaged."""
    layout = snapshot.layout

    def read(name: str) -> Manifest | None:
        try:
            return snapshot.manifest if name == snapshot.manifest.id else read_manifest(layout, name)
        except DatasetError:
            return None

    try:
        files = [] if urls.is_http(layout.root) else storage.walk(layout.url("manifests"), "*.json")
    except StorageError:
        files = []
    newest = sorted(files, key=lambda file: -file.modified)[:_MOST_VERSIONS]
    names = {snapshot.manifest.id, *(urls.base_name(file.url).removesuffix(".json") for file in newest)}
    found = filter(None, storage.in_parallel(read, names, layout.root))
    return sorted(found, key=lambda manifest: -manifest.provenance.sequence)
