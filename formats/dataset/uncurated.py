"""A note of the version that a curated one was made from, which has the whole text of what the curators dropped.

It is working state: no version needs it, and a published copy has none.

Storing that text with each drop would double a dataset that loses half its input, and keep what the user meant to lose.
"""

import posixpath
import re

from formats import storage
from formats.dataset.layout import Layout
from formats.dataset.open import Snapshot
from formats.hashes import damaged_file, passes_checksum, with_checksum
from schemas.errors import NotFoundError
from schemas.manifest import Manifest
from schemas.stored import Frozen, dump, load

_STORE_AND_PATH = re.compile(r"([^/]*://[^/]*|)(.*)", re.DOTALL)


class _Note(Frozen, frozen=True, kw_only=True):
    """`folder` is relative, so that a dataset from elsewhere cannot send its reader to another host."""

    folder: str
    manifest: Manifest


def note_uncurated(layout: Layout, version: str, uncurated: Snapshot) -> None:
    """Write a version's note, unless the two are on different stores."""
    (store, path), (its_store, its_path) = _split(layout.root), _split(uncurated.layout.root)
    if store == its_store:
        note = _Note(folder=posixpath.relpath(its_path, path), manifest=uncurated.manifest)
        storage.write(layout.uncurated(version), dump(with_checksum(load(dump(note), dict))))


def open_uncurated(snapshot: Snapshot) -> Snapshot | None:
    """Open what a version's note names. Its files may have been removed since."""
    url = snapshot.layout.uncurated(snapshot.manifest.id)
    try:
        data = storage.read(url)
        if not passes_checksum(load(data, dict)):
            raise ValueError
        note = load(data, _Note)
    except NotFoundError:
        return None
    except ValueError:
        raise damaged_file(url, "it fails its checksum", "Delete it, or run the same command again.") from None
    if note.folder == ".":
        return Snapshot(snapshot.layout, note.manifest)
    store, path = _split(snapshot.layout.root)
    return Snapshot(Layout(store + posixpath.normpath(posixpath.join(path, note.folder))), note.manifest)


def _split(root: str) -> tuple[str, str]:
    """Give a location's scheme and host, or nothing for a disk, and its path there."""
    match = _STORE_AND_PATH.fullmatch(root)
    assert match
    return match[1], match[2] or "/"
