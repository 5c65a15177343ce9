"""fsspec's client for a location, set up to notice a store that has fallen silent."""

import logging
import os
import weakref
from typing import Any

from formats.storage import urls, waiting
from schemas.errors import StorageError, require_extra

S3, GCS = ("s3", "s3a"), ("gs", "gcs")
# Ours multiply with the client's. One of its own spares a large upload from starting again for one part.
_S3_TRIES = 2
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
    _clients[id(system)] = system
    return system


def _configured(protocols: tuple[str, ...]) -> dict[str, Any]:
    """Give what the user has set in fsspec's config, which wins over our choices."""
    from fsspec.config import conf

    return {key: value for protocol in protocols for key, value in conf.get(protocol, {}).items()}


def _s3_options(configured: dict[str, Any]) -> dict[str, Any]:
    ours: dict[str, Any] = {"read_timeout": waiting.timeout(), "connect_timeout": waiting.timeout()}
    if "AWS_MAX_ATTEMPTS" not in os.environ:
        ours["retries"] = {"total_max_attempts": _S3_TRIES}
    return {"config_kwargs": ours | configured.get("config_kwargs", {})}


def _gcs_options(configured: dict[str, Any], decodes: bool) -> dict[str, Any]:
    options = {"requests_timeout": configured.get("requests_timeout") or http_timeout()}
    if not decodes:
        options["session_kwargs"] = configured.get("session_kwargs", {}) | {"auto_decompress": False}
    return options


def http_timeout() -> Any:
    """Limit aiohttp's silences, and not a transfer's whole time."""
    import aiohttp

    return aiohttp.ClientTimeout(total=None, sock_connect=waiting.timeout(), sock_read=waiting.timeout())
