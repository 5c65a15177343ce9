"""`tokenmill inspect`, `show` and `find`: a dataset's counts, its single documents, and the places of a text."""

from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np

from formats import storage
from formats.dataset import Dataset, Snapshot
from formats.documents import offsets_of
from formats.search import ShardMatches, pattern_for, scan
from formats.text import passages
from schemas.errors import DamagedError, DatasetError, SettingsError, require_extra
from schemas.manifest import Manifest
from schemas.reporter import Progress, WarningKeeper
from schemas.results import (
    Distribution,
    FindResult,
    InspectResult,
    MixedCounts,
    ShowResult,
    SourceCounts,
    SplitCounts,
    TextMatch,
)
from schemas.stages import Reject
from schemas.stored import load

_MOST_SOURCES = 20
_MOST_REJECTS = 5
_SAMPLED_SHARDS, _SAMPLED_ROWS = 16, 200_000
_COMMONEST, _VALUE_LENGTH = 5, 80


def summary_fields(snapshot: Snapshot) -> dict[str, Any]:
    """Give the fields of a `DatasetSummary`, from the manifest alone."""
    manifest = snapshot.manifest
    counted = SplitCounts.__struct_fields__
    splits = {name: SplitCounts(**{key: split[key] for key in counted}) for name, split in manifest.splits.items()}
    return {
        "id": manifest.id,
        "kind": manifest.kind,
        **{key: sum(split[key] for split in splits.values()) for key in counted},
        "vocab_size": manifest.tokenizer.vocab_size,
        "token_width": manifest.tokenizer.token_width,
        "splits": splits,
        "records": manifest.records,
        "dropped_by": manifest.records.dropped_by,
        "dropped_tokens": manifest.dropped_tokens,
        "repaired_records": manifest.repaired_records,
        "unknown_tokens": manifest.unknown_tokens,
        "findings": manifest.provenance.findings,
        "tokenizer": manifest.tokenizer,
        "settings": manifest.settings,
        "columns": manifest.column_types,
        "mixture": _mixed_counts(manifest),
        "rejects": manifest.rejects and f"rejects/{manifest.rejects}",
        "url": snapshot.layout.root,
    }


def _mixed_counts(manifest: Manifest) -> dict[str, MixedCounts]:
    total = sum(each.tokens for each in manifest.mixed.values())
    return {
        name: MixedCounts(
            id=each.id, documents=each.documents, tokens=each.tokens, share=each.tokens / total, epochs=each.epochs
        )
        for name, each in manifest.mixed.items()
    }


def inspect(snapshot: Snapshot, details: bool, reads_columns: bool = True) -> InspectResult:
    by_split = (split.lengths for split in snapshot.manifest.splits.values())
    sources = _largest_sources(snapshot) if details else []
    try:
        has_columns = reads_columns and snapshot.manifest.provenance.columns
        distributions, warnings = _distributions(snapshot) if has_columns else {}, []
    except DamagedError as error:
        distributions, warnings = {}, [str(error)]
    return InspectResult(
        **summary_fields(snapshot),
        lengths=list(map(sum, zip_longest(*by_split, fillvalue=0))),
        sources=sources,
        other_sources=len(snapshot.sources.name) - len(sources) if details else 0,
        first_rejects=_first_rejects(snapshot) if details else [],
        distributions=distributions,
        warnings=warnings,
    )


def show(data: Dataset, number: int, only_ids: bool) -> ShowResult:
    if not 0 <= number < len(data):
        raise SettingsError(f"--doc {number} is out of range. Split {data.split!r} has documents 0 to {len(data) - 1}.")
    origin, document = data.origin(number), data.document(number)
    text, parts = None, []
    if not only_ids:
        text = data.decode(document.tokens)
        if document.targets is not None:
            parts = passages(data.decode, document.tokens, document.targets, document.prefix)
    return ShowResult(file=origin.file, line=origin.line, ids=document.tokens.tolist(), text=text, passages=parts)


def _distributions(snapshot: Snapshot) -> dict[str, Distribution]:
    """Describe the stored columns, from rows that are spread evenly over some of the shards."""
    require_extra("pack", "Reading columns", "pyarrow")
    import pyarrow as pa

    from formats.dataset.column_types import flattened

    shards = [columns for split in snapshot.manifest.splits for columns in snapshot.columns(split)]
    shards = shards[:: -(-len(shards) // _SAMPLED_SHARDS)]
    stride, names = -(-sum(columns.rows for columns in shards) // _SAMPLED_ROWS), snapshot.manifest.column_names()
    samples = []
    while shards:  # Each is freed once it is sampled.
        columns = shards.pop()
        rows = np.random.default_rng(0).permutation(columns.rows)[::stride]
        samples.append(pa.table({name: columns[name].take(rows) for name in names}))
    sample = pa.concat_tables(samples)
    return {path: _distribution(values) for name in names for path, values in flattened(name, sample[name])}


def _distribution(values: Any) -> Distribution:
    import pyarrow as pa
    import pyarrow.compute as pc

    from formats.dataset.column_types import converted, python_values

    counts = {"documents": len(values), "nulls": values.null_count}
    values = (pc.list_flatten(values, recursive=True) if pa.types.is_list(values.type) else values).drop_null()
    if pa.types.is_floating(values.type):
        values = values.filter(pc.is_finite(values))
    if not len(values):
        return Distribution(**counts)
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_temporal)
    if any(is_kind(values.type) for is_kind in kinds):
        places = pc.sort_indices(values).take(np.linspace(0, len(values) - 1, 5).round().astype(int))
        return Distribution(**counts, quantiles=python_values(values.take(places)))
    found = pc.value_counts(converted(values, pa.string()))
    commonest = Counter[str]()
    for entry in found.sort("descending", by="counts")[:_COMMONEST].to_pylist():
        commonest[entry["values"][:_VALUE_LENGTH]] += entry["counts"]
    return Distribution(**counts, distinct=len(found), commonest=dict(commonest))


def _largest_sources(snapshot: Snapshot) -> list[SourceCounts]:
    table = snapshot.sources
    largest = np.argsort(-table.tokens, kind="stable")[:_MOST_SOURCES].tolist()
    return [
        SourceCounts(name=table.name[row], documents=table.documents.item(row), tokens=table.tokens.item(row))
        for row in largest
    ]


def _first_rejects(snapshot: Snapshot) -> list[Reject]:
    if not snapshot.manifest.rejects:
        return []
    *lines, _ = storage.read(snapshot.layout.rejects(snapshot.manifest.rejects), 0, 1 << 16).split(b"\n")
    try:
        return [load(line, Reject) for line in lines[:_MOST_REJECTS]]
    except ValueError:
        raise DatasetError(f"The rejects of {snapshot.layout.root} are damaged. Run `tokenmill verify`.") from None


def find(snapshot: Snapshot, text: str, limit: int | None, reporter: WarningKeeper) -> FindResult:
    if limit is not None and limit < 0:
        raise SettingsError(f"--limit cannot be {limit}. Give 0 or more.")
    pattern = pattern_for(text, snapshot.tokenizer, snapshot.layout.root, reporter.warn)
    tables = {split: snapshot.shards(split) for split in snapshot.manifest.splits}
    progress = Progress(reporter, "Searching", sum(int(table.size.sum()) for table in tables.values()))
    count = 0
    matches: list[TextMatch] = []
    for split, table in tables.items():
        dataset, first_documents = Dataset(snapshot, split), offsets_of(table.documents)
        for found in scan(snapshot, split, pattern, progress.advance):
            count += len(found.first)
            room = len(found.first) if limit is None else limit - len(matches)
            if room:
                matches += _placed(found, room, dataset, int(first_documents[found.number]))
    return FindResult(count=count, matches=matches, warnings=reporter.warnings)


def _placed(found: ShardMatches, most: int, dataset: Dataset, first_document: int) -> Iterator[TextMatch]:
    places = found.first[:most]
    documents = found.shard.documents_at(places)
    tokens = places - found.shard.offsets[documents]
    documents += first_document
    for document, token, origin in zip(documents.tolist(), tokens.tolist(), dataset.origins(documents), strict=True):
        yield TextMatch(split=dataset.split, document=document, file=origin.file, line=origin.line, token=token)
