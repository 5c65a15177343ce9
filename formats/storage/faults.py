"""Make sense of a disk's or a store's failure: whether it may pass, and what to tell the user."""

import contextlib
import errno
from collections.abc import Iterator

from formats.storage import urls
from schemas.errors import NotFoundError, StorageError, TokenmillError

_FINAL = TokenmillError | FileNotFoundError | PermissionError | IsADirectoryError | NotImplementedError | ImportError


@contextlib.contextmanager
def reporting(action: str, url: str) -> Iterator[None]:
    """Turn an OSError in the block into a `StorageError`."""
    try:
        yield
    except OSError as error:
        raise explain(action, url, error) from None


def may_pass(error: BaseException) -> bool:
    if not isinstance(error, Exception):  # Such as Ctrl-C.
        return False
    if 400 <= _status(error) < 500:
        return _status(error) in (408, 429)
    return not isinstance(error, _FINAL) and not _lacks_credentials(error)


def explain(action: str, url: str, error: Exception) -> StorageError:
    if isinstance(error, FileNotFoundError | NotADirectoryError) or _status(error) == 404:
        return NotFoundError(f"Cannot {action} {url}: no such file, folder or bucket. Check the location.")
    cause = urls.redact(getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "Free some space and run the same command again: finished work is kept."
    elif isinstance(error, PermissionError) or _status(error) in (401, 403) or _lacks_credentials(error):
        remedy = "Check the permissions and your credentials."
    elif urls.is_local(url):
        remedy = "Check the path."
    else:
        remedy = "Check the store and the network, then run the same command again."
    return StorageError(f"Cannot {action} {url}: {cause}. {remedy}")


def _status(error: Exception) -> int:
    code = getattr(error, "status", None) or getattr(error, "code", None)
    return code if isinstance(code, int) else 0


def _lacks_credentials(error: Exception) -> bool:
    return "Credentials" in type(error).__name__
