"""What to do when a disk or a store fails: try again if that may help, and otherwise say what and how to mend it."""

import contextlib
import errno
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from formats import urls
from schemas.errors import NotFoundError, StorageError, TokenmillError

T = TypeVar("T")

RETRY_DELAYS = (0.1, 0.5, 2.0, 5.0)


@contextlib.contextmanager
def reporting(action: str, url: str) -> Iterator[None]:
    """Turn an OSError in the block into this project's own error."""
    try:
        yield
    except OSError as error:
        raise explain(action, url, error) from None


def attempt(action: str, url: str, work: Callable[[], T]) -> T:
    delays = iter(RETRY_DELAYS if urls.scheme(url) else ())
    while True:
        try:
            return work()
        except TokenmillError:
            raise
        except Exception as error:  # Each store's client has errors of its own.
            delay = next(delays, None)
            if delay is None or not _may_pass(error):
                raise explain(action, url, error) from None
        time.sleep(delay)


def _status(error: Exception) -> int:
    code = getattr(error, "status", None) or getattr(error, "code", None)
    return code if isinstance(code, int) else 0


def _may_pass(error: Exception) -> bool:
    if 400 <= _status(error) < 500:
        return _status(error) in (408, 429)
    final = FileNotFoundError | PermissionError | IsADirectoryError | NotImplementedError | ImportError
    return not isinstance(error, final) and "Credentials" not in type(error).__name__


def explain(action: str, url: str, error: Exception) -> StorageError:
    if isinstance(error, FileNotFoundError | NotADirectoryError) or _status(error) == 404:
        return NotFoundError(f"Cannot {action} {url}: no such file, folder or bucket. Check the location.")
    cause = urls.redact(getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "Free some space and run the same command again: finished work is kept."
    elif isinstance(error, PermissionError) or _status(error) in (401, 403) or "Credentials" in type(error).__name__:
        remedy = "Check the permissions and your credentials."
    elif not urls.scheme(url):
        remedy = "Check the path."
    else:
        remedy = "Check the store and the network, then run the same command again."
    return StorageError(f"Cannot {action} {url}: {cause}. {remedy}")
