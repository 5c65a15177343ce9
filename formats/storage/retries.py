"""Try a remote request again, where that may help, and when the store says to."""

import math
import random
from collections.abc import Callable
from typing import Any, TypeVar

from formats.storage import faults, urls, waiting
from schemas.errors import TokenmillError

T = TypeVar("T")

# All times are in seconds.
RETRY_DELAYS = (0.1, 0.5, 2.0, 5.0)
_MORE_TRIES_ON_503 = 24  # At the last of those delays, which makes two minutes.
_MOST_TIMEOUTS = 2
_LONGEST_THROTTLING = 900.0  # The Hub counts requests in windows of five minutes.
_THROTTLED_DELAYS = (1.0, 60.0)  # The least, and the most where the store names none.
_RANDOM = random.SystemRandom()  # Workers that were forked or seeded alike must not all come back at once.


def attempt(action: str, url: str, work: Callable[[], T], is_brief: bool = False, upload: int | None = None) -> T:
    """Do some work on a location. A failure that outlasts the retries becomes a `StorageError` about `action`.

    Work that `is_brief` has a deadline. So has a write, whose size is `upload`, since no client notices a store that
    stops taking bytes. Other work sets its own limits.
    """
    try:
        return work() if urls.is_local(url) else _with_retries(action, url, work, is_brief, upload)
    except TokenmillError:
        raise
    except Exception as error:  # Each store's client has its errors, with no common base.
        raise faults.explain(action, url, error) from None


def _with_retries(action: str, url: str, work: Callable[[], T], is_brief: bool, upload: int | None) -> T:
    import tenacity  # It brings asyncio, for which a command on local files should not wait.

    timeout, schedule = waiting.timeout(), _Schedule()
    if upload is None:
        patience = timeout / 2
        deadline = waiting.deadline_for(0) if is_brief else math.inf
    else:
        deadline = waiting.deadline_for(upload)
        patience = deadline - timeout
    wait = waiting.Wait(action, url, patience)
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(faults.may_pass),
        wait=schedule.next_delay,
        stop=lambda state: state.upcoming_sleep == math.inf,
        sleep=lambda seconds: wait.sleep(seconds, schedule.cause),
        reraise=True,
    )
    return retrying(lambda: wait.result_of(work, deadline))


class _Schedule:
    """Failures, silences and throttling each have an allowance. A delay that is infinite ends the tries."""

    def __init__(self) -> None:
        self.cause = ""
        self._failures, self._timeouts, self._throttled = 0, 0, 0.0

    def next_delay(self, state: Any) -> float:
        error = state.outcome.exception()
        self.cause = faults.cause_of(error)
        if faults.is_throttling(error):
            return self._after_throttling(faults.retry_after(error))
        if faults.is_timeout(error):
            self._timeouts += 1
            return 0.0 if self._timeouts < _MOST_TIMEOUTS and not waiting.is_stopping() else math.inf
        self._failures += 1
        if self._failures > len(RETRY_DELAYS) + (_MORE_TRIES_ON_503 if faults.status_of(error) == 503 else 0):
            return math.inf
        return RETRY_DELAYS[min(self._failures, len(RETRY_DELAYS)) - 1] * _RANDOM.uniform(0.5, 1.5)

    def _after_throttling(self, asked: float | None) -> float:
        least, most = _THROTTLED_DELAYS
        if asked is None:
            delay = min(max(least, self._throttled), most) * _RANDOM.uniform(0.5, 1.5)
        else:
            delay = max(least, asked) + _RANDOM.uniform(0, least)
        self._throttled += delay
        return delay if self._throttled <= _LONGEST_THROTTLING else math.inf
