"""gigatoken as a faster encoder for byte-level BPE. `tokenizers` stays the reference, and decides the ids."""

import threading
import unicodedata
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from formats.documents import Documents, Ids
from formats.tokenizer import Tokenizer

# Its cache of words only grows. Starting afresh after this much text bounds it, at about 2% of the time.
_RENEW_AFTER = 1 << 30
_FIRST_UNSETTLED = 0x221
_settled = np.zeros(0x110000, bool)


def _is_settled(text: str) -> bool:
    """Tell whether every version of Unicode classes each character alike.

    The two libraries have tables of different ages, and split text differently at a letter that only one knows.
    """
    for start in range(0, len(text), 1 << 18):
        points = np.frombuffer(text[start : start + (1 << 18)].encode("utf-32-le"), "<u4")
        points = points[points >= _FIRST_UNSETTLED]
        for point in set(points[~_settled[points]].tolist()):
            old, new = (table.category(chr(point)) for table in (unicodedata.ucd_3_2_0, unicodedata))
            if old == "Cn" and new[0] not in "SP":
                return False
            _settled[point] = True
    return True


class Accelerator:
    """One encoder for each thread, since an encoder serves one call at a time."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        spec = msgspec.json.decode(tokenizer.files["tokenizer.json"])
        special = {entry["content"] for entry in spec.get("added_tokens") or [] if entry.get("special")}
        hidden = special | set(tokenizer.info.added_tokens)
        spec["added_tokens"] = [entry for entry in spec.get("added_tokens") or [] if entry["content"] not in hidden]
        self._json = msgspec.json.encode(spec)
        self._tokenizer = tokenizer
        self._idle: list[tuple[Any, int]] = []
        self._lock = threading.Lock()

    def works(self) -> bool:
        """Tell whether gigatoken is installed here, loads the tokenizer, and gives the probes their ids."""
        try:
            return self._tokenizer.is_encoded_by(self.encode)
        except Exception:  # It refuses what it does not support with several kinds of error.
            return False

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        ids = self._encode_all(texts)
        wide = [index for index, text in enumerate(texts) if not text.isascii()]
        if wide and not _is_settled("".join(texts[index] for index in wide)):
            for index in wide:
                if not _is_settled(texts[index]):
                    ids[index] = self._tokenizer.encode(texts[index])
        return ids

    def _encode_all(self, texts: Sequence[str]) -> list[Ids]:
        import gigatoken

        with self._lock:
            encoder, seen = self._idle.pop() if self._idle else (None, 0)
        encoder = encoder or gigatoken.Tokenizer.from_json(self._json)
        result = encoder.encode_batch(list(texts), parallel=False) if texts else []
        if (seen := seen + sum(map(len, texts))) < _RENEW_AFTER:
            with self._lock:
                self._idle.append((encoder, seen))
        if isinstance(result, list):
            return result
        return Documents(result.layout.content.data, np.diff(result.layout.offsets.data)).split()


def try_accelerator(tokenizer: Tokenizer, sample: Sequence[str]) -> Accelerator | None:
    """Give the accelerator, if it loads the tokenizer and gives the reference's ids on `sample` and on the probes."""
    spec = getattr(tokenizer.engine, "spec", None)
    if spec is None:
        return None
    # Only what the differential tests cover: plain byte-level BPE, on text that no normalizer touches.
    if spec["normalizer"] or spec["model"].get("byte_fallback") or "merges" not in spec["model"]:
        return None
    if "p{Ll}" in str(spec["pre_tokenizer"]):  # Unicode 17 changed the case of an old letter.
        return None
    added = [entry["content"] for entry in spec["added_tokens"][:512]]
    texts = [*sample, *(f"a{token}b  {token} \n{token}" for token in added)]
    accelerator = Accelerator(tokenizer)
    agrees = accelerator.works() and all(map(np.array_equal, accelerator.encode(texts), tokenizer.engine.encode(texts)))
    return accelerator if agrees else None
