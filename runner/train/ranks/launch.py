"""`--nproc N`: start the ranks on this machine, relay rank 0's reports, and end them all when one fails.

torch's `elastic_launch` would install signal handlers in the caller's process, and import torch there.
"""

import contextlib
import math
import os
import pkgutil
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from formats.children import RESULT, Child, ChildFailedError
from formats.machine import available_cores
from schemas.errors import PeerLostError, RunError, SettingsError, TokenmillError, require_extra
from schemas.reporter import Reporter
from schemas.results import Result
from schemas.run_results import RunPlan
from schemas.train import MachineConfig

R = TypeVar("R", bound=Result)

RENDEZVOUS = "TOKENMILL_RENDEZVOUS"
# Ctrl-C ends a rank that is still starting without a traceback.
_RANK = "import signal; signal.signal(2, signal.SIG_DFL); from runner.train.ranks.process import main; main()"
# How long to wait for the rank with the cause, after one has died and after one has only lost its peer.
_AFTER_DEATH, _AFTER_LOST_PEER = 0.5, 15.0


class StopRequest:
    """A request that a run save and stop. It is made once `event` is set, or a signal has come."""

    def __init__(self, event: threading.Event | None = None) -> None:
        self.event = threading.Event() if event is None else event
        self.first_signal: int | None = None

    @property
    def is_made(self) -> bool:
        return self.first_signal is not None or self.event.is_set()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Mark the block in which a request would be acted on."""
        yield


def require_torch() -> None:
    require_extra("train", "The runner", "torch", "safetensors")


def is_under_torchrun() -> bool:
    return "WORLD_SIZE" in os.environ


def runs_here(config: MachineConfig) -> bool:
    """Tell whether this process does the work itself: alone, as one of torchrun's ranks, or to plan a dry run."""
    return config.nproc == 1 or is_under_torchrun() or getattr(config, "dry_run", False)


def run_on_ranks(work: str, config: MachineConfig, result_type: type[R], reporter: Reporter, stop: StopRequest) -> R:
    """Call the function at the import path `work` on each rank, as `work(config, reporter, stop)`."""
    require_torch()
    if is_under_torchrun() and config.nproc not in (1, int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
        raise SettingsError("torchrun has started the ranks already. Leave out --nproc.")
    if runs_here(config):
        result: R = pkgutil.resolve_name(work)(config, reporter, stop)
        return result
    ranks: list[Child] = []
    with tempfile.TemporaryDirectory(prefix="tokenmill-") as folder:
        try:
            for rank in range(config.nproc):
                ranks.append(_start(rank, config.nproc, folder))
            for child in ranks:
                child.send("work", work, type(config).__name__, config)
            with stop.listening():
                answer = _supervise(ranks, reporter, stop)
                for child in ranks:  # A user's model may have work to do at exit.
                    child.process.wait()
        finally:
            for child in ranks:
                child.reap(grace=0)
                child.close()
    return msgspec.convert(answer, result_type)


def _start(rank: int, size: int, folder: str) -> Child:
    threads = max(available_cores() // size, 1)
    defaults = {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size), RENDEZVOUS: f"{folder}/store"}
    # In a separate process group, a rank gets Ctrl-C once, from the launcher.
    return Child(_RANK, defaults | dict(os.environ) | place, process_group=0)


def _supervise(ranks: list[Child], reporter: Reporter, stop: StopRequest) -> Any:
    """Return rank 0's result once all have one. An error that a rank reports is raised at once."""
    working, results, stop_is_passed_on = list(ranks), {}, False
    deaths: list[TokenmillError] = []
    lost_peers: list[TokenmillError] = []
    deadline = math.inf
    while working and time.monotonic() < deadline:
        if stop.is_made and not stop_is_passed_on:
            _pass_on(stop, working)
            stop_is_passed_on = True
        for child in Child.with_news(working, timeout=0.05):
            try:
                event, arguments = child.receive()
                if event == "plan":
                    arguments = [msgspec.convert(arguments[0], RunPlan)]
                if event != RESULT:
                    getattr(reporter, event)(*arguments)
                    continue
                results[child] = arguments[0]
            except PeerLostError as error:
                lost_peers.append(error)
                deadline = min(deadline, time.monotonic() + _AFTER_LOST_PEER)
            except ChildFailedError as error:
                cause = f"Rank {ranks.index(child)} {error}, so all were stopped."
                remedy = "The same command resumes from the last checkpoint."
                deaths.append(RunError(f"{cause} {remedy}\n{error.trace}".rstrip()))
                deadline = min(deadline, time.monotonic() + _AFTER_DEATH)
            working.remove(child)
    if failures := deaths + lost_peers:
        raise failures[0]
    return results[ranks[0]]


def _pass_on(stop: StopRequest, ranks: list[Child]) -> None:
    """Pass a signal on as itself, so that it also ends a rank that is still starting and has nothing to save."""
    for child in ranks:
        if stop.first_signal:
            child.process.send_signal(stop.first_signal)
        else:
            child.send("stop")
