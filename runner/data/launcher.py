"""Which of how many ranks this process is, by torch.distributed or by the launcher that started it."""

import os
import sys

from schemas.errors import SettingsError

# Of torchrun and its kin, Open MPI, MPICH and srun. A Slurm script has SLURM_NTASKS even where it runs alone.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def launched_rank() -> tuple[int, int]:
    for names in _VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return 0, 1


def find_rank(rank: int | None, size: int | None, launched: tuple[int, int]) -> tuple[int, int]:
    """Complete a rank and a world size. Call it for each read, since a loader may be older than the process group."""
    if size == 1 or (rank is not None and size is not None):
        return rank or 0, size
    group = sys.modules.get("torch.distributed")
    found = (
        (group.get_rank(), group.get_world_size())
        if group and group.is_available() and group.is_initialized()
        else launched
    )
    if rank not in (None, found[0]) or size not in (None, found[1]):
        given = f"rank={rank}" if size is None else f"world_size={size}"
        raise SettingsError(
            f"`Loader` was given only {given}, in rank {found[0]} of {found[1]}. Give rank and world_size, or neither."
        )
    return found
