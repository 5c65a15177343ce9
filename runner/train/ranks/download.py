"""A local copy of a file of weights, which the ranks of a machine fetch once and share."""

import contextlib
import fcntl
import os
import socket
import tempfile
from collections.abc import Iterator

from formats import storage
from formats.storage.faults import reporting
from runner.train.ranks.world import World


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
            _download(url, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        yield f"/dev/fd/{descriptor}"


def _download(url: str, descriptor: int) -> None:
    """Fill the file, or leave it empty, so that no other rank takes a part for the whole."""
    try:
        with open(descriptor, "wb", closefd=False) as file:
            storage.copy_to(url, file)
    except BaseException:
        os.ftruncate(descriptor, 0)
        raise
    os.lseek(descriptor, 0, os.SEEK_SET)  # On macOS, whoever opens /dev/fd/N starts at this offset.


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
