"""Turn places in a rendered text into places among its tokens.

Neither tokenizers 1.0 nor SentencePiece's fast path gives offsets. But however a text is cut into tokens, their
spellings in the vocabulary add up to the same width. So the width of the text up to a place tells its token.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from formats.documents import Ids, Mask
from formats.tokenizer.chat.conversation import ChatError
from formats.tokenizer.chat.marks import Span
from formats.tokenizer.engines import Engine
from formats.tokenizer.markers import Markers

_HEADER = 64  # Characters. The widths of texts up to this length are remembered.
_CONTEXT = 32  # Characters that are encoded before a text, since a tokenizer may treat a text's start apart.


class SpanEncoder:
    def __init__(self, engine: Engine, markers: Markers) -> None:
        self._markers = markers
        continuation = getattr(engine, "spec", {}).get("model", {}).get("continuing_subword_prefix") or ""
        widths = [len(token.removeprefix(continuation) or token) if token else 0 for token in engine.vocabulary]
        self._widths = np.array(widths, np.int64)
        self._is_marker = np.zeros(len(widths), bool)
        self._is_marker[list(markers.ids.values())] = True
        self._header_width = lru_cache(1024)(self._width)

    def encode(self, text: str, spans: Sequence[Span]) -> tuple[Ids, Mask]:
        """Encode a text, and flag each token that overlaps one of the spans."""
        pieces = self._markers.pattern.split(text)
        ids = self._markers.encode_split(pieces)
        marker_tokens = self._is_marker.take(ids).nonzero()[0]
        if len(marker_tokens) != len(pieces) // 2:
            raise ChatError("the tokenizer does not keep the template's special tokens whole")
        widths = self._widths.take(ids)
        token_stops = widths.cumsum()
        token_starts = token_stops - widths

        # The places whose width is known: the text's start, and both ends of each marker.
        known = [0, *accumulate(map(len, pieces[:-1]))]
        known_widths = [0] * len(known)
        known_widths[1::2] = token_starts[marker_tokens].tolist()
        known_widths[2::2] = token_stops[marker_tokens].tolist()
        width_at = self._widths_at(text, sorted({place for span in spans for place in span}), known, known_widths)

        starts = token_stops.searchsorted([width_at[start] for start, _ in spans], "right")
        stops = token_starts.searchsorted([width_at[stop] for _, stop in spans], "left")
        flags = np.zeros(len(ids), bool)
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            flags[start:stop] = True
        return ids, flags

    def _widths_at(self, text: str, places: list[int], known: list[int], known_widths: list[int]) -> dict[int, int]:
        """Measure the text up to each place: from the marker before it, or from the place before if that is nearer."""
        found: dict[int, int] = {}
        previous = 0
        for place in places:
            number = bisect_right(known, place) - 1
            marker = max(number - 1, 0)
            if known[number] == place or number % 2:
                found[place] = known_widths[number] + (known[number] < place)
            elif place - known[marker] <= _HEADER:
                found[place] = known_widths[marker] + self._header_width(text[known[marker] : place])
            elif previous - _CONTEXT > known[number]:
                context = previous - _CONTEXT
                found[place] = found[previous] + self._width(text[context:place]) - self._width(text[context:previous])
            else:
                found[place] = known_widths[marker] + self._width(text[known[marker] : place])
            previous = place
        return found

    def _width(self, text: str) -> int:
        return int(self._widths.take(self._markers.encode(text)).sum())
