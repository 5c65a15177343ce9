"""Says which language a text is in, with py3langid's bundled model or with a fastText classifier.

A long text is judged on windows that are spread over it, so its cost is bounded and a menu at its top decides nothing.
"""

import re
import unicodedata
from collections.abc import Sequence

from pipelines.curate.languages.codes import UNKNOWN
from pipelines.curate.languages.fasttext_model import FastText
from pipelines.curate.languages.naive_bayes import NaiveBayes

_METHOD = 1  # Goes into a dataset's id. Raise it with any change to a code or a score.
_WINDOWS, _WINDOW_BYTES = 16, 56  # With 8 of twice the size, more pages with listings came out as English.
_SHORT_BYTES = 320  # A text up to this size is one window.
_LETTER = re.compile(r"[^\W\d_]")


class Identifier:
    """A language model: the content of a fastText file, or else py3langid's. Several threads may use one."""

    def __init__(self, model: bytes = b"") -> None:
        self._model = FastText(model) if model else NaiveBayes()
        self.languages = frozenset(self._model.codes) - {UNKNOWN}
        self.version = f"{self._model.name}-{_METHOD}"

    def identify(self, texts: Sequence[str]) -> tuple[list[str], list[float]]:
        """Give each text's language and a score from 0 to 1. A text in no language has `UNKNOWN` and 0."""
        windows = {number: found for number, text in enumerate(texts) if (found := _windows_of(text))}
        codes, scores = [UNKNOWN] * len(texts), [0.0] * len(texts)
        for number, (code, score) in zip(windows, self._model.judge(list(windows.values())), strict=True):
            if code != UNKNOWN:
                codes[number], scores[number] = code, round(min(score, 1.0), 4)
        return codes, scores


def _windows_of(text: str) -> list[str]:
    """Take the middle of each of a text's equal parts, or nothing if there is no letter in them."""
    data = text.encode("utf-8", "ignore")  # In bytes, a Chinese passage weighs about as much as its translation.
    if len(data) <= _SHORT_BYTES:
        pieces = [data]
    else:
        count = min(len(data) // _WINDOW_BYTES, _WINDOWS)
        starts = (len(data) * (2 * part + 1) // (2 * count) - _WINDOW_BYTES // 2 for part in range(count))
        pieces = [data[start : start + _WINDOW_BYTES] for start in starts]
    windows = [" ".join(piece.decode("utf-8", "ignore").split()) for piece in pieces]
    if not any(map(_LETTER.search, windows)):
        return []
    return [unicodedata.normalize("NFC", window.lower() if window.isupper() else window) for window in windows]
