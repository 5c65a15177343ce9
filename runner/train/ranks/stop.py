"""Stopping together. A request may reach one rank only, and all must stop at the same point."""

import os

import torch

from runner.train.ranks.stop_request import StopRequest
from runner.train.ranks.world import World

_GRACE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


class StoppedError(Exception):
    """Ends a long piece of work, on every rank at once."""


class Stop:
    """`heard` is what this rank knows. `agreed` is the same on every rank, so only it may decide anything."""

    def __init__(self, request: StopRequest, world: World) -> None:
        self._request, self._world = request, world
        self.agreed = False

    @property
    def heard(self) -> bool:
        return self._request.is_made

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
