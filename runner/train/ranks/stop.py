"""Stopping together. A request or a fault in the data may reach one rank only, and all must stop at the same point."""

import os

import torch

from runner.train.ranks.stop_request import StopRequest
from runner.train.ranks.world import World
from schemas.errors import PeerLostError, StorageError, TokenmillError

_GRACE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


class StoppedError(Exception):
    """Ends a long piece of work, on every rank at once."""


class Stop:
    """`heard` and `fault` are what this rank knows. `agreed` and `last_step` are the same on every rank, so only they
    may decide anything.
    """

    def __init__(self, request: StopRequest, last_step: int, world: World) -> None:
        self._request, self._world = request, world
        self.agreed, self.last_step = False, last_step
        self.fault: TokenmillError | None = None

    @property
    def heard(self) -> bool:
        return self._request.is_made or self.fault is not None

    def ends_at(self, step: int) -> bool:
        return self.agreed or step >= self.last_step

    def end_after(self, step: int) -> None:
        """Train no further than a step, since some rank cannot read the next."""
        self.last_step = min(self.last_step, step)

    def fail(self, fault: TokenmillError) -> None:
        """Have the run save and stop for data that this rank cannot read."""
        self.fault = self.fault or fault

    def raise_fault(self, saved_step: int) -> None:
        """End the saved run with an error, if a rank could not read its data. Every rank must call."""
        gave_up = self._request.is_made and isinstance(self.fault, StorageError)
        fault = None if gave_up else self.fault
        if not self._world.any(fault is not None):
            return
        if fault is None:
            raise PeerLostError(f"Rank {self._world.rank} stops because another rank cannot read its data.")
        kept = f" The run is saved at step {saved_step:,}, and resumes from there." if saved_step else ""
        raise type(fault)(f"{fault}{kept}")

    def confer(self) -> None:
        """Agree to stop if any rank has heard a request. Every rank must call."""
        self.agreed = self._world.any(self.heard)

    def raise_if_agreed(self) -> None:
        """Confer, and raise `StoppedError` if the ranks stop. Every rank must call."""
        self.confer()
        if self.agreed:
            raise StoppedError


def warn_of_short_grace(world: World) -> None:
    """Warn where torchrun was asked for more time to save, and is too old to know the setting."""
    if _GRACE in os.environ and torch.__version__ < "2.12":  # torch compares these as versions.
        world.reporter.warn(
            f"torchrun {torch.__version__} ignores {_GRACE}, and kills a run that is still saving 30 s after "
            "SIGTERM. Upgrade to torch 2.12 or later."
        )
