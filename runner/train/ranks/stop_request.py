"""A request that a run save and stop: from a caller's event, or in a process of ours from a signal. No torch."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class StopRequest:
    """It is made once `event` is set."""

    def __init__(self, event: threading.Event | None = None) -> None:
        self.event = threading.Event() if event is None else event
        self.first_signal: int | None = None

    @property
    def is_made(self) -> bool:
        return self.first_signal is not None or self.event.is_set()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Mark the block in which a request would be heeded."""
        yield


class SignalStopRequest(StopRequest):
    """For the command and its ranks. Outside `listening` there is nothing to save, and a signal acts as ever."""

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Take SIGTERM and Ctrl-C as the request inside the block. A further Ctrl-C interrupts at once."""
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        handlers_before = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers_before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: object) -> None:
        if self.first_signal is None:
            self.first_signal = number
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
