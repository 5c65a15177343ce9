"""A fastText classifier of languages, such as lid.176 or GlotLID, and the checks of its file."""

import os
import re
import struct
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from formats.hashes import hash_bytes
from pipelines.curate.languages.codes import UNKNOWN, language_code
from schemas.errors import SettingsError, require_extra

_REMEDY = "Give a whole .bin or .ftz file such as lid.176.bin or GlotLID's model.bin, or leave --language-model out."
_MAGIC, _SUPERVISED = 793712314, 3


def _unusable(fault: str) -> SettingsError:
    return SettingsError(f"The file of --language-model {fault}. {_REMEDY}")


class FastText:
    def __init__(self, content: bytes) -> None:
        require_extra("web", "--language-model", "fasttext", "langcodes")
        import fasttext

        labels = _ModelFile(content).checked_labels()
        self._codes = {label: language_code(label) or UNKNOWN for label in labels}
        if "__label__als" in labels and "__label__sq" in labels:
            self._codes["__label__als"] = "gsw"  # Wikipedia's code for Alemannic is ISO's for Albanian.
        self.codes = list(self._codes.values())
        # Many short words, such as "pos" and "neg", are some language's code. Every real model has a major language.
        if 2 * self.codes.count(UNKNOWN) >= len(labels) or not any(
            len(code) == 2 or (code != UNKNOWN and "_" in label.removeprefix("__label__"))
            for label, code in self._codes.items()
        ):
            raise _unusable(f"has labels that are no languages: {', '.join(map(repr, labels[:3]))}")
        self.name = f"fasttext-{hash_bytes(content)}"
        try:
            with tempfile.TemporaryDirectory() as folder:  # fastText reads only from a path.
                Path(folder, "model").write_bytes(content)
                self._model = fasttext.load_model(os.path.join(folder, "model")).f
        except OSError as error:
            raise SettingsError(
                f"The file of --language-model cannot be copied to a temporary folder: {error.strerror}. "
                "Set TMPDIR to a folder that has room for it."
            ) from None
        except ValueError:
            raise _unusable("is damaged") from None
        self.judge([["a"]])

    def judge(self, texts: list[list[str]]) -> list[tuple[str, float]]:
        return [self._judge(" ".join(windows)) for windows in texts]

    def _judge(self, line: str) -> tuple[str, float]:
        chances: dict[str, float] = defaultdict(float)
        try:
            # fastText would stop reading at the word "</s>".
            predictions = self._model.predict(line.replace("</s>", " ") + "\n", 4, 0.001, "replace")
        except RuntimeError:
            raise _unusable("is damaged: some weights are not numbers") from None
        for chance, label in predictions:
            chances[self._codes[label]] += chance if chance > 0 else 0.0  # A language may have a label for each script.
        return max(chances.items(), key=lambda entry: entry[1], default=(UNKNOWN, 0.0))


class _ModelFile:
    """Checks every size in a fastText file. fastText checks none: a bad one makes it hang or crash."""

    def __init__(self, content: bytes) -> None:
        self._content, self._position = content, 0

    def checked_labels(self) -> list[str]:
        if self._content[:8] not in (struct.pack("<2i", _MAGIC, version) for version in (11, 12)):
            raise _unusable("is no fastText model")
        width, _, _, _, _, word_grams, loss, kind, buckets, shortest, longest, _ = self._read("8x12i8x")
        if kind != _SUPERVISED:
            raise _unusable("holds word vectors, and is no classifier")
        self._expect(width > 0 and 1 <= loss <= 4 and buckets >= 0 and word_grams <= 64 and min(shortest, longest) >= 0)
        self._expect(longest <= 64 and (buckets > 0 or (word_grams <= 1 and longest < max(shortest, 1))))
        entries, words, label_count, _, kept_buckets = self._read("3i2q")
        self._expect(words >= 0 and label_count > 0 and entries == words + label_count and kept_buckets >= -1)
        # An entry is its text, a count, and a byte that tells a label from a word.
        self._match(rb"(?:[^\0]*+\0.{8}\0){%d}+" % words)
        labels = []
        for _ in range(label_count):
            label, count = self._match(rb"([^\0]*+)\0(.{8})\x01").groups()
            self._expect(0 < int.from_bytes(count, "little") < 10**15 // label_count)  # The counts shape a tree.
            labels.append(label.decode("utf-8", "replace"))
        rows = np.frombuffer(self._take(8 * max(kept_buckets, 0)), "<i4")[1::2]
        self._expect(bool(((rows >= 0) & (rows < kept_buckets)).all()))
        is_quantized = self._flag()
        self._expect(is_quantized or kept_buckets < 0)
        self._matrix(words + (buckets if kept_buckets < 0 else kept_buckets), width, is_quantized)
        self._matrix(label_count, width, self._flag() and is_quantized)
        self._expect(self._position == len(self._content))
        return labels

    def _matrix(self, rows: int, width: int, is_quantized: bool) -> None:
        has_norms = is_quantized and self._flag()
        self._expect(self._read("2q") == (rows, width))
        if not is_quantized:
            self._take(4 * rows * width)
            return
        (code_bytes,) = self._read("i")
        self._take(code_bytes)
        self._expect(code_bytes == rows * self._quantizer(width))
        if has_norms:
            self._take(rows)
            self._quantizer(1)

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
            raise _unusable("is cut short or damaged")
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
            raise _unusable("is cut short")
        return memoryview(self._content)[self._position - size : self._position]

    @staticmethod
    def _expect(condition: bool) -> None:
        if not condition:
            raise _unusable("is damaged: its sizes do not agree")
