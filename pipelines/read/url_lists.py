"""An INPUT that lists other files, one on each line, such as Common Crawl's `warc.paths.gz`."""

import re
from collections.abc import Iterator

from formats import storage
from formats.storage import FileInfo, urls
from pipelines.read.archives import open_source
from pipelines.read.heads import CODEC_SUFFIX, content_of, fetch_head, suffix_of
from schemas.errors import InputError
from schemas.sources import Source

COMMON_CRAWL = "https://data.commoncrawl.org"
_CRAWL_FILE = re.compile(rf"[^\s\"{{}}<>]+\.(warc|wet)({CODEC_SUFFIX})?(\?\S*)?", re.IGNORECASE)
_SUFFIX, _OTHER_SUFFIXES = ".paths", ("", ".txt", ".list", ".lst", ".gz")


def is_list(source: Source) -> bool:
    """A list is named as one, or is a text whose first lines all name WARC or WET files."""
    suffix = suffix_of(source.name)
    if source.reading.read_as or suffix not in (_SUFFIX, *_OTHER_SUFFIXES):
        return False
    try:
        head = fetch_head(source)
    except InputError:  # Its reader says what is wrong.
        return False
    if suffix == _SUFFIX:
        return not head.data.lstrip().startswith(b"{")
    lines = head.data.decode("utf-8-sig", "replace").splitlines()
    entries = [entry for line in (lines if head.is_whole else lines[:-1]) if (entry := _entry(line))]
    return bool(entries) and all(map(_CRAWL_FILE.fullmatch, entries))


def _entry(line: str) -> str:
    return "" if line.lstrip().startswith("#") else line.strip()


def listed_files(source: Source) -> Iterator[FileInfo]:
    with open_source(source) as file:
        lines = content_of(file, source).read().decode("utf-8-sig", "surrogateescape").splitlines()
    entries = {entry: number for number, line in enumerate(lines, 1) if (entry := _entry(line))}
    if not entries:
        raise InputError(f"{source.url} lists no file. Write a path or a URL on each line.")
    root = _root(source, next((entry for entry in entries if urls.is_local(entry)), ""))

    def described(entry: str) -> FileInfo:
        place = f"{source.url}, line {entries[entry]}"
        is_relative = urls.is_local(entry) and not entry.startswith("/")
        url = urls.normalize(urls.join(root, entry) if is_relative else entry)
        if urls.is_local(url) and not urls.is_local(source.url):
            raise InputError(f"{place} names a file of this machine. Download the list if you mean it to.")
        found = None if "\0" in url else storage.stat(url)
        if found is None or found.is_folder:
            raise InputError(f"{place}: no file is at {url}. Write a path from the list's folder, or a URL.")
        return found

    first = next(iter(entries))
    return storage.in_parallel(described, entries, root if urls.is_local(first) else first)


def _root(source: Source, entry: str) -> str:
    """Find the folder from which the list's paths start. Common Crawl's start from the top of its bucket."""
    folder, top = urls.parent(source.url), entry.partition("/")[0]
    if top != "crawl-data":
        return folder
    above = folder.rpartition("/crawl-data")[0] if "/crawl-data/" in f"{folder}/" else folder
    has_files = above != folder and not urls.is_local(above)
    return above if has_files or storage.stat(urls.join(above, entry)) else COMMON_CRAWL
