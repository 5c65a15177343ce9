"""The file of a fastText classifier: checking it, making it smaller, and loading it."""

import os
import re
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from formats.storage.faults import reporting

_MAGIC, _SUPERVISED = 793712314, 3
_WIDTH_AT = 8
_ROWS_AT_ONCE = 1 << 16


def is_fasttext(content: bytes | memoryview) -> bool:
    return bytes(content[:8]) in (struct.pack("<2i", _MAGIC, version) for version in (11, 12))


class FastTextFile:
    """Checks every size in a fastText file. fastText checks none: a bad one makes it hang or crash."""

    def __init__(self, content: bytes | memoryview, unusable: Callable[[str], Exception]) -> None:
        """`unusable` makes the error for a fault, such as "is cut short"."""
        self._content, self._position, self._unusable = content, 0, unusable
        if not is_fasttext(content):
            raise unusable("is no fastText model")
        self._width, _, _, _, _, word_grams, loss, kind, buckets, shortest, longest, _ = self._read("8x12i8x")
        if kind != _SUPERVISED:
            raise unusable("holds word vectors, and is no classifier")
        self._expect(self._width > 0 and 1 <= loss <= 4 and buckets >= 0 and word_grams <= 64)
        self._expect(min(shortest, longest) >= 0 and longest <= 64)
        self._expect(buckets > 0 or (word_grams <= 1 and longest < max(shortest, 1)))
        entries, words, label_count, _, kept_buckets = self._read("3i2q")
        self._expect(words >= 0 and label_count > 0 and entries == words + label_count and kept_buckets >= -1)
        # An entry is its text, a count, and a byte that tells a label from a word.
        self._match(rb"(?:[^\0]*+\0.{8}\0){%d}+" % words)
        self.labels: list[str] = []
        for _ in range(label_count):
            label, count = self._match(rb"([^\0]*+)\0(.{8})\x01").groups()
            self._expect(0 < int.from_bytes(count, "little") < 10**15 // label_count)  # The counts shape a tree.
            self.labels.append(label.decode("utf-8", "replace"))
        rows = np.frombuffer(self._take(8 * max(kept_buckets, 0)), "<i4")[1::2]
        self._expect(bool(((rows >= 0) & (rows < kept_buckets)).all()))
        self._matrices_at, is_quantized = self._position, self._flag()
        self._expect(is_quantized or kept_buckets < 0)
        self._inputs = self._matrix(words + (buckets if kept_buckets < 0 else kept_buckets), self._width, is_quantized)
        self._outputs = self._matrix(label_count, self._width, self._flag() and is_quantized)
        self._expect(self._position == len(self._content))

    def narrowed(self) -> bytes:
        """Give a file that predicts the same with one number a label in each row. 2.4 GB of DCLM's become 48 MB.

        fastText multiplies the mean of some input rows by its output matrix, so each row can be multiplied beforehand.
        """
        width = len(self.labels)
        if self._inputs is None or width >= self._width:
            return bytes(self._content)
        parts = [self._content[:_WIDTH_AT], struct.pack("<i", width), self._content[_WIDTH_AT + 4 : self._matrices_at]]
        parts.append(struct.pack("<?2q", False, len(self._inputs), width))
        with np.errstate(all="ignore"):
            for start in range(0, len(self._inputs), _ROWS_AT_ONCE):
                rows = self._inputs[start : start + _ROWS_AT_ONCE].astype(np.float64)
                parts.append((rows @ self._outputs.T).astype("<f4").tobytes())
        return b"".join([*parts, struct.pack("<?2q", False, width, width), np.eye(width, dtype="<f4").tobytes()])

    def load(self) -> Any:
        import fasttext

        # fastText reads only from a path.
        with reporting("write to", tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
            Path(folder, "model").write_bytes(self._content)
            try:
                return fasttext.load_model(os.path.join(folder, "model")).f
            except ValueError:
                raise self._unusable("is damaged") from None

    def _matrix(self, rows: int, width: int, is_quantized: bool) -> Any:
        """Give a matrix, or None if it is quantized."""
        has_norms = is_quantized and self._flag()
        self._expect(self._read("2q") == (rows, width))
        if not is_quantized:
            return np.frombuffer(self._take(4 * rows * width), "<f4").reshape(rows, width)
        (code_bytes,) = self._read("i")
        self._take(code_bytes)
        self._expect(code_bytes == rows * self._quantizer(width))
        if has_norms:
            self._take(rows)
            self._quantizer(1)
        return None

    def _quantizer(self, width: int) -> int:
        """Give the number of parts in which a row is coded."""
        found, parts, part_width, last_width = self._read("4i")
        self._expect(
            parts > 0 and 0 < last_width <= part_width and found == width == (parts - 1) * part_width + last_width
        )
        self._take(4 * 256 * width)
        return parts

    def _match(self, pattern: bytes) -> re.Match[bytes]:
        found = re.compile(pattern, re.DOTALL).match(self._content, self._position)
        if not found:
            raise self._unusable("is cut short or damaged")
        self._position = found.end()
        return found

    def _flag(self) -> bool:
        (flag,) = self._read("B")
        self._expect(flag <= 1)
        return bool(flag)

    def _read(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def _take(self, size: int) -> memoryview:
        self._expect(size >= 0)
        self._position += size
        if self._position > len(self._content):
            raise self._unusable("is cut short")
        return memoryview(self._content)[self._position - size : self._position]

    def _expect(self, condition: bool) -> None:
        if not condition:
            raise self._unusable("is damaged: its sizes do not agree")
