"""py3langid's model: naive Bayes over the n-grams of bytes that an automaton finds."""

import contextlib
import importlib.resources
import io
import lzma
import math
import mmap
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from formats.documents import Int64, offsets_of
from formats.hashes import hash_bytes
from pipelines.curate.compiled import helper, kernel, longest_run
from pipelines.curate.languages.codes import UNKNOWN, language_code
from schemas.errors import require_extra

Floats = NDArray[np.float64]

_TABLES_VERSION = 1  # Raise it with any change to the stored tables.
_STEPS_IN_A_NAT = 16  # A weight in one byte halves what is read from memory, and makes every sum exact.
_COUNT_UNIT = 256
_COUNT_WEIGHTS = np.array([round(_COUNT_UNIT * math.log1p(count)) for count in range(256)], np.int32)
# How far a window's best language is ahead of the average one, in nats for each byte.
# Prose is nearly always above the second figure, and most source code below the first.
_LEAD_OF_NO_LANGUAGE, _LEAD_OF_PROSE = 0.75, 1.25
_WEIGHT_OF_NO_LANGUAGE = 0.5  # Listings and tables count less against a page than another language does.
_CLOSE, _CLOSE_NATS = 0.2, 6.0  # A window may be in any language within this share of the best one's lead, plus these.
_SHARPNESS = 2.0  # At py3langid's 1, half of all Indonesian sentences get under 0.75.
# Each is a hundred times as rare on the web as Chinese, Arabic or English, which it is easily taken for.
_RARE, _ODDS_OF_RARE = ("wuu", "yue", "ary", "arz", "pcm"), 0.25


class _Tables(NamedTuple):
    next_states: NDArray[np.uint32]  # By a state's row and a byte.
    states: NDArray[np.int32]  # Each state's row, and the n-gram that ends in it or -1.
    weights: NDArray[np.uint8]  # By n-gram and class.
    priors: Floats


class NaiveBayes:
    """py3langid's tables with a compiled loop, since its own loop takes 3 ms for a page."""

    def __init__(self) -> None:
        require_extra("web", "Identifying languages", "py3langid", "langcodes")
        packed = (importlib.resources.files("py3langid") / "data" / "model.npz.xz").read_bytes()
        self.name = f"py3langid-{hash_bytes(packed)[:16]}"
        labels, *tables = _stored_tables(f"{self.name}-{_TABLES_VERSION}", packed)
        self._tables = _Tables(*tables)
        self.codes = [language_code(label) or UNKNOWN for label in labels.tolist()]
        self._first_classes = np.array([self.codes.index(code) for code in self.codes])  # Serbian has two scripts.
        self._log_odds = np.array([math.log(_ODDS_OF_RARE) if code in _RARE else 0.0 for code in self.codes])

    def judge(self, texts: list[list[str]]) -> list[tuple[str, float]]:
        windows = [window.encode() for text in texts for window in text]
        data = np.frombuffer(b"".join(windows), np.uint8)
        offsets = offsets_of(np.array([len(window) for window in windows], np.int64))
        firsts = offsets_of(np.array([len(text) for text in texts], np.int64))
        no_language = self.codes.index(UNKNOWN)
        classes, scores = _judge(data, offsets, firsts, self._tables, self._first_classes, self._log_odds, no_language)
        return [(self.codes[best], score) for best, score in zip(classes.tolist(), scores.tolist(), strict=True)]


def _stored_tables(name: str, packed: bytes) -> list[NDArray[Any]]:
    """Unpack the model once for each machine: that takes over a second, and workers can share a file's 54 MB."""
    path = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "tokenmill-models", name)
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        stored = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        if stored[-32:] == hash_bytes(stored[:-32]).encode():  # type: ignore[arg-type]  # The loop checks no index.
            return _arrays_in(stored[:-32])
    content = _unpacked(packed)
    with contextlib.suppress(OSError):  # With no folder to write to, each process unpacks the model.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            with open(Path(folder, name), "wb") as target:
                target.writelines([content, hash_bytes(content).encode()])
            Path(folder, name).replace(path)
    return _arrays_in(memoryview(content))


def _unpacked(packed: bytes) -> bytes:
    """Give the classes' labels and the tables as .npy files in a row, each at a multiple of 64 bytes."""
    with np.load(io.BytesIO(lzma.decompress(packed)), allow_pickle=False) as model:
        # Only differences between classes matter, so each n-gram's weights count up from its lowest.
        weights = model["ptc"].astype(np.float32)
        weights -= weights.min(axis=1, keepdims=True)
        weights *= _STEPS_IN_A_NAT
        arrays = [
            model["classes"],
            model["nextmove"].astype(np.uint32).reshape(-1, 256),
            np.stack([model["nextmove_row"], model["out_feat"]], axis=1).astype(np.int32),
            weights.round(out=weights).clip(0, 255, out=weights).astype(np.uint8),
            model["pc"].astype(np.float64),
        ]
    content = io.BytesIO()
    for array in arrays:
        np.lib.format.write_array(content, array, version=(1, 0), allow_pickle=False)
        content.write(bytes(-content.tell() % 64))
    return content.getvalue()


def _arrays_in(content: memoryview) -> list[NDArray[Any]]:
    arrays = []
    while content:
        header = io.BytesIO(content[:256])
        np.lib.format.read_magic(header)
        shape, _, dtype = np.lib.format.read_array_header_1_0(header)
        arrays.append(np.frombuffer(content, dtype, math.prod(shape), header.tell()).reshape(shape))
        size = header.tell() + arrays[-1].nbytes
        content = content[size + -size % 64 :]
    return arrays


@kernel
def _judge(
    data: NDArray[np.uint8],
    offsets: Int64,
    firsts: Int64,
    tables: _Tables,
    first_classes: Int64,
    log_odds: Floats,
    no_language: int,
) -> tuple[Int64, Floats]:
    """Give each text's class, and as its score the share of the text that is in it times its probability.

    The windows vote for a language. Those that may be in it are then judged as one text, which tells close languages
    apart better than a window can, and is not misled by a passage in a third language.
    """
    texts, classes = len(firsts) - 1, len(tables.priors)
    most_windows = longest_run(firsts)
    bests, scores = np.full(texts, no_language), np.zeros(texts)
    counts, seen = np.zeros(len(tables.weights), np.uint8), np.empty(len(tables.weights), np.int32)
    sums, nats = np.empty(classes, np.int32), np.empty((most_windows, classes))
    rows, grams = np.empty(most_windows, np.int32), np.empty(len(data), np.int32)
    leads, prose = np.empty(most_windows), np.empty(most_windows)
    votes, pooled, chances = np.empty(classes), np.empty(classes), np.empty(classes)
    for text in range(texts):
        borders = offsets[firsts[text] : firsts[text + 1] + 1]
        _find_grams(data, borders, tables, rows, grams)
        votes[:], whole = 0.0, 0.0
        for window in range(len(borders) - 1):
            size = borders[window + 1] - borders[window]
            _add_up(grams[borders[window] : borders[window + 1]], tables, counts, seen, sums)
            for column in range(classes):
                nats[window, column] = sums[column] / (_STEPS_IN_A_NAT * _COUNT_UNIT)
            best = _highest(nats[window])
            leads[window] = nats[window, best] - _sum(nats[window]) / classes
            likeness = (leads[window] - _LEAD_OF_NO_LANGUAGE * size) / (_LEAD_OF_PROSE - _LEAD_OF_NO_LANGUAGE)
            prose[window] = 0.0 if best == no_language else min(max(likeness, 0.0), size)  # In bytes.
            whole += prose[window] + _WEIGHT_OF_NO_LANGUAGE * (size - prose[window])
            if prose[window]:
                _set_chances(nats[window], size, tables.priors, log_odds, first_classes, chances)
                for column in range(classes):
                    votes[column] += prose[window] * chances[column]
        favorite = _highest(votes)
        if not votes[favorite]:
            continue
        pooled[:], pooled_size, share = 0.0, 0, 0.0
        for window in range(len(borders) - 1):
            own = -np.inf
            for column in range(favorite, classes):
                if first_classes[column] == favorite:
                    own = max(own, nats[window, column])
            if prose[window] and nats[window, _highest(nats[window])] - own <= _CLOSE * leads[window] + _CLOSE_NATS:
                for column in range(classes):
                    pooled[column] += nats[window, column]
                pooled_size += borders[window + 1] - borders[window]
                share += prose[window] / whole
        if share:
            _set_chances(pooled, pooled_size, tables.priors, log_odds, first_classes, chances)
            bests[text] = _highest(chances)
            scores[text] = share * chances[bests[text]]
    return bests, scores


@helper
def _highest(values: Floats) -> int:
    """Like `_sum`, this compiles in a fraction of the time of numpy's method."""
    best, highest = 0, values[0]
    for column in range(1, len(values)):
        if values[column] > highest:
            best, highest = column, values[column]
    return best


@helper
def _sum(values: Floats) -> float:
    total = 0.0
    for column in range(len(values)):
        total += values[column]
    return total


@helper
def _find_grams(
    data: NDArray[np.uint8], borders: Int64, tables: _Tables, rows: NDArray[np.int32], grams: NDArray[np.int32]
) -> None:
    """Note the n-gram that ends at each byte of some windows. They advance in turn, so that cache misses overlap."""
    longest = 0
    for window in range(len(borders) - 1):
        rows[window] = tables.states[0, 0]
        longest = max(longest, borders[window + 1] - borders[window])
    for step in range(longest):
        for window in range(len(borders) - 1):
            place = borders[window] + step
            if place < borders[window + 1]:
                state = tables.next_states[rows[window], data[place]]
                rows[window], grams[place] = tables.states[state, 0], tables.states[state, 1]


@helper
def _add_up(
    grams: NDArray[np.int32],
    tables: _Tables,
    counts: NDArray[np.uint8],
    seen: NDArray[np.int32],
    sums: NDArray[np.int32],
) -> None:
    """Sum each class's weights of a window's n-grams. One that occurs n times counts log(1 + n) times."""
    distinct = 0
    for gram in grams:
        if gram >= 0:
            seen[distinct] = gram
            distinct += counts[gram] == 0
            counts[gram] = min(counts[gram] + 1, 255)
    for column in range(len(sums)):
        sums[column] = 0
    for place in range(distinct):
        weights, times = tables.weights[seen[place]], _COUNT_WEIGHTS[counts[seen[place]]]
        counts[seen[place]] = 0
        for column in range(len(sums)):
            sums[column] += times * weights[column]


@helper
def _set_chances(
    nats: Floats, size: int, priors: Floats, log_odds: Floats, first_classes: Int64, chances: Floats
) -> None:
    """Make probabilities. N-grams overlap, so naive Bayes is too sure by a factor that grows as the size's root."""
    sharpness, highest, total = _SHARPNESS / math.sqrt(size), -np.inf, 0.0
    for column in range(len(nats)):
        chances[column] = (nats[column] + priors[column]) * sharpness + log_odds[column]
        highest = max(highest, chances[column])
    for column in range(len(nats)):
        chance = math.exp(chances[column] - highest) if chances[column] > highest - 16 else 0.0
        chances[column] = 0.0
        chances[first_classes[column]] += chance
        total += chance
    for column in range(len(nats)):
        chances[column] /= total
