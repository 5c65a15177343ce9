"""What the ranks do together: join a process group, run collectives, share a download, and stop at the same step."""

import contextlib
import datetime
import fcntl
import os
import secrets
import socket
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor
from torch.distributed import FileStore  # type: ignore[attr-defined]
from torch.distributed.distributed_c10d import _abort_process_group

from formats import storage
from formats.storage.faults import reporting
from runner.train.ranks.launch import RENDEZVOUS, StopRequest
from schemas.errors import PeerLostError, RunError, StorageError, TokenmillError
from schemas.reporter import Reporter
from schemas.train import MachineConfig

# A rank may wait for another's download or checkpoint for longer than nccl's 10 minutes.
_TIMEOUT = datetime.timedelta(hours=1)
_ABORT_SECONDS = 10.0
_PEER_LOST = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")
_GRACE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


@dataclass(frozen=True)
class World:
    """This process's rank and device. Only rank 0's `reporter` shows anything. Collectives run if it `has_group`."""

    rank: int
    size: int
    device: torch.device
    bf16: bool = False
    compiled: bool = False
    reporter: Reporter = field(default_factory=Reporter)
    has_group: bool = False

    @property
    def is_main(self) -> bool:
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
        return int(self.sum(torch.tensor(secrets.randbits(63) if self.is_main else 0, device=self.device)))


ALONE = World(0, 1, torch.device("cpu"))


def local_world(config: MachineConfig, rank: int = 0, size: int = 1, dry_run: bool = False) -> World:
    """Choose the device, the precision and whether to compile. A dry run can plan for CUDA with no GPU here."""
    if config.device != "cpu" and torch.cuda.is_available():
        index = int(os.environ.get("LOCAL_RANK", 0))
        if index >= torch.cuda.device_count():
            raise RunError(
                f"Rank {rank} needs GPU {index}, and torch finds {torch.cuda.device_count()}. "
                "Lower --nproc, or give --device cpu."
            )
        device, has_bf16 = torch.device("cuda", index), torch.cuda.get_device_capability(index)[0] >= 8
    elif config.device != "cuda":
        device, has_bf16 = torch.device("cpu"), False
    elif dry_run:
        device, has_bf16 = torch.device("cuda", 0), True
    else:
        remedy = "Check the driver with nvidia-smi" if torch.version.cuda else "Install a torch that is built for CUDA"
        raise RunError(
            f"--device cuda needs a GPU, and torch {torch.__version__} finds none on {socket.gethostname()}. "
            f"{remedy}, or give --device cpu."
        )
    bf16 = config.precision == "bf16" or (config.precision == "auto" and has_bf16)
    compiled = device.type == "cuda" if config.compile is None else config.compile
    return World(rank, size, device, bf16, compiled)


@contextlib.contextmanager
def joined(config: MachineConfig, reporter: Reporter) -> Iterator[World]:
    """Join the ranks that `torchrun` or `--nproc` started, if any. The process group is always released."""
    world = local_world(config, int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
    has_group = world.size > 1 or dist.is_torchelastic_launched()  # One rank under torchrun tries a machine's nccl.
    world = replace(world, reporter=reporter if world.is_main else world.reporter, has_group=has_group)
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
        # Some nccl versions can hang in an abort too, and the error must still be reported.
        aborting = threading.Thread(target=_abort_process_group, daemon=True)
        aborting.start()
        aborting.join(_ABORT_SECONDS)
        raise
    dist.destroy_process_group()


@contextlib.contextmanager
def local_copy(url: str, world: World) -> Iterator[str]:
    """Give a path at which the file can be read until the block ends. Every rank must call."""
    if storage.is_local(url):
        with reporting("read", url):
            yield url
        return
    with _shared_file(world) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        if os.fstat(descriptor).st_size == 0:  # No other rank of this machine has fetched it.
            try:
                with open(descriptor, "wb", closefd=False) as file:
                    storage.copy_to(url, file)
            except BaseException:
                os.ftruncate(descriptor, 0)  # Or another rank would take a part for the whole.
                raise
            os.lseek(descriptor, 0, os.SEEK_SET)  # On macOS, whoever opens /dev/fd/N starts at this offset.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        yield f"/dev/fd/{descriptor}"


@contextlib.contextmanager
def _shared_file(world: World) -> Iterator[int]:
    """Open one temporary file on all the ranks of a machine.

    Its name is removed before it is filled, so a kill leaves nothing behind and no rank has to outlive another.
    """
    folder = tempfile.gettempdir()
    # With the host's name, machines keep apart even where their temporary folder is on a network.
    path = os.path.join(folder, f"tokenmill-{socket.gethostname()}-{world.random_number():x}")
    with reporting("write to", folder):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            world.wait()
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            yield descriptor
        finally:
            os.close(descriptor)


class StoppedError(Exception):
    """Ends a long piece of work, on every rank at once."""


class Stop:
    """A request to stop, or a fault in the data, may reach one rank only, and all must stop at the same step.

    `is_requested` and `fault` are this rank's. Decide only by `agreed` and `last_step`, which all ranks share.
    """

    def __init__(self, request: StopRequest, last_step: int, world: World) -> None:
        self._request, self._world = request, world
        self.agreed, self.last_step = False, last_step
        self.fault: TokenmillError | None = None

    @property
    def is_requested(self) -> bool:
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

    def synchronize(self) -> None:
        """Agree to stop if any rank has had a request. Every rank must call."""
        self.agreed = self._world.any(self.is_requested)

    def raise_if_agreed(self) -> None:
        """Synchronize, and raise `StoppedError` if the ranks stop. Every rank must call."""
        self.synchronize()
        if self.agreed:
            raise StoppedError


def warn_of_short_grace(world: World) -> None:
    """Warn where torchrun was asked for more time to save, and is too old to know the setting."""
    if _GRACE in os.environ and torch.__version__ < "2.12":  # torch compares these as versions.
        world.reporter.warn(
            f"torchrun {torch.__version__} ignores {_GRACE}, and kills a run that is still saving 30 s after "
            "SIGTERM. Upgrade to torch 2.12 or later."
        )
