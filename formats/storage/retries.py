"""Try a remote request again, where that may help."""

from collections.abc import Callable
from typing import TypeVar

from formats.storage import urls
from formats.storage.faults import explain, may_pass
from schemas.errors import TokenmillError

T = TypeVar("T")

RETRY_DELAYS = (0.1, 0.5, 2.0, 5.0)


def attempt(action: str, url: str, work: Callable[[], T]) -> T:
    """Do some work on a location. A failure that outlasts the retries becomes a `StorageError` about `action`."""
    try:
        return work() if urls.is_local(url) else _with_retries(work)
    except TokenmillError:
        raise
    except Exception as error:  # Each store's client has its errors, with no common base.
        raise explain(action, url, error) from None


def _with_retries(work: Callable[[], T]) -> T:
    import tenacity  # It brings asyncio, for which a command on local files should not wait.

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_DELAYS)),
        stop=tenacity.stop_after_attempt(len(RETRY_DELAYS) + 1),
        reraise=True,
    )
    return retrying(work)
