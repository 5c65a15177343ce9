"""Find the records that have a page's URL, for `tokenmill why`."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any
from urllib.parse import quote, unquote

from formats.dataset import Snapshot
from formats.dataset.columns import ColumnReader
from formats.dataset.drops import read_rejects
from pipelines.read.records import page_mark
from schemas.errors import SettingsError


def text_column(snapshot: Snapshot, name: str) -> str | None:
    types = snapshot.manifest.column_types
    return next((found for found in types if found.lower() == name and types[found] == "string"), None)


def is_url(snapshot: Snapshot, record: str) -> bool:
    """A source may be named by its own URL, and a page without its scheme."""
    file, _, number = record.rpartition(":")
    if number.isdecimal():
        return record.lower().startswith(("http:", "https:")) and not snapshot.sources.named(file)
    has_urls = bool(text_column(snapshot, "url"))
    return "://" in record or (has_urls and not file and not snapshot.sources.named(record))


def places_of_page(snapshot: Snapshot, url: str) -> list[tuple[str, int]]:
    """List the records of a URL: those that spell it alike or else the others, and those that were kept first."""
    root, column = snapshot.layout.root, text_column(snapshot, "url")
    if column is None:
        raise SettingsError(f"{root} has no column of URLs. Write FILE:LINE, or pack it with --keep-field url.")
    import pyarrow as pa
    import pyarrow.compute as pc

    from pipelines.tools.query import DropColumns

    spellings = _spellings(url, snapshot.manifest.settings)
    wanted, found = pa.array(spellings), list[tuple[bool, str, int]]()

    def rows_in(columns: ColumnReader) -> Iterator[tuple[int, bool]]:
        urls = columns[column]
        rows = pc.indices_nonzero(pc.is_in(urls, wanted)).to_pylist()
        return ((row, urls[row].as_py() != spellings[0]) for row in rows)

    for columns in (columns for split in snapshot.manifest.splits for columns in snapshot.columns(split)):
        found += [
            (differs, columns["file"][row].as_py(), columns["line"][row].as_py()) for row, differs in rows_in(columns)
        ]
    for listed, files in zip(snapshot.drop_lists, snapshot.column_files[None], strict=True):
        drops = DropColumns(snapshot, listed, files)
        found += [(differs, drops["file"][row].as_py(), drops["line"][row].as_py()) for row, differs in rows_in(drops)]
    marks = tuple(map(page_mark, spellings))
    found += [
        (not each.reason.endswith(marks[0]), each.file, each.line)
        for each in read_rejects(snapshot.layout, snapshot.manifest)
        if each.reason.endswith(marks)
    ]
    if not found:
        raise SettingsError(
            f"No record of {root} has the URL {url!r}. Look for its spelling with `tokenmill query`, as in "
            "\"SELECT url FROM records WHERE url LIKE '%word%'\"."
        )
    return list(dict.fromkeys((file, line) for _, file, line in sorted(found, key=itemgetter(0))))


def _spellings(url: str, settings: dict[str, Any]) -> list[str]:
    """Spell a URL as given, and then as a crawler may have: in either scheme, escaped or not, and with a slash."""
    from pipelines.curate.personal_data import masked

    rest = url.strip().partition("#")[0].split("://", 1)[-1]
    host, slash, path = rest.partition("/")
    paths = [slash + spelled for spelled in (path, quote(path, "%/?&=:@+,;~!$'()*"), unquote(path))]
    endings = [spelled.rstrip("/") + ending for spelled in paths for ending in ("", "/")]
    spellings = [url, *(f"{scheme}://{host.lower()}{ending}" for scheme in ("https", "http") for ending in endings)]
    spellings = [spelled.encode("utf-8", "replace").decode() for spelled in spellings]
    for curation in settings.get("curation", []):
        spellings = masked(spellings, curation["masks"])[0] if "masks" in curation else spellings
    return spellings
