"""What only the `runner` command and its `--nproc` ranks may do, as it changes the whole process: signals, imports."""

import contextlib
import gc
import importlib
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Iterator

import msgspec

from formats.children import Parent
from runner.train.ranks.launch import StopRequest
from schemas import train
from schemas.reporter import Relay


class SignalStopRequest(StopRequest):
    """A request by signal. Outside `listening` there is nothing to save, and a signal acts as usual."""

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


def import_from_current_folder() -> None:
    """Let a user's model import its neighbours at any time, in a process that is ours alone."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_torch_quickly(config: train.MachineConfig) -> None:
    """Import torch with the collector off. It makes no garbage, and looking for some takes much of the time."""
    gc.disable()
    importlib.import_module("torch._dynamo" if isinstance(config, train.TrainConfig) else "torch")
    gc.freeze()
    gc.enable()


def main() -> None:
    parent, stop = Parent(clean_up=lambda: None), SignalStopRequest()
    _, (work, config_class, settings) = parent.receive()
    config = msgspec.convert(settings, getattr(train, config_class))

    def await_stop() -> None:
        parent.receive()
        stop.event.set()

    threading.Thread(target=await_stop, daemon=True).start()
    import_from_current_folder()
    import_torch_quickly(config)
    parent.answer(lambda: pkgutil.resolve_name(work)(config, Relay(parent.send), stop))
