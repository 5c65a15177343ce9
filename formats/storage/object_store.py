"""S3, GCS and any other store that fsspec has a file system for."""

import re
import time
from typing import IO, Any

from formats.storage import urls
from formats.storage.remote_file import RemoteFile
from formats.storage.store import FileInfo
from schemas.errors import StorageError, require_extra

_EXTRAS = {"s3": ("s3", "s3fs"), "s3a": ("s3", "s3fs"), "gs": ("gcs", "gcsfs"), "gcs": ("gcs", "gcsfs")}
_TIME_KEYS = ("LastModified", "mtime", "updated", "created")
_TAG_KEYS = ("ETag", "md5Hash", "etag", "generation", "blob_id")


def filesystem(url: str) -> Any:
    import fsspec

    protocol = urls.scheme(url)
    if protocol in _EXTRAS:
        extra, module = _EXTRAS[protocol]
        require_extra(extra, f"A {protocol}:// location", module)
    options = {} if protocol == "hf" else {"use_listings_cache": False}
    try:
        return fsspec.core.url_to_fs(urls.with_credentials(url), **options)[0]
    except (ValueError, ImportError) as error:
        raise StorageError(f"Cannot open {url}: {urls.redact(str(error))}. Check the URL's scheme.") from None


def stat(url: str) -> FileInfo:
    return _info(url, filesystem(url).info(urls.with_credentials(url)))


def walk(folder: str, enter: re.Pattern[str] | None) -> list[FileInfo]:
    system = filesystem(folder)
    prefix = system._strip_protocol(folder).rstrip("/") + "/"
    return [
        _info(urls.join(folder, path.removeprefix(prefix)), details)
        for path, details in system.find(urls.with_credentials(folder), detail=True).items()
        if path.startswith(prefix) and not path.endswith("/") and details["type"] == "file"
    ]


def read(url: str, start: int, stop: int | None) -> bytes:
    bounds = {"start": start, "end": stop} if start or stop else {}
    return bytes(filesystem(url).cat_file(urls.with_credentials(url), **bounds))


def open_file(url: str, size: int, buffered: bool) -> IO[bytes]:
    return _RangedFile(url, size).as_stream(buffered)


def put(path: str, url: str) -> None:
    filesystem(url).put_file(path, urls.with_credentials(url))


def delete(url: str) -> None:
    filesystem(url).rm_file(url)


class _RangedFile(RemoteFile):
    def fetch(self, count: int) -> bytes:
        return read(self.url, self.position, self.position + count)


def _info(url: str, details: dict[str, Any]) -> FileInfo:
    modified = next((details[key] for key in _TIME_KEYS if details.get(key)), 0.0)
    stamp = next((details[key] for key in _TAG_KEYS if details.get(key)), modified)
    return FileInfo(url, int(details.get("size") or 0), str(stamp), _seconds(modified), details["type"] == "directory")


def _seconds(modified: Any) -> float:
    if hasattr(modified, "timestamp"):
        return float(modified.timestamp())
    return modified if isinstance(modified, int | float) else time.time()
