"""Rows that wait on a local disk for a later block."""

import os
import struct
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

_HEAD = struct.Struct("<qq")  # Where the box's message before this one lies, and the size of this one.
_NO_MESSAGE = -1


class Mailboxes:
    """All the boxes share one file, in which each is a chain of messages. Memory holds one number for a box."""

    def __init__(self, file: IO[bytes], row_type: np.dtype[Any]) -> None:
        self._file, self._row_type = file, row_type
        self._newest: dict[int, int] = {}

    def post(self, boxes: NDArray[Any], rows: NDArray[Any], chosen: NDArray[Any]) -> None:
        """Put each of the `chosen` rows into the box that is at its place in `boxes`."""
        order = np.argsort(boxes, kind="stable")
        names, starts = np.unique(boxes[order], return_index=True)
        for box, places in zip(names.tolist(), np.split(order, starts[1:]), strict=False):
            message, position = rows[chosen[places]].tobytes(), self._file.seek(0, os.SEEK_END)
            self._file.write(_HEAD.pack(self._newest.get(box, _NO_MESSAGE), len(message)))
            self._file.write(message)
            self._newest[box] = position

    def collect(self, box: int) -> NDArray[Any]:
        """Empty a box. Its rows come in no order."""
        content, position = bytearray(), self._newest.pop(box, _NO_MESSAGE)
        while position != _NO_MESSAGE:
            self._file.seek(position)
            position, size = _HEAD.unpack(self._file.read(_HEAD.size))
            content += self._file.read(size)
        return np.frombuffer(content, self._row_type)
