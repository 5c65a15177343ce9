"""S3, GCS and any other store that fsspec has a client for.

A client's retries are turned off, so that `faults.attempt` makes them. The exception is a part of an upload, or a later
page of a listing: our next attempt would start from the first, and among hundreds one would be throttled each time.

obstore 0.12 loads in 0.04 s where s3fs takes 1.5, and moves large objects 1.8 times as fast. But it hangs in a process
that is forked after its first use, as a `DataLoader`'s worker is, and fsspec would stay for the other schemes.
"""

import contextlib
import importlib
import inspect
import logging
import os
import random
import re
import uuid
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from formats.storage import faults, urls, waiting
from formats.storage.faults import ThrottledError
from formats.storage.store import READ_AHEAD, UNKNOWN_STAMP, UNKNOWN_TIME, FileInfo, RemoteFile, walk_by_levels
from schemas.errors import StorageError, require_extra

# Where listings have the time, which saves asking for each file's.
_TIME_KEYS = ("LastModified", "mtime", "last_modified")
# The first of these that a file has is part of its task's key, so their order stays.
_STAMP_KEYS = ("ETag", "md5Hash", "etag", "generation", "blob_id", "LastModified", "mtime", "updated", "created")
S3, GCS = ("s3", "s3a"), ("gs", "gcs")
_LISTS_BY_PREFIX = (*S3, *GCS, "az", "abfs", "abfss")
_REQUESTS_AHEAD = 2
_PART_OR_PAGE = re.compile(r"[?&](uploadId|upload_id|continuation-token|pageToken)=")
_S3_PART_TRIES, _S3_THROTTLED_PART_TRIES = 2, 7  # Seven take about a minute.
_SILENCE = logging.NullHandler()

# A forked process, such as a `DataLoader`'s worker, gets clients of its own from fsspec. It must not collect those
# that it inherits: they would close their connections through an event loop that it shares with its parent.
_clients: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_held_for_fork: list[Any] = []
_inherited: list[Any] = []
os.register_at_fork(
    before=lambda: _held_for_fork.extend(client() for client in _clients.valuerefs()),
    after_in_parent=_held_for_fork.clear,
    after_in_child=lambda: _inherited.extend(_held_for_fork),
)


def stat(url: str) -> FileInfo:
    return _info(url, filesystem(url).info(urls.with_credentials(url)))


def modified(url: str) -> float:
    try:
        return _seconds(filesystem(url).modified(urls.with_credentials(url)))
    except NotImplementedError:
        return UNKNOWN_TIME


def walk(folder: str, glob: str) -> list[FileInfo]:
    return walk_by_levels(folder, glob, _list_level, _list_all)


def read(url: str, start: int, stop: int | None) -> bytes:
    """Read within a deadline, since a client can hang past its own timeout.

    A whole file is first assumed to be small. Its size is asked for only if it misses that deadline.
    """
    # With no range, s3fs would first ask for the size, which takes one more request, and two for a missing file.
    bounds = {"start": start, "end": stop} if start or stop or urls.scheme(url) in S3 else {}

    def fetch() -> bytes:
        return bytes(filesystem(url, decodes=not bounds).cat_file(urls.with_credentials(url), **bounds))

    if stop is not None:
        return waiting.within(waiting.deadline_for(stop - start), fetch)
    with contextlib.suppress(TimeoutError):
        return waiting.within(waiting.deadline_for(0), fetch)
    size = waiting.within(waiting.deadline_for(0), lambda: stat(url).size)
    return waiting.within(waiting.deadline_for(size), fetch)


def open_file(url: str, size: int, buffered: bool) -> IO[bytes]:
    return _RangedFile(url, size).as_stream(buffered)


def put(path: str, url: str) -> None:
    filesystem(url).put_file(path, urls.with_credentials(url))


def put_if(path: str, url: str, found: FileInfo | None) -> None:
    system = filesystem(url)
    try:
        system.pipe_file(urls.with_credentials(url), Path(path).read_bytes(), **_condition(system, url, found))
    except FileNotFoundError:
        if found is None:
            raise
        raise OSError(f"{url} was deleted meanwhile") from None  # So the next attempt checks again.
    except OSError as error:
        if faults.status_of(error) != 501:  # Some stores that speak S3 have no conditional writes.
            raise
        put(path, url)


def delete(url: str) -> None:
    filesystem(url).rm_file(url)


class _RangedFile(RemoteFile):
    """Each read is a request. Where the reader has said how far it will go, the next ones are under way already."""

    def __init__(self, url: str, size: int) -> None:
        super().__init__(url, size)
        self._ahead: dict[tuple[int, int], Future[bytes]] = {}

    def fetch(self, count: int) -> bytes:
        bounds = self.position, self.position + count
        earlier, self._ahead = self._ahead, {}
        for later in islice(self._ranges_from(bounds[1]), _REQUESTS_AHEAD):
            self._ahead[later] = earlier.get(later) or waiting.started(partial(read, self.url, *later))
        return earlier[bounds].result() if bounds in earlier else read(self.url, *bounds)

    def _ranges_from(self, start: int) -> Iterator[tuple[int, int]]:
        while start < self.wanted_until:
            stop = start + self.span(start, READ_AHEAD)
            yield start, stop
            start = stop


def _condition(system: Any, url: str, found: FileInfo | None) -> dict[str, Any]:
    if urls.scheme(url) in S3:
        return {"IfMatch": found.version} if found else {"IfNoneMatch": "*"}
    if urls.scheme(url) in GCS:
        if "if_generation_match" not in inspect.signature(system._pipe_file).parameters:
            raise StorageError(
                f"Cannot write {url}: this gcsfs has no conditional write, so two jobs could overwrite each other. "
                'Run: pip install "gcsfs>=2026.12"'
            )
        return {"if_generation_match": int(found.version) if found else 0}
    return {}


def _list_all(folder: str, **options: str) -> list[FileInfo]:
    found = filesystem(folder).find(urls.with_credentials(folder), detail=True, **options)
    return [entry for entry in _below(folder, found) if not entry.is_folder]


def _list_level(folder: str, prefix: str) -> list[FileInfo]:
    if prefix and urls.scheme(folder) in _LISTS_BY_PREFIX:
        return _list_all(folder, prefix=prefix)
    entries = filesystem(folder).ls(urls.with_credentials(folder), detail=True)
    return _below(folder, {_path_of(entry): entry for entry in entries})


def _path_of(entry: dict[str, Any]) -> str:
    return str(entry["name"].rstrip("/") if entry["type"] == "directory" else entry["name"])


def _below(folder: str, entries: dict[str, dict[str, Any]]) -> list[FileInfo]:
    """Describe the files and folders in a listing, without the objects that only mark a folder."""
    prefix = filesystem(folder)._strip_protocol(folder).rstrip("/") + "/"
    return [
        _info(urls.join(folder, path.removeprefix(prefix)), details)
        for path, details in entries.items()
        if path.startswith(prefix) and not path.endswith("/") and details["type"] in ("file", "directory")
    ]


def _info(url: str, details: dict[str, Any]) -> FileInfo:
    def first(*keys: str) -> Any:
        return next((details[key] for key in keys if details.get(key)), None)

    # With no tag and no time nothing shows that the file is unchanged, so it never counts as such.
    stamp = first(*_STAMP_KEYS, *_TIME_KEYS) or UNKNOWN_STAMP + uuid.uuid4().hex
    return FileInfo(
        url,
        int(details.get("size") or 0),
        str(stamp),
        _seconds(first(*_TIME_KEYS)),
        is_folder=details["type"] == "directory",
        version=str(first("ETag", "generation") or ""),
    )


def _seconds(time: Any) -> float:
    if hasattr(time, "timestamp"):
        return float(time.timestamp())
    return time if isinstance(time, int | float) else UNKNOWN_TIME


def import_client(url: str) -> None:
    """Load S3's client now, where a location needs it, so that processes forked from this one have it."""
    if urls.scheme(url) in S3:
        with contextlib.suppress(ImportError):  # `filesystem` names the extra.
            importlib.import_module("s3fs")


def filesystem(url: str, decodes: bool = True) -> Any:
    """Give the client. One that `decodes` undoes GCS's `Content-Encoding: gzip`, and so cannot read a part."""
    import fsspec

    protocol = urls.scheme(url)
    options: dict[str, Any] = {} if protocol == "hf" else {"use_listings_cache": False}
    if protocol in S3:
        require_extra("s3", f"A {protocol}:// location", "s3fs")
        options |= _s3_options(_configured(S3))
    if protocol in GCS:
        require_extra("gcs", f"A {protocol}:// location", "gcsfs")
        options |= _gcs_options(_configured(GCS), decodes)
        # It logs a traceback for each error that it also raises, which Python prints where there is no handler.
        logging.getLogger("gcsfs").addHandler(_SILENCE)
    try:
        system = fsspec.core.url_to_fs(urls.with_credentials(url), **options)[0]
    except (ValueError, ImportError) as error:
        raise StorageError(f"Cannot open {url}: {urls.redact(str(error))}. Check the URL's scheme.") from None
    if protocol in S3:
        system.retries = 1  # s3fs has a loop of its own around botocore's.
        system.s3.meta.events.register("needs-retry.s3", _s3_part_delay, unique_id=__name__)
    if protocol in GCS:
        system._request = partial(_gcs_request, system)
    _clients[id(system)] = system
    return system


def _configured(protocols: tuple[str, ...]) -> dict[str, Any]:
    """Give what the user has set in fsspec's config, which wins over our choices."""
    from fsspec.config import conf

    return {key: value for protocol in protocols for key, value in conf.get(protocol, {}).items()}


def _s3_options(configured: dict[str, Any]) -> dict[str, Any]:
    timeout = waiting.timeout()
    ours = {"read_timeout": timeout, "connect_timeout": timeout, "retries": {"total_max_attempts": 1}}
    ours["max_pool_connections"] = 32  # As many as `in_parallel` has under way.
    return {"config_kwargs": ours | configured.get("config_kwargs", {})}


def _s3_part_delay(response: Any, attempts: int, request_dict: dict[str, Any], **others: Any) -> float | None:
    """Give botocore the seconds after which to retry a part or a page, or None for no retry."""
    status = response[0].status_code if response else None  # None after a timeout or a dropped connection.
    if not _PART_OR_PAGE.search(request_dict["url"]) or status not in (None, 400, 408, 429, 500, 502, 503, 504):
        return None
    tries = _S3_THROTTLED_PART_TRIES if status in (429, 503) else _S3_PART_TRIES
    return random.SystemRandom().uniform(0, 2**attempts) if attempts < tries else None


def _gcs_options(configured: dict[str, Any], decodes: bool) -> dict[str, Any]:
    session = {"raise_for_status": _raise_if_throttled} | configured.get("session_kwargs", {})
    return {
        "requests_timeout": configured.get("requests_timeout") or waiting.http_timeout(),
        "session_kwargs": session if decodes else session | {"auto_decompress": False},
    }


async def _gcs_request(system: Any, method: str, path: str, *arguments: Any, **options: Any) -> Any:
    """Send a request without the decorator that retries it. gcsfs has no setting for that."""
    send = type(system)._request
    if not (_PART_OR_PAGE.search(path) or options.get("pageToken")):
        send = inspect.unwrap(send)
    return await send(system, method, path, *arguments, **options)


async def _raise_if_throttled(response: Any) -> None:
    if response.status in (429, 503) and not _PART_OR_PAGE.search(str(response.url)):
        response.release()
        raise ThrottledError(response.status, response.headers)
