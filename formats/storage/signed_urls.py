"""Tell apart URLs that differ only in their credentials.

Such a query may sign one file twice, or choose between two. It cannot be stored, and signing afresh changes it, so only
the content can say which. Each file then gets a label in its URL, made of its size and a hash.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from formats.storage import urls, web
from formats.storage.interface import in_parallel
from formats.storage.retries import attempt

_HEAD = 1 << 20


def tell_apart(locations: Iterable[str]) -> dict[str, str]:
    """Map each of a job's locations that `urls.normalize` would take for another to one that stands for its file."""
    by_url = defaultdict[str, list[str]](list)
    for location in dict.fromkeys(filter(urls.is_http, locations)):
        by_url[urls.public_url(location)].append(location)
    replacements: dict[str, str] = {}
    for alike in by_url.values():
        if len(alike) == 1 or not any(map(urls.holds_credentials, alike)):
            continue
        labels = _labels(alike)
        if len(set(labels)) > 1:
            replacements |= dict(zip(alike, map(urls.labelled, alike, labels), strict=True))
    return replacements


def _labels(alike: list[str]) -> list[str]:
    """Label files by their starts, and read to the end only those that start alike."""

    def digest(number: int, count: int | None) -> tuple[int, str]:
        shown = f"{urls.public_url(alike[number])} (number {number + 1} of the {len(alike)} URLs with this path)"
        return attempt("read", shown, lambda: web.digest(alike[number], count))

    digests = dict(enumerate(in_parallel(lambda number: digest(number, _HEAD), range(len(alike)), alike[0])))
    counts = Counter(digests.values())
    unsure = [number for number, head in digests.items() if counts[head] > 1 and head[0] > _HEAD]
    wholes = dict(zip(unsure, in_parallel(lambda number: digest(number, None), unsure, alike[0]), strict=True))
    return [f"file-{size}-{hashed}" for size, hashed in (digests | wholes).values()]
