"""Every read and write of a file or an object, behind one interface. Only this package calls fsspec.

Locations are those of `urls.normalize`. A write appears whole or not at all. A fault that may pass is
retried, no wait is endless or silent, and what is left becomes a `StorageError`.
"""

from formats.storage.globs import glob_pattern
from formats.storage.interface import (
    copy_to,
    delete,
    download,
    files_in,
    in_parallel,
    pin,
    publish,
    read,
    reader,
    replace_if,
    stat,
    walk,
    with_time,
    write,
    writer,
)
from formats.storage.partial_files import PARTIAL_PREFIX, discard_staged, staging, write_ahead
from formats.storage.remote_file import will_read
from formats.storage.signed_urls import tell_apart
from formats.storage.store import UNKNOWN_STAMP, UNKNOWN_TIME, FileInfo
from formats.storage.urls import is_local
from formats.storage.waiting import RequestThreads, attended, delegate

__all__ = [
    "PARTIAL_PREFIX",
    "UNKNOWN_STAMP",
    "UNKNOWN_TIME",
    "FileInfo",
    "RequestThreads",
    "attended",
    "copy_to",
    "delegate",
    "delete",
    "discard_staged",
    "download",
    "files_in",
    "glob_pattern",
    "in_parallel",
    "is_local",
    "pin",
    "publish",
    "read",
    "reader",
    "replace_if",
    "staging",
    "stat",
    "tell_apart",
    "walk",
    "will_read",
    "with_time",
    "write",
    "write_ahead",
    "writer",
]
