"""Read a checkpoint's tensors."""

import contextlib
import os

from formats.hashes import hash_file
from runner.models.tensors import Tensors, read_tensors
from runner.train.folder import Run
from runner.train.ranks.download import local_copy
from runner.train.ranks.world import World
from schemas.errors import DamagedError, NotFoundError
from schemas.run import Checkpoint

PARTS = ("model", "optimizer")
NAME_ANOTHER = "Restore it, or name another checkpoint as RUN#STEP."


def read_part(run: Run, checkpoint: Checkpoint, part: str, world: World, remedy: str = NAME_ANOTHER) -> Tensors:
    """Load one of a checkpoint's `PARTS`. Every rank must call."""
    url = run.checkpoint_file(checkpoint.step, part)
    with contextlib.suppress(NotFoundError), local_copy(url, world) as path:
        if hash_file(path, os.path.getsize(path)) == getattr(checkpoint, part):
            return read_tensors(path)
    raise DamagedError(f"{url} is missing or fails its checksum. {remedy}")
