"""The process of one rank that `--nproc` started, and the start-up that it shares with the `runner` command."""

import gc
import importlib
import os
import pkgutil
import sys
import threading

import msgspec

from formats.children import Parent
from runner.train.ranks.stop_request import SignalStopRequest
from schemas import train
from schemas.reporter import Relay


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
