"""`tokenmill find`: each place that has a text, with its file and line."""

from collections.abc import Iterator

from formats.dataset import Dataset, Snapshot
from formats.documents import offsets_of
from formats.search import ShardMatches, pattern_for, scan
from schemas.errors import SettingsError
from schemas.reporter import Progress, WarningKeeper
from schemas.results import FindResult, TextMatch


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
