"""This process's place among the ranks, and the little that they say to each other."""

import contextlib
import datetime
import os
import secrets
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor
from torch.distributed import FileStore  # type: ignore[attr-defined]
from torch.distributed.distributed_c10d import _abort_process_group

from runner.train.ranks.launch import RENDEZVOUS
from schemas.errors import PeerLostError, RunError
from schemas.reporter import Reporter
from schemas.train import MachineConfig

# A rank may wait for another's download or checkpoint for longer than nccl's 10 minutes.
_TIMEOUT = datetime.timedelta(hours=1)
_ABORT_SECONDS = 10.0
_PEER_LOST = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


@dataclass(frozen=True)
class World:
    """Only rank 0's `reporter` is heard, so that each thing is said once. Collectives run if it `has_group`."""

    rank: int
    size: int
    device: torch.device
    bf16: bool = False
    compiled: bool = False
    reporter: Reporter = field(default_factory=Reporter)
    has_group: bool = False

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        """Sum over the ranks, in place. On CUDA the host does not wait for it."""
        if self.has_group:
            dist.all_reduce(values)
        return values

    def gathered(self, rows: Tensor) -> Tensor:
        """Put all ranks' rows together on the host, in the ranks' order. Every rank must call."""
        counts = torch.zeros(self.size, dtype=torch.int64, device=self.device)
        counts[self.rank] = len(rows)
        start, total = int(self.sum(counts)[: self.rank].sum()), int(counts.sum())
        every = torch.zeros(total, *rows.shape[1:], dtype=rows.dtype, device=self.device)
        every[start : start + len(rows)] = rows
        return self.sum(every).cpu()

    def all_have(self, text: str) -> bool:
        """Tell whether every rank has this same text. No rank returns before all have called."""
        hashes = torch.zeros(self.size, dtype=torch.int64, device=self.device)
        hashes[self.rank] = xxhash.xxh3_64_intdigest(text.encode(errors="replace")) >> 1
        return len(self.sum(hashes).unique()) == 1

    def any(self, flag: bool) -> bool:
        """Tell whether the flag is true on some rank. No rank returns before all have called."""
        return bool(self.sum(torch.tensor(int(flag), device=self.device)))

    def wait(self) -> None:
        """Return when all ranks have called."""
        self.any(False)

    def random_number(self) -> int:
        """Draw a number that is the same on every rank. Every rank must call."""
        return int(self.sum(torch.tensor(secrets.randbits(63) if self.leads else 0, device=self.device)))


ALONE = World(0, 1, torch.device("cpu"))


def planned_world(config: MachineConfig, reporter: Reporter) -> World:
    """Give the world that a dry run describes. A run on CUDA can be planned on a machine with no GPU."""
    if config.device == "cuda" and not torch.cuda.is_available():
        world = _world_on(torch.device("cuda", 0), config, 0, config.nproc, has_bf16=True)
    else:
        world = local_world(config, 0, config.nproc)
    return replace(world, reporter=reporter)


def local_world(config: MachineConfig, rank: int = 0, size: int = 1) -> World:
    """Choose the device and the precision that the settings mean on this machine."""
    if config.device == "cuda" and not torch.cuda.is_available():
        remedy = "Check the driver with nvidia-smi" if torch.version.cuda else "Install a torch that is built for CUDA"
        raise RunError(
            f"--device cuda needs a GPU, and torch {torch.__version__} finds none on {socket.gethostname()}. "
            f"{remedy}, or give --device cpu."
        )
    cuda = config.device != "cpu" and torch.cuda.is_available()
    index = int(os.environ.get("LOCAL_RANK", 0))
    if cuda and index >= torch.cuda.device_count():
        raise RunError(
            f"Rank {rank} needs GPU {index}, and torch finds {torch.cuda.device_count()}. "
            "Lower --nproc, or give --device cpu."
        )
    has_bf16 = cuda and torch.cuda.get_device_capability(index)[0] >= 8
    device = torch.device("cuda", index) if cuda else torch.device("cpu")
    return _world_on(device, config, rank, size, has_bf16)


def _world_on(device: torch.device, config: MachineConfig, rank: int, size: int, has_bf16: bool) -> World:
    """Choose the precision and whether to compile, where the settings leave them to the device."""
    bf16 = config.precision == "bf16" or (config.precision == "auto" and has_bf16)
    compiled = device.type == "cuda" if config.compile is None else config.compile
    return World(rank, size, device, bf16, compiled)


@contextlib.contextmanager
def joined(config: MachineConfig, reporter: Reporter) -> Iterator[World]:
    """Join the ranks that `torchrun` or `--nproc` started, if any. The process group is always released."""
    world = local_world(config, int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
    has_group = world.size > 1 or dist.is_torchelastic_launched()  # One rank under torchrun tries a machine's nccl.
    world = replace(world, reporter=reporter if world.leads else world.reporter, has_group=has_group)
    if world.device.type == "cuda":
        torch.cuda.set_device(world.device)
    needs_group = has_group and not dist.is_initialized()
    try:
        with _process_group(world) if needs_group else contextlib.nullcontext():
            yield world
    except torch.OutOfMemoryError:
        raise RunError(
            f"Rank {world.rank} ran out of GPU memory. Lower --micro-batch-size, or add --activation-checkpointing "
            "or --shard-optimizer. A run resumes with any of them."
        ) from None
    except RuntimeError as error:
        if world.size > 1 and any(sign in str(error) for sign in _PEER_LOST):
            raise PeerLostError(
                f"Rank {world.rank} stops because another rank has failed. See that rank's error."
            ) from None
        raise


@contextlib.contextmanager
def _process_group(world: World) -> Iterator[None]:
    """Hold the ranks' group for the block, and abort it if the block fails.

    Under nccl, destroying a group waits for the other ranks, which may be in a collective that waits for this one.
    """
    cuda = world.device.type == "cuda"
    dist.init_process_group(
        "nccl" if cuda else "gloo",
        store=FileStore(os.environ[RENDEZVOUS], world.size) if RENDEZVOUS in os.environ else None,
        rank=world.rank,
        world_size=world.size,
        timeout=_TIMEOUT,
        device_id=world.device if cuda else None,
    )
    try:
        yield
    except BaseException:
        # Some nccl versions can hang in an abort too, and the error must still be told.
        aborting = threading.Thread(target=_abort_process_group, daemon=True)
        aborting.start()
        aborting.join(_ABORT_SECONDS)
        raise
    dist.destroy_process_group()
