"""Globs, and listing no more of a store than one can match."""

import re
from collections.abc import Callable

from formats.storage.store import FileInfo

# Lists a folder's entries whose names start with a prefix. It may give others too, or for a subfolder its files.
ListLevel = Callable[[str, str], list[FileInfo]]

_MOST_ENTERED = 64  # Each folder costs a request, where a listing of all costs one for a thousand files.


def glob_pattern(pattern: str) -> re.Pattern[str]:
    """Make a matcher of relative paths, in which `**` crosses folders."""
    from fsspec.utils import glob_translate

    return re.compile(glob_translate(re.sub(r"\*\*(?=[^/*])", "**/*", pattern)))


def first_level(glob: str) -> re.Pattern[str] | None:
    """Make a matcher of the names that a glob can start with, unless it can start with any."""
    part = glob.partition("/")[0]
    return glob_pattern(part) if part and "**" not in part else None


def walk_by_levels(
    folder: str, glob: str, list_level: ListLevel, list_all: Callable[[str], list[FileInfo]]
) -> list[FileInfo]:
    """List the files that a glob may match, entering only the folders that it does."""
    matcher = first_level(glob)
    if matcher is None:
        return list_all(folder)
    part, _, rest = glob.partition("/")
    entries = list_level(folder, re.split(r"[*?\[]", part)[0])
    matched = [entry for entry in entries if matcher.match(entry.url[len(folder) + 1 :].partition("/")[0])]
    subfolders = [entry.url for entry in matched if entry.is_folder]
    if len(subfolders) > _MOST_ENTERED:
        return list_all(folder)
    files = [entry for entry in matched if not entry.is_folder]
    for subfolder in subfolders:
        files += walk_by_levels(subfolder, rest, list_level, list_all)
    return files
