"""From the INPUTs that a user names to a list of sources: each file once, in a stable order."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from formats import storage, urls
from formats.layout import FOLDERS
from formats.sniff import COMPRESSED, HEAD_SIZE, Content, sniff
from formats.storage import FileInfo
from schemas.errors import InputError
from schemas.job import Source

_CODEC = r"(gz|gzip|zst|zstd|bz2|xz)"
_DATA_NAME = re.compile(rf"\.(jsonl|json|ndjson|jl|parquet|pq)(\.{_CODEC})?$|(^|/)[^./]+\.{_CODEC}$", re.IGNORECASE)
_HIDDEN = re.compile(r"(^|/)[._]")
_NOT_DATA = re.compile(
    rf"(^|/)({'|'.join(FOLDERS)})/[0-9a-f]{{32}}"  # A Tokenmill dataset's own files, such as the output's.
    r"|(^|/)(manifest|dataset_infos?|dataset_dict|state|metadata|croissant|tokenizer|tokenizer_config)\.json$"
    r"|\.(md|py|ipynb|ya?ml|crc|lock|incomplete|crdownload|part|tmp|bak)$|~$",
    re.IGNORECASE,
)
_HELD_OUT = re.compile(r"(^|[^a-z])(validation|valid|val|test)([^a-z]|$)", re.IGNORECASE)


@dataclass
class Inputs:
    sources: list[Source] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def holds_records(file: FileInfo, name: str) -> bool:
    """Whether a file found in a folder is one to pack: by its name, or failing that by its first bytes."""
    if _DATA_NAME.search(name):
        return True
    content = sniff(storage.read(file.url, 0, HEAD_SIZE), name)
    return content in (Content.JSONL, Content.PARQUET) or content in COMPRESSED


def find_sources(
    inputs: Iterable[str], val: Iterable[str], wanted: Callable[[FileInfo, str], bool] = holds_records
) -> Inputs:
    """A file that both `inputs` and `val` match goes to validation alone."""
    found = Inputs()
    chosen: dict[str, tuple[str, FileInfo, str]] = {}
    passed: dict[str, str] = {}
    for split, patterns in (("val", val), ("train", inputs)):
        for pattern in patterns:
            for file, name in _expand(pattern, wanted, passed):
                other = chosen.get(file.target or file.url)
                if other is None or (other[0] == split and (len(name), other[1].url) > (len(other[2]), file.url)):
                    chosen[file.target or file.url] = split, file, name
    entries = sorted(chosen.values(), key=lambda entry: (entry[0], os.fsencode(entry[1].url)))
    names = _distinct([(file.url, name) for _, file, name in entries])
    found.sources = [
        Source(url=file.url, name=_printable(name), size=file.size, stamp=file.stamp, split=split)
        for (split, file, _), name in zip(entries, names, strict=True)
    ]
    for _, file, _ in entries:
        passed.pop(file.url, None)
    found.passed_over = sorted(map(_printable, passed.values()))

    train = [source.name for source in found.sources if source.split == "train"]
    if not train:
        raise InputError("--val matches every input file, which leaves nothing to train on. Narrow --val.")
    if empty := [source.name for source in found.sources if not source.size]:
        found.warnings.append(f"Empty, so they add nothing: {some(empty)}. Check that they were downloaded whole.")
    if len(train) > 1 and (held_out := [name for name in train if _HELD_OUT.search(name)]):
        found.warnings.append(
            f"Named like validation or test data, yet they would be trained on: {some(held_out)}. "
            "Give them to --val, or narrow INPUT."
        )
    if unread := [name for name in found.passed_over if _DATA_NAME.search(name) and not _NOT_DATA.search(name)]:
        found.warnings.append(f"Passed over, though named like data: {some(unread)}. Name them as INPUT to read them.")
    return found


def some(names: list[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def _expand(
    pattern: str, wanted: Callable[[FileInfo, str], bool], passed: dict[str, str]
) -> list[tuple[FileInfo, str]]:
    """The files of one INPUT with their relative names. A path that exists is never read as a glob."""
    root, rest = urls.normalize(pattern), ""
    shown = root
    info = storage.stat(root)
    if info and not info.is_folder:
        return [(info, urls.base_name(root))]
    while info is None and not urls.is_http(root) and re.search(r"[*?\[]", root.split("://")[-1]):
        root, rest = urls.parent(root), f"{urls.base_name(root)}/{rest}".rstrip("/")
        info = storage.stat(root)
    if info is None:
        raise InputError(f"No file matches {shown}. Check the path; quote a glob, and write ** to cross folders.")
    matcher = storage.glob_pattern(rest) if rest else None
    # What the pattern itself spells out, such as a leading underscore, is wanted.
    hides = not _HIDDEN.search(rest)
    files = []
    top = storage.glob_pattern(rest.partition("/")[0]) if rest and "**" not in rest.partition("/")[0] else None
    for file in storage.walk(root, top):
        name = file.url[len(root.rstrip("/")) + 1 :]
        if matcher is None or any(matcher.match(path) for path in _with_folders(name)):
            files.append((file, name))

    def keep(entry: tuple[FileInfo, str]) -> bool:
        return not (hides and _HIDDEN.search(entry[1])) and not _NOT_DATA.search(entry[1]) and wanted(*entry)

    kept = []
    for entry, verdict in zip(files, storage.in_parallel(keep, files, root), strict=True):
        if verdict:
            kept.append(entry)
        else:
            passed[entry[0].url] = entry[1]
    if not kept:
        others = f" Passed over, as not data: {some(sorted(name for _, name in files))}." if files else ""
        raise InputError(f"No file to read matches {shown}.{others} Check the path, or name a file itself.")
    return kept


def _with_folders(name: str) -> Iterable[str]:
    """The path and each folder above it: a glob that matches a folder takes all that is in it."""
    while name:
        yield name
        name = name.rpartition("/")[0]


def _distinct(files: list[tuple[str, str]]) -> list[str]:
    """The names, with as many folders put in front of equal ones as it takes to tell them apart."""
    names = [name for _, name in files]
    for _ in range(64):
        holders = defaultdict(list)
        for at, name in enumerate(names):
            holders[name].append(at)
        clashes = [at for group in holders.values() if len(group) > 1 for at in group]
        if not clashes:
            break
        for at in clashes:
            names[at] = "/".join(files[at][0].split("/")[-names[at].count("/") - 2 :]).lstrip("/")
    return names


def _printable(name: str) -> str:
    """The same name in every locale."""
    return name if name.isascii() else os.fsencode(name).decode("utf-8", "backslashreplace")
