"""Make sense of a disk's or a store's failure: whether it may pass, and what to tell the user."""

import contextlib
import errno
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from formats.storage import urls
from formats.storage.waiting import TIMEOUT_VARIABLE
from schemas.errors import NotFoundError, StorageError, TokenmillError
from schemas.units import format_duration

HUB_ACCESS = "For a private or gated repository, accept its terms on the Hub and set HF_TOKEN, or run `hf auth login`."
_STATUS_MAY_PASS = (408, 409, 412, 429)  # A conditional write that has lost a race gets 409 or 412, and looks again.
# S3 answers these with a 400, though they are faults of the transfer.
_AWS_MAY_PASS = ("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch")
# S3 and its imitations send these with a 503, a 400, or in the body of a 200.
_AWS_THROTTLING = re.compile(r"SlowDown|Throttl|RequestLimitExceeded|TooManyRequests")
_FINAL = TokenmillError | FileNotFoundError | PermissionError | IsADirectoryError | NotImplementedError | ImportError


class ThrottledError(Exception):
    """GCS's 429 or 503, raised past gcsfs, which would hide the headers and retry for longer than our deadline."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(status)
        self.status, self.headers = status, headers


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


def may_pass(error: BaseException) -> bool:
    if not isinstance(error, Exception):  # Such as Ctrl-C.
        return False
    if is_throttling(error):
        return True
    if 400 <= (status := status_of(error)) < 500:
        return status in _STATUS_MAY_PASS or _aws_code(error) in _AWS_MAY_PASS
    return not isinstance(error, _FINAL) and not _lacks_credentials(error)


def is_throttling(error: Exception) -> bool:
    """Tell whether the store asks for fewer requests. A web server's bare 503 may as well mean that it is down."""
    status = status_of(error)
    if status == 429 or isinstance(error, ThrottledError) or _AWS_THROTTLING.search(_aws_code(error)):
        return True
    is_aws_head = getattr(error.__cause__, "operation_name", "").startswith("Head")  # Its answer has no body to say so.
    is_presigned = getattr(error, "message", None) == "Slow Down"
    return status == 503 and (is_aws_head or is_presigned or retry_after(error) is not None)


def is_timeout(error: Exception) -> bool:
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


def retry_after(error: Exception) -> float | None:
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
    if is_timeout(error):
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
        asked = retry_after(error)
        remedy = f"Run the same command again {f'in {format_duration(asked)}' if asked else 'later'}"
        remedy += ", and set HF_TOKEN for a higher limit." if on_hub else "."
    else:
        remedy = "Check the store and the network, then run the same command again."
    if is_timeout(error):
        remedy += f" For a slow store, raise {TIMEOUT_VARIABLE}."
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
