"""What both commands need to read flags and print safely. Nothing else in `formats` prints.

This module ends a command on Ctrl-C without a traceback. It imports little, so that it is in place from the start.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from types import FrameType

INTERRUPTED = 128 + signal.SIGINT


@contextlib.contextmanager
def ending_quietly() -> Iterator[None]:
    """End the process with status 130 on Ctrl-C in the block. It is for a command that owns its process."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # As in a shell's background job.
        yield
        return
    signal.signal(signal.SIGINT, _on_interrupt)
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _on_interrupt(number: int, frame: FrameType | None) -> None:
    """Raise KeyboardInterrupt, but exit at once during an import, where libraries wrap or swallow an exception."""
    while frame:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            if discard_staged := getattr(sys.modules.get("formats.storage"), "discard_staged", None):
                discard_staged()
            os._exit(INTERRUPTED)
        frame = frame.f_back
    raise KeyboardInterrupt
