"""What follows a failed request: whether it is retried, after what delay, and what the user is told."""

import contextlib
import errno
import math
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from formats.storage import urls, waiting
from schemas.errors import NotFoundError, StorageError, TokenmillError
from schemas.units import format_duration

T = TypeVar("T")

# All times are in seconds.
RETRY_DELAYS = (0.1, 0.5, 2.0, 5.0)
_MORE_TRIES_ON_503 = 24  # At the last of those delays, which makes two minutes.
_MOST_TIMEOUTS = 2
_LONGEST_THROTTLING = 900.0  # The Hub counts requests in windows of five minutes.
_THROTTLED_DELAYS = (1.0, 60.0)  # The least, and the most where the store names none.
_RANDOM = random.SystemRandom()  # Workers that were forked or seeded alike must not all come back at once.

HUB_ACCESS = "For a private or gated repository, accept its terms on the Hub and set HF_TOKEN, or run `hf auth login`."
_TRANSIENT_STATUSES = (408, 409, 412, 429)  # A conditional write that loses a race gets 409 or 412, and checks again.
# S3 answers these with a 400, though they are faults of the transfer.
_AWS_TRANSIENT = ("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch")
# S3 and its imitations send these with a 503, a 400, or in the body of a 200.
_AWS_THROTTLING = re.compile(r"SlowDown|Throttl|RequestLimitExceeded|TooManyRequests")
_FINAL = TokenmillError | FileNotFoundError | PermissionError | IsADirectoryError | NotImplementedError | ImportError


class ThrottledError(Exception):
    """GCS's 429 or 503, with the headers that gcsfs's own error would leave out."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(status)
        self.status, self.headers = status, headers


def attempt(action: str, url: str, work: Callable[[], T], is_brief: bool = False, upload: int | None = None) -> T:
    """Do some work on a location. A failure that outlasts the retries becomes a `StorageError` about `action`.

    This is the one layer of retries, so `work` should send each request once. Work that `is_brief` has a deadline. So
    has a write, whose size is `upload`, since no client notices a store that stops taking bytes. Other work sets its
    own limits.
    """
    try:
        return work() if urls.is_local(url) else _with_retries(action, url, work, is_brief, upload)
    except TokenmillError:
        raise
    except Exception as error:  # Each store's client has its errors, with no common base.
        raise explain(action, url, error) from None


def _with_retries(action: str, url: str, work: Callable[[], T], is_brief: bool, upload: int | None) -> T:
    if upload is None:
        deadline = waiting.deadline_for(0) if is_brief else math.inf
        patience = waiting.timeout() / 2
    else:
        deadline = waiting.deadline_for(upload)
        patience = deadline - waiting.timeout()
    wait, backoff = waiting.Wait(action, url, patience), _Backoff()
    while True:
        try:
            return wait.result_of(work, deadline)
        except Exception as error:
            if (delay := backoff.delay_after(error)) is None:
                raise
            wait.sleep(delay, cause_of(error))


class _Backoff:
    """The delays between the attempts of one request. Throttling, timeouts and other failures each have a limit."""

    def __init__(self) -> None:
        self._failures, self._timeouts, self._throttled = 0, 0, 0.0

    def delay_after(self, error: Exception) -> float | None:
        """Give the seconds until the next attempt, or None if there is to be none."""
        if is_throttling(error):
            return self._after_throttling(_retry_after(error))
        if not _is_transient(error):
            return None
        if _is_timeout(error):
            self._timeouts += 1
            return 0.0 if self._timeouts < _MOST_TIMEOUTS and not waiting.is_stopping() else None
        self._failures += 1
        if self._failures > len(RETRY_DELAYS) + (_MORE_TRIES_ON_503 if status_of(error) == 503 else 0):
            return None
        return RETRY_DELAYS[min(self._failures, len(RETRY_DELAYS)) - 1] * _RANDOM.uniform(0.5, 1.5)

    def _after_throttling(self, asked: float | None) -> float | None:
        least, most = _THROTTLED_DELAYS
        if asked is None:
            delay = min(max(least, self._throttled), most) * _RANDOM.uniform(0.5, 1.5)
        else:
            delay = max(least, asked) + _RANDOM.uniform(0, least)
        self._throttled += delay
        return delay if self._throttled <= _LONGEST_THROTTLING else None


@contextlib.contextmanager
def reporting(action: str, url: str) -> Iterator[None]:
    """Turn an OSError in the block into a `StorageError`."""
    try:
        yield
    except OSError as error:
        raise explain(action, url, error) from None


def or_nothing_past_the_end(read: Callable[[], bytes]) -> bytes:
    """Read a range. A store refuses one that starts at the file's end, where a disk gives no bytes."""
    try:
        return read()
    except Exception as error:
        if status_of(error) != 416:
            raise
        return b""


def _is_transient(error: Exception) -> bool:
    if 400 <= (status := status_of(error)) < 500:
        is_expired_token = status == 401 and "Invalid Credentials" in str(error)  # GCS's words. gcsfs renews it.
        return is_expired_token or status in _TRANSIENT_STATUSES or _aws_code(error) in _AWS_TRANSIENT
    return not isinstance(error, _FINAL) and not _lacks_credentials(error)


def is_throttling(error: Exception) -> bool:
    """Tell whether the store asks for fewer requests. A web server's bare 503 may as well mean that it is down."""
    status = status_of(error)
    if status == 429 or isinstance(error, ThrottledError) or _AWS_THROTTLING.search(_aws_code(error)):
        return True
    is_aws_head = getattr(error.__cause__, "operation_name", "").startswith("Head")  # Its answer has no body to say so.
    is_presigned = getattr(error, "message", None) == "Slow Down"
    return status == 503 and (is_aws_head or is_presigned or _retry_after(error) is not None)


def _is_timeout(error: Exception) -> bool:
    return isinstance(error, TimeoutError) or "Timeout" in type(error).__name__


def status_of(error: Exception) -> int:
    """Find the HTTP status in an error of aiohttp, gcsfs, the Hub's client or s3fs, or give 0."""
    if isinstance(error, OSError) and str(error).startswith("Forbidden: "):  # gcsfs keeps no more of a 403.
        return 403
    status = (
        getattr(error, "status", None)
        or getattr(error, "code", None)
        or getattr(getattr(error, "response", None), "status_code", None)
        or _aws_metadata(error).get("HTTPStatusCode")
    )
    return status if isinstance(status, int) else 0


def _retry_after(error: Exception) -> float | None:
    """Give the seconds that a busy server asks for: by `Retry-After`, or by `RateLimit` as the Hub does."""
    if status_of(error) not in (429, 503):
        return None
    headers = getattr(getattr(error, "response", error), "headers", None) or _aws_metadata(error).get("HTTPHeaders", {})
    asked = headers.get("retry-after", "").strip()
    if asked.isdecimal():
        return float(asked)
    if asked:
        from email.utils import parsedate_to_datetime

        with contextlib.suppress(ValueError):
            return parsedate_to_datetime(asked).timestamp() - time.time()
    window = re.search(r"\br=0;\s*t=(\d+)", headers.get("ratelimit", ""))
    return float(window[1]) if window else None


def cause_of(error: Exception) -> str:
    if _is_timeout(error):
        return "the store does not answer"
    if is_throttling(error):
        return f"the store limits the rate of requests ({status_of(error)})"
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(urls.redact(text).split()).rstrip(".")


def explain(action: str, url: str, error: Exception) -> StorageError:
    status = status_of(error)
    if isinstance(error, FileNotFoundError | NotADirectoryError) or status == 404:
        return NotFoundError(f"Cannot {action} {url}: no such file, folder or bucket. Check the location.")
    on_hub = urls.scheme(url) == "hf"
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "Free some space and run the same command again: finished work is kept."
    elif isinstance(error, PermissionError) or status in (401, 403) or _lacks_credentials(error):
        remedy = HUB_ACCESS if on_hub else "Check the permissions and your credentials."
    elif urls.is_local(url):
        remedy = "Check the path."
    elif is_throttling(error):
        asked = _retry_after(error)
        remedy = f"Run the same command again {f'in {format_duration(asked)}' if asked else 'later'}"
        remedy += ", and set HF_TOKEN for a higher limit." if on_hub else "."
    else:
        remedy = "Check the store and the network, then run the same command again."
    if _is_timeout(error):
        remedy += f" For a slow store, raise {waiting.TIMEOUT_VARIABLE}."
    return StorageError(f"Cannot {action} {url}: {cause_of(error)}. {remedy}")


def _aws_answer(error: Exception) -> dict[str, Any]:
    """Find botocore's account of an answer, which s3fs keeps as its error's cause."""
    response = getattr(error.__cause__, "response", None)
    return response if isinstance(response, dict) else {}


def _aws_metadata(error: Exception) -> dict[str, Any]:
    return dict(_aws_answer(error).get("ResponseMetadata", {}))


def _aws_code(error: Exception) -> str:
    return str(_aws_answer(error).get("Error", {}).get("Code"))


def _lacks_credentials(error: Exception) -> bool:
    return "Credentials" in type(error).__name__
