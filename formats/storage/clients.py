"""fsspec's client for a location, with timeouts, and with its retries turned off so that `faults.attempt` makes them.

The exception is a part of an upload, or a later page of a listing. The client retries that, because our next attempt
would start from the first, and among hundreds one would be throttled each time.
"""

import inspect
import logging
import os
import random
import re
import weakref
from functools import partial
from typing import Any

from formats.storage import urls, waiting
from formats.storage.faults import ThrottledError
from schemas.errors import StorageError, require_extra

S3, GCS = ("s3", "s3a"), ("gs", "gcs")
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
        "requests_timeout": configured.get("requests_timeout") or http_timeout(),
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


def http_timeout() -> Any:
    """Limit aiohttp's silences, and not a transfer's whole time."""
    import aiohttp

    return aiohttp.ClientTimeout(total=None, sock_connect=waiting.timeout(), sock_read=waiting.timeout())
