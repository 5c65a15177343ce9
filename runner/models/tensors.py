"""Named tensors as a safetensors file."""

import contextlib
import os
from collections.abc import Iterator

import safetensors
import safetensors.torch
from torch import Tensor

from formats import storage
from formats.hashes import hash_file
from formats.storage import urls
from schemas.errors import StorageError

Tensors = dict[str, Tensor]


def write_tensors(url: str, tensors: Tensors) -> str:
    """Write a safetensors file, whole or not at all, and return its hash."""
    with storage.staging(urls.parent(url)) as path, _in_utf8(path) as plain_path:
        usual_mode = os.stat(path).st_mode
        try:
            safetensors.torch.save_file(tensors, plain_path, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise StorageError(f"Cannot write {url}: {error}. Free some space, or check the permissions.") from None
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            os.chmod(path, usual_mode)  # safetensors makes a file that only its owner can read.
        digest = hash_file(path, os.path.getsize(path))
        storage.publish(path, url)
    return digest


def read_tensors(path: str) -> Tensors:
    with _in_utf8(path) as plain_path:
        return safetensors.torch.load_file(plain_path)


@contextlib.contextmanager
def _in_utf8(path: str) -> Iterator[str]:
    """Give a file a path that safetensors takes. Linux allows any bytes in a folder's name, and it does not."""
    if path == os.fsencode(path).decode(errors="replace"):
        yield path
        return
    folder, name = os.path.split(path)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/dev/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)
