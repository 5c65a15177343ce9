"""Plain HTTP, which can be read, and neither listed nor written."""

import functools
import re
import string
import uuid
from collections.abc import Callable, Iterator
from typing import IO, Any
from urllib.parse import quote

import xxhash

from formats.storage import urls
from formats.storage.store import READ_AHEAD, UNKNOWN_STAMP, UNKNOWN_TIME, FileInfo, RemoteFile
from formats.storage.waiting import http_timeout
from schemas.errors import StorageError

# From a location to the address to request, and the headers to send with it.
Resolver = Callable[[str], tuple[str, dict[str, str]]]

_STAMPED_BYTES = 1 << 16


def _directly(url: str) -> tuple[str, dict[str, str]]:
    return urls.with_credentials(url), {}


def stat(url: str) -> FileInfo:
    with _body(url, 0, None, _directly) as body:
        headers = body.r.headers
        head = b"".join(_chunks(body, _STAMPED_BYTES)) if urls.is_signed(url) else b""
        size = int(headers.get("Content-Length") or len(head) + sum(map(len, _chunks(body, None))))
    stamp = headers.get("ETag") or headers.get("Last-Modified")
    if not stamp:  # Nothing shows that the file is unchanged, so it never counts as such.
        stamp = UNKNOWN_STAMP + uuid.uuid4().hex
    elif head:  # Another query may give another file, and many servers make both headers of no more than its time.
        stamp += xxhash.xxh3_64_hexdigest(head)
    return FileInfo(url, size, stamp, UNKNOWN_TIME)


def digest(address: str, count: int | None) -> tuple[int, str]:
    """Give the size of what is at an address, and a hash of its first `count` bytes, or with None of all."""
    hasher, size = xxhash.xxh3_64(), 0
    with _body(address, 0, None, lambda url: (url, {})) as body:
        for chunk in _chunks(body, count):
            hasher.update(chunk)
            size += len(chunk)
        size = int(body.r.headers.get("Content-Length") or size + sum(map(len, _chunks(body, None))))
    return size, hasher.hexdigest()


def walk(folder: str, glob: str) -> list[FileInfo]:
    return []


def read(url: str, start: int, stop: int | None, resolve: Resolver = _directly) -> bytes:
    with _body(url, start, stop, resolve) as body:
        return b"".join(_chunks(body, None if stop is None else stop - start))


def open_file(url: str, size: int, buffered: bool, resolve: Resolver = _directly) -> IO[bytes]:
    return _StreamedFile(url, size, resolve).as_stream(buffered)


def put(path: str, url: str) -> None:
    raise _read_only(url)


def put_if(path: str, url: str, found: FileInfo | None) -> None:
    raise _read_only(url)


def delete(url: str) -> None:
    raise _read_only(url)


def _read_only(url: str) -> StorageError:
    return StorageError(f"Cannot write {url}: HTTP is read-only. Give a local path, s3:// or gs://.")


class _StreamedFile(RemoteFile):
    """Keeps reading one response, until a long seek or a failure."""

    def __init__(self, url: str, size: int, resolve: Resolver) -> None:
        super().__init__(url, size)
        self._resolve = resolve
        self._body: Any = None

    def fetch(self, count: int) -> bytes:
        try:
            self._body = self._body or _body(self.url, self.position, None, self._resolve)
            return b"".join(_chunks(self._body, count))
        except Exception:
            self.disconnect()
            raise

    def is_connected(self) -> bool:
        return self._body is not None

    def disconnect(self) -> None:
        if self._body is not None:
            self._body.close()
            self._body = None


def _body(url: str, start: int, stop: int | None, resolve: Resolver) -> Any:
    """Open the response's body at `start`, also from a server that ignores ranges."""
    import fsspec
    from fsspec.asyn import sync
    from fsspec.implementations.http import HTTPStreamFile

    address, headers = resolve(url)
    headers = {"Accept-Encoding": "identity"} | headers
    if start or stop:
        headers["Range"] = f"bytes={start}-{'' if stop is None else stop - 1}"
    # aiohttp takes proxies and .netrc from the environment together, and an entry in .netrc would displace a token.
    has_token = "authorization" in map(str.lower, headers)
    client = {"trust_env": not has_token, "requote_redirect_url": False, "request_class": _request_class()}
    system = fsspec.filesystem("http", encoded=True, client_kwargs=client)
    body = HTTPStreamFile(
        system,
        address,
        loop=system.loop,
        session=sync(system.loop, system.set_session),
        headers=headers,
        auto_decompress=False,
        timeout=http_timeout(),
        proxy=_proxy_for(address) if has_token else None,
    )
    if body.r.status != 206:
        for _ in _chunks(body, start):
            pass
    return body


@functools.cache
def _request_class() -> type:
    """Make aiohttp send each URL, a redirect's too, as it is written: a signature covers its very bytes."""
    import aiohttp
    import yarl

    class Request(aiohttp.ClientRequest):
        def __init__(self, method: str, url: yarl.URL, **options: Any) -> None:
            # Only what no request can hold is quoted: a space, a letter beyond ASCII, a % that starts no escape.
            target = quote(url.raw_path_qs, safe=string.punctuation, errors="surrogateescape")
            target = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", target)
            origin = yarl.URL(str(url.origin()))  # This spells an international host's name in ASCII.
            super().__init__(method, yarl.URL(f"{origin}{target}", encoded=True), **options)

    return Request


def _proxy_for(address: str) -> str | None:
    from urllib.parse import urlsplit
    from urllib.request import getproxies, proxy_bypass

    parts = urlsplit(address)
    return None if proxy_bypass(parts.netloc) else getproxies().get(parts.scheme)


def _chunks(body: Any, count: int | None) -> Iterator[bytes]:
    """Read `count` bytes, or with None all the rest."""
    while count != 0 and (chunk := body.read(min(count or READ_AHEAD, READ_AHEAD))):
        count = None if count is None else count - len(chunk)
        yield chunk
