"""Wait for a store without hanging on it: say what is awaited, and give up at a deadline or when asked to.

A client's call cannot be interrupted, so each request runs in a thread that can be abandoned. That is safe because
every write may come twice or late.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from schemas.errors import GaveUpError, SettingsError

T = TypeVar("T")

TIMEOUT_VARIABLE = "TOKENMILL_STORE_TIMEOUT"
_DEFAULT_TIMEOUT = 15.0
# All in seconds.
_POLL = 0.1
_FIRST_NOTE, _NOTE_INTERVAL = 5.0, 30.0
_ABANDONED_WAIT = 1.0  # For a request whose result is no longer needed.


def timeout() -> float:
    """Give the seconds for which a store may be silent before an attempt fails."""
    text = os.environ.get(TIMEOUT_VARIABLE, "")
    with contextlib.suppress(ValueError):
        seconds = float(text or _DEFAULT_TIMEOUT)
        if 0 < seconds < math.inf:
            return seconds
    raise SettingsError(f"{TIMEOUT_VARIABLE} cannot be {text!r}. Give a number of seconds, such as 60.")


def deadline_for(size: int) -> float:
    """Give the seconds that an attempt may take to move so many bytes: two timeouts, and one more for each MB."""
    return timeout() * (2 + size / 1e6)


def http_timeout() -> Any:
    """Limit aiohttp's silences, and not a transfer's whole time."""
    import aiohttp

    return aiohttp.ClientTimeout(total=None, sock_connect=timeout(), sock_read=timeout())


@dataclass
class _Notes:
    """Passes on at most one note for each interval, however many threads are waiting."""

    note: Callable[[str], None]
    quiet_until: float = 0.0

    def send(self, message: str) -> None:
        if time.monotonic() >= self.quiet_until:
            self.quiet_until = time.monotonic() + _NOTE_INTERVAL
            self.note(message)


@dataclass(frozen=True)
class _Caller:
    """Whom a thread's requests are for. It still needs them if it `is_stopping`, but not if its work `is_abandoned`."""

    notes: _Notes = field(default_factory=lambda: _Notes(lambda message: None))
    is_stopping: Callable[[], bool] = lambda: False
    is_abandoned: Callable[[], bool] = lambda: False


_caller: ContextVar[_Caller] = ContextVar("caller", default=_Caller())  # noqa: B039


@contextlib.contextmanager
def attended(note: Callable[[str], None], is_stopping: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Tell `note` of long waits within the block, and give up sooner once `is_stopping`."""
    token = _caller.set(replace(_caller.get(), notes=_Notes(note), is_stopping=is_stopping))
    try:
        yield
    finally:
        _caller.reset(token)


def note_wait(message: str) -> None:
    """Tell this thread's caller of a long wait that is not for a store."""
    _caller.get().notes.send(message)


def is_stopping() -> bool:
    return _caller.get().is_stopping()


class RequestThreads(ThreadPoolExecutor):
    """Threads that make requests for the one that starts them. They stop waiting when the block fails.

    Those that work `ahead` of need also stop waiting once the caller is stopping.
    """

    def __init__(self, count: int, ahead: bool = False) -> None:
        self._is_abandoned = threading.Event()
        super().__init__(count, initializer=delegate(self._is_abandoned.is_set, ahead))

    def abandon(self) -> None:
        """Drop the work that has not begun, and have the rest stop waiting."""
        self._is_abandoned.set()
        self.shutdown(wait=False, cancel_futures=True)

    def __exit__(self, error_type: Any, *error: Any) -> None:
        if error_type:
            self.abandon()
        self.shutdown()


def delegate(is_over: Callable[[], bool], ahead: bool) -> Callable[[], object]:
    """Make what a new thread calls first, to work for this thread's caller until its work `is_over`."""
    caller = _caller.get()

    def is_abandoned() -> bool:
        return is_over() or caller.is_abandoned() or (ahead and caller.is_stopping())

    return lambda: _caller.set(replace(caller, is_abandoned=is_abandoned))


class Wait:
    """All the attempts of one request. `patience` is the seconds that it may take for a caller who is stopping."""

    def __init__(self, action: str, url: str, patience: float) -> None:
        self._what, self._patience = f"{action} {url}", patience
        self._caller, self._started = _caller.get(), time.monotonic()

    def result_of(self, work: Callable[[], T], deadline: float = math.inf) -> T:
        """Make one attempt. Raises TimeoutError after `deadline` seconds."""
        future, ends = started(work), time.monotonic() + deadline
        while not wait([future], _POLL).done:
            self._note_or_give_up(f"Still waiting to {self._what}.")
            if time.monotonic() > ends:
                raise TimeoutError
        return future.result()

    def sleep(self, seconds: float, cause: str) -> None:
        ends = time.monotonic() + seconds
        if seconds >= _FIRST_NOTE:
            self._caller.notes.send(f"Waiting {seconds:,.0f} s to {self._what}: {cause}.")
        while (left := ends - time.monotonic()) > 0:
            time.sleep(min(left, _POLL))
            self._note_or_give_up(f"Still waiting to {self._what}: {cause}.")

    def _note_or_give_up(self, message: str) -> None:
        caller, waited = self._caller, time.monotonic() - self._started
        is_unwanted = caller.is_abandoned() and waited > _ABANDONED_WAIT
        is_out_of_time = caller.is_stopping() and waited > self._patience
        if is_unwanted or is_out_of_time:
            raise GaveUpError(
                f"Cannot {self._what}: no answer in {waited:,.0f} s, and the work was asked to stop. "
                "Check the store and the network, then run the same command again."
            )
        if waited > _FIRST_NOTE:
            caller.notes.send(message)


def within(seconds: float, work: Callable[[], T]) -> T:
    """Give one part of an attempt a deadline of its own. Raises TimeoutError."""
    return started(work).result(seconds)


def started(work: Callable[[], T]) -> Future[T]:
    """Start work in a thread for which the process does not wait at its exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
