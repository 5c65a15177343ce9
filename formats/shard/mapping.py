"""Map a file and keep no descriptor, so that `ulimit -n` does not bound the open shards.

Python's `mmap` keeps one for each map, before 3.13's `trackfd`.
"""

import ctypes
import mmap
import os
import weakref

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_FAILED = ctypes.c_void_p(-1).value


class _Pages:
    """Mapped memory, as numpy takes it. It is unmapped when the last view of it goes."""

    def __init__(self, address: int, size: int) -> None:
        is_read_only = True
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, is_read_only)}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False  # A thread may still read at exit.


def map_file(descriptor: int, size: int) -> memoryview:
    """Give a read-only view of a file's first `size` bytes. The descriptor may then be closed."""
    if size == 0:
        return memoryview(b"")
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Pages(address, size)).data
