"""Find the whole text of a dropped record in the versions that were curated, or say why it is not stored."""

from typing import NamedTuple

import numpy as np

from formats.dataset import Snapshot
from formats.dataset.uncurated import open_uncurated
from formats.documents import offsets_of
from pipelines.tools.browse.text import Document
from pipelines.tools.fates import kept_at, overall_line
from schemas.errors import DamagedError, DatasetError, StorageError
from schemas.manifest import Counterpart, StoredDrop

_PRIVATE_REASONS, _PRIVATE_SETTINGS = ("blocked", "where", "map", "select"), ("blocked_domains", "where", "select")
_WITHOUT_TEXT = ("not-a-page", "wrong-charset", "no-text")


class Stored(NamedTuple):
    """A `document` in some `version`, or the cause of its `absence`."""

    document: Document | None
    absence: str | None = None
    version: Snapshot | None = None


def dropped_text(snapshot: Snapshot, line: int, drop: StoredDrop) -> Stored:
    if drop.reason in _PRIVATE_REASONS:
        return Stored(None, "It may have been dropped for privacy or consent, so this dataset keeps none of its text.")
    if drop.reason in _WITHOUT_TEXT:
        return Stored(None, "It gave no text. The raw file has the response.")
    if not drop.tokens:
        return Stored(None, "It was dropped before it was tokenized, so only the raw file has its whole text.")
    return _uncurated(snapshot, line, drop.tokens, is_exact=snapshot.manifest.is_mixture)


def twin_text(snapshot: Snapshot, twin: Counterpart, tokens: int, beside: Snapshot | None) -> Stored:
    """Find the twin of a drop of so many `tokens`. The version that has the drop has both from before any edit."""
    if twin.dataset:
        return Stored(None, f"It is in another dataset, the one of --against that has the id {twin.dataset}.")
    line = overall_line(snapshot, twin.file, twin.line)
    if documents := _documents_at(beside or snapshot, line):
        return Stored(_nearest(documents, tokens))
    document, absence, _ = _uncurated(snapshot, line, tokens, is_exact=False)
    return Stored(document, absence and f"A later step dropped it too. {absence}")


def _uncurated(snapshot: Snapshot, line: int, tokens: int, is_exact: bool) -> Stored:
    """Go back through the versions that were curated. A job that is private leaves no note, and so ends the search.

    A mixture can have different documents of one line, so there a drop `is_exact` in its number of `tokens`.
    """
    root = snapshot.layout.root
    for curation in reversed(snapshot.manifest.settings.get("curation", [])):
        try:
            earlier = open_uncurated(snapshot)
        except (DamagedError, StorageError) as error:  # A store may let its readers see no working state.
            return Stored(None, f"Its whole text cannot be looked up. {error}")
        if earlier is None:
            if any(key in curation for key in _PRIVATE_SETTINGS):
                return Stored(
                    None,
                    "A curation with --where, --select or --block-domains keeps no text of any drop, since each may "
                    "copy a page that went for privacy or consent.",
                )
            break
        try:
            documents = _documents_at(earlier, line)
        except DatasetError:
            if earlier.layout.root == root:
                return Stored(
                    None, "`tokenmill gc` has removed the uncurated tokens. The same `pack` makes them again."
                )
            return Stored(None, f"It was in {earlier.layout.root}, which has since been moved, removed or replaced.")
        if is_exact and "max_line_repeats" not in curation:
            documents = [document for document in documents if document.length == tokens]
        if documents:
            return Stored(_nearest(documents, tokens), version=earlier)
        snapshot = earlier
    return Stored(
        None,
        "Nothing says where the uncurated text is. This is a published copy, or it was curated from another store or "
        "by an earlier release.",
    )


def _documents_at(snapshot: Snapshot, line: int) -> list[Document]:
    if (kept := kept_at(snapshot, line)) is None:
        return []
    table, numbers = kept.table, np.array(kept.documents)
    firsts = offsets_of(table.documents)
    places = zip((firsts.searchsorted(numbers, "right") - 1).tolist(), numbers.tolist(), strict=True)
    return [Document.of(snapshot.open_shard(table, index), number - int(firsts[index])) for index, number in places]


def _nearest(documents: list[Document], tokens: int) -> Document:
    return min(documents, key=lambda document: abs(document.length - tokens))
