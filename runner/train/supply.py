"""The steps' batches, with notice of one that cannot be read, so that the run can save the last good step."""

from collections import deque
from collections.abc import Iterator

from runner.models.model import MicroBatch
from runner.train.feed import DATA_FAULTS
from runner.train.ranks.world import World
from schemas.errors import TokenmillError

# The ranks hear of each other through a step's result, which they read once the next step is under way.
_NOTICE = 2


class Supply:
    """Keeps two batches in hand. `fault` is why this rank could read no further."""

    def __init__(self, batches: Iterator[list[MicroBatch]], world: World) -> None:
        self._batches, self._world = batches, world
        self._in_hand: deque[list[MicroBatch]] = deque()
        self.fault: TokenmillError | None = None

    def start(self) -> int | None:
        """Read the first batches. If some rank cannot, count the steps that all can take. Every rank must call."""
        for readable in range(_NOTICE):
            self._read_one()
            if self._world.any(self.fault is not None):
                return readable
        return None

    def take(self) -> tuple[list[MicroBatch], bool]:
        """Give the next step's batch, and tell whether this rank cannot read the step after next."""
        self._read_one()
        return self._in_hand.popleft(), self.fault is not None

    def _read_one(self) -> None:
        try:
            batch = next(self._batches, None)
        except DATA_FAULTS as fault:
            self.fault = fault
            return
        if batch is not None:
            self._in_hand.append(batch)
