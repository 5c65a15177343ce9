"""The calls of gigatoken."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from formats.documents import Documents, Ids


class Gigatoken:
    """One encoder for each thread, since an encoder serves one call at a time.

    An encoder's cache of words only grows, so a new one takes its place after `renew_after` characters.
    """

    def __init__(self, json: bytes, renew_after: int = 1 << 30) -> None:
        self._json, self._renew_after = json, renew_after
        self._idle: list[tuple[Any, int]] = []
        self._lock = threading.Lock()

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        import gigatoken

        with self._lock:
            encoder, seen = self._idle.pop() if self._idle else (None, 0)
        encoder = encoder or gigatoken.Tokenizer.from_json(self._json)
        result = encoder.encode_batch(list(texts), parallel=False) if texts else []
        if (seen := seen + sum(map(len, texts))) < self._renew_after:
            with self._lock:
                self._idle.append((encoder, seen))
        if isinstance(result, list):
            return result
        return Documents(result.layout.content.data, np.diff(result.layout.offsets.data)).split()
