"""`tokenmill drops` and `why`: what became of the records."""

import contextlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any

from formats import storage
from formats.dataset import Dataset, Snapshot
from formats.dataset.drops import read_drops
from formats.hashes import check_file
from pipelines.curate.curators import REASONS, is_of_kind
from schemas.errors import SettingsError
from schemas.manifest import Counterpart, StoredDrop
from schemas.results import Drop, RecordPlace, WhyResult
from schemas.rules import Rule
from schemas.stages import Reject
from schemas.stored import load
from schemas.units import plural, some

_SHOWN_TOKENS = 100


def list_drops(snapshot: Snapshot, reason: str | None) -> Iterator[Drop]:
    """Check the `reason` at once, and give the drops as they are read."""
    known = dict.fromkeys([*REASONS, *snapshot.manifest.records.dropped_by])
    wanted = {name for name in known if reason is None or is_of_kind(name, reason.lower())}
    if not wanted:
        raise SettingsError(f"--reason cannot be {reason!r}. Give a filter's name, or one of: {', '.join(known)}.")
    return _drops(snapshot, wanted) if wanted & snapshot.manifest.records.dropped_by.keys() else iter(())


def _drops(snapshot: Snapshot, reasons: set[str]) -> Iterator[Drop]:
    names, first_lines = snapshot.sources.name, snapshot.sources.first_line.tolist()
    for listed in snapshot.drop_lists:
        for line, drop in read_drops(snapshot.layout, listed):
            if drop.reason in reasons:
                source = bisect_right(first_lines, line) - 1
                yield Drop(file=names[source], line=line - first_lines[source] + 1, **_told(drop))


def why(snapshot: Snapshot, record: str) -> WhyResult:
    """Tell the fate of the record at FILE:LINE."""
    file, line = _place_named(snapshot, record)
    place: dict[str, Any] = {"file": file, "line": line}
    overall_line = _overall_line(snapshot, file, line)
    if kept := _kept(snapshot, overall_line):
        data, document = kept
        text = _excerpt(snapshot, data[document], len(data[document]))
        return WhyResult(**place, fate="kept", split=data.split, document=document, text=text)
    if drop := _dropped(snapshot, overall_line):
        return WhyResult(
            **place,
            fate="dropped",
            **_told(drop),
            threshold=_threshold(snapshot, drop),
            text=_excerpt(snapshot, drop.opening, drop.tokens),
            twin_text=_twin_text(snapshot, drop.twin),
            item_text=drop.item.text if drop.item else None,
        )
    if reject := _rejected(snapshot, file, line):
        return WhyResult(**place, fate="rejected", reason=reject.reason)
    return WhyResult(**place, fate="empty")


def _told(drop: StoredDrop) -> dict[str, Any]:
    """Give the fields that a `Drop` and a `WhyResult` share."""
    twin, item = (other and RecordPlace(file=other.file, line=other.line) for other in (drop.twin, drop.item))
    against = drop.twin.dataset if drop.twin else None
    counts = {"tokens": drop.tokens or None, "measure": drop.measure}
    return {"reason": drop.reason, **counts, "twin": twin, "against": against, "item": item}


def _place_named(snapshot: Snapshot, record: str) -> tuple[str, int]:
    file, _, number = record.rpartition(":")
    if not (file and number.isdecimal() and len(number) < 20):
        raise SettingsError(f"The record cannot be {record!r}. Write FILE:LINE, as in part-0.jsonl:12.")
    names, matches = snapshot.sources.name, snapshot.sources.named(file)
    if len(matches) != 1:
        cause = "Several sources end in" if matches else f"{snapshot.layout.root} has no source named"
        raise SettingsError(f"{cause} {file!r}. Give one of: {some(matches or names)}.")
    return matches[0], int(number)


def _overall_line(snapshot: Snapshot, file: str, line: int) -> int:
    source = snapshot.sources.name.index(file)
    first, stop = snapshot.sources.first_line[source : source + 2].tolist()
    if not 1 <= line <= stop - first:
        raise SettingsError(f"{file} has no line {line}. It has {plural(stop - first, 'line')}, which count from 1.")
    return int(first + line - 1)


def _kept(snapshot: Snapshot, line: int) -> tuple[Dataset, int] | None:
    for split in snapshot.manifest.splits:
        data = Dataset(snapshot, split)
        document = bisect_left(range(len(data)), line, key=data.line)
        if document < len(data) and data.line(document) == line:
            return data, document
    return None


def _dropped(snapshot: Snapshot, line: int) -> StoredDrop | None:
    for listed in snapshot.drop_lists:
        if listed.first_line <= line < listed.first_line + listed.lines:
            return next((drop for its_line, drop in read_drops(snapshot.layout, listed) if its_line == line), None)
    return None


def _rejected(snapshot: Snapshot, file: str, line: int) -> Reject | None:
    if not snapshot.manifest.rejects:
        return None
    url = snapshot.layout.rejects(snapshot.manifest.rejects)
    size = check_file(url, snapshot.manifest.rejects)
    with contextlib.closing(storage.reader(url, size)) as entries:
        rejects = (load(entry, Reject) for entry in entries)
        return next((reject for reject in rejects if (reject.file, reject.line) == (file, line)), None)


def _threshold(snapshot: Snapshot, drop: StoredDrop) -> float | None:
    """Find the threshold that a drop failed, in the first curation that would have dropped it."""
    for curation in snapshot.manifest.settings.get("curation", []):
        threshold: float | None = curation.get("thresholds", {}).get(drop.reason)
        if threshold is None or drop.measure is None:
            continue
        is_floor = Rule(drop.reason, threshold).is_floor
        if drop.measure <= threshold if is_floor else drop.measure >= threshold:
            return threshold
    return None


def _twin_text(snapshot: Snapshot, twin: Counterpart | None) -> str | None:
    if twin is None or twin.dataset is not None:
        return None
    kept = _kept(snapshot, _overall_line(snapshot, twin.file, twin.line))
    if kept is None:  # A later curation has dropped it too.
        return None
    data, document = kept
    return _excerpt(snapshot, data[document], len(data[document]))


def _excerpt(snapshot: Snapshot, ids: Any, tokens: int) -> str | None:
    """Decode the first ids of a document that has so many `tokens`."""
    shown = ids[:_SHOWN_TOKENS]
    if not len(shown) or not snapshot.manifest.tokenizer.files:
        return None
    return snapshot.tokenizer.decode(shown) + " ..." * (len(shown) < tokens)
