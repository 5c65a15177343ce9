"""Named tensors as a safetensors file."""

import os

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
    with storage.staging(urls.parent(url)) as path:
        try:
            safetensors.torch.save_file(tensors, path, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise StorageError(f"Cannot write {url}: {error}. Free some space, or check the permissions.") from None
        digest = hash_file(path, os.path.getsize(path))
        storage.publish(path, url)
    return digest
