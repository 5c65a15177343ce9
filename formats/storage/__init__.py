"""Every read and write of a file or an object, behind one interface. Only this package calls fsspec.

Locations are those of `urls.normalize`. A write appears whole or not at all. A fault that may pass is
retried, and what is left becomes a `StorageError`.
"""

from formats.storage.interface import (
    copy_to,
    delete,
    download,
    glob_pattern,
    in_parallel,
    publish,
    read,
    reader,
    stat,
    walk,
    write,
    writer,
)
from formats.storage.partial_files import PARTIAL_PREFIX, discard_staged, staging, write_ahead
from formats.storage.store import UNKNOWN_STAMP, FileInfo
from formats.storage.urls import is_local

__all__ = [
    "PARTIAL_PREFIX",
    "UNKNOWN_STAMP",
    "FileInfo",
    "copy_to",
    "delete",
    "discard_staged",
    "download",
    "glob_pattern",
    "in_parallel",
    "is_local",
    "publish",
    "read",
    "reader",
    "staging",
    "stat",
    "walk",
    "write",
    "write_ahead",
    "writer",
]
