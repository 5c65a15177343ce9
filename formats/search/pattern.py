"""Match a text against tokens without decoding them.

A *fit* is a token together with an offset into the query at which it agrees with the query, hanging over either end or
not. Every match has a fit that covers any one byte of the query. So one pass looks for the few tokens that can cover
the rarest byte, the *anchor*, and only their neighbours are looked at.

Looking for the text's own ids would miss most matches, and decoding every token is slow.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from formats.documents import Ids, Int64, Mask, offsets_of, spread
from formats.tokenizer import Tokenizer
from formats.tokenizer.spelling import Spelling, spelling_of
from schemas.errors import SettingsError, TokenizerError

_CHUNK = 1 << 19  # Tokens.
# Nanoseconds, for a token: to compare it with one id, to look it up in a table, and to follow it up as a candidate.
_COMPARING, _LOOKING_UP, _FOLLOWING = 0.1, 1.4, 50.0

MOST_BYTES = 10_000


class AnchorByte(NamedTuple):
    """The `tokens` that can cover one byte. Entry e of the pattern does so at `offsets[first[e] : first[e + 1]]`."""

    tokens: Int64
    is_token: Mask
    first: Int64
    offsets: Int64


class Hits(NamedTuple):
    """Matches in order: the first and the last token of each, and how many bytes into the first it starts."""

    first: Int64
    last: Int64
    lead: Int64

    def where(self, keep: Mask) -> "Hits":
        return Hits(self.first[keep], self.last[keep], self.lead[keep])


class Pattern:
    """Each token that has a fit has an entry in the tables, from 1. Entry 0 stands for all the others."""

    def __init__(self, query: bytes, spelling: Spelling) -> None:
        self.query, self._spelling = query, spelling
        fit_tokens, self._fit_offsets = np.array(list(_fits(query, spelling.pieces)), np.int64).reshape(-1, 2).T
        self._tokens, numbers = np.unique(fit_tokens, return_inverse=True)
        self._fit_entries = numbers + 1
        self._entries = np.zeros(len(spelling.pieces) + 1, np.int64)  # The last is for ids beyond the vocabulary.
        self._entries[fit_tokens] = self._fit_entries
        self._sizes = np.array([0, *(len(spelling.pieces[token]) for token in self._tokens)])
        self._reach = int(self._sizes.max())  # No offset is below its negative.
        self._fit_bits = np.zeros((len(self._sizes), (self._reach + len(query)) // 8 + 1), np.uint8)
        columns = self._fit_offsets + self._reach
        np.bitwise_or.at(self._fit_bits, (self._fit_entries, columns >> 3), (1 << (columns & 7)).astype(np.uint8))
        self._can_overlap = any(query.endswith(query[:size]) for size in range(1, len(query)))

    def own_spelling(self) -> Spelling:
        """Give the spelling with only the tokens that have a fit. It makes the same pattern, and faster."""
        pieces = [piece if entry else b"" for piece, entry in zip(self._spelling.pieces, self._entries, strict=False)]
        return self._spelling._replace(pieces=pieces)

    def anchor_for(self, sample: Ids) -> AnchorByte:
        """Choose the byte that is cheapest to look for in tokens like these. Any gives the same matches."""
        size = len(self.query)
        starts = np.maximum(self._fit_offsets, 0)
        stops = np.minimum(self._fit_offsets + self._sizes[self._fit_entries], size)
        shares = np.bincount(self._entries_of(sample), minlength=len(self._sizes)) / len(sample)

        def over_each_byte(weights: np.ndarray | None) -> np.ndarray:
            return (np.bincount(starts, weights, size + 1) - np.bincount(stops, weights, size + 1)).cumsum()[:size]

        scanning = np.minimum(_COMPARING * over_each_byte(None), _LOOKING_UP)
        byte = np.argmin(scanning + _FOLLOWING * over_each_byte(shares[self._fit_entries]))
        covers = (starts <= byte) & (byte < stops)
        entries, offsets = self._fit_entries[covers], self._fit_offsets[covers]
        tokens = self._tokens[np.unique(entries) - 1]
        is_token = np.zeros(len(self._entries), bool)
        is_token[tokens] = True
        first = offsets_of(np.bincount(entries, minlength=len(self._sizes)))
        return AnchorByte(tokens, is_token, first, offsets[np.lexsort([-offsets, entries])])

    def find(self, tokens: Ids, document_offsets: Int64, anchor: AnchorByte) -> Hits:
        """Find the matches in some documents. None crosses a document's end or a special token, or overlaps another."""
        places = _places_of(anchor, tokens)
        entries = self._entries_of(tokens[places])
        owners, numbers = spread(np.diff(anchor.first)[entries])
        places, entries = places[owners], entries[owners]
        starts = anchor.offsets[anchor.first[entries] + numbers]

        last, goes_on = self._follow_right(tokens, places, starts + self._sizes[entries])
        first, starts, is_match = self._follow_left(tokens, places[goes_on], starts[goes_on])
        hits = Hits(first, last[goes_on], -starts).where(is_match)

        documents = document_offsets.searchsorted(hits.first, "right") - 1
        is_within = hits.last < document_offsets[documents + 1]
        hits = hits.where(is_within & ~self._starts_at_added_space(tokens, hits, document_offsets[documents]))
        return self._apart(tokens, hits)

    def _entries_of(self, tokens: Ids) -> Int64:
        return self._entries.take(tokens, mode="clip")

    def _is_fit(self, entries: Int64, offsets: Int64) -> Mask:
        columns = offsets + self._reach
        bits: Mask = (self._fit_bits[entries, columns >> 3] >> (columns & 7) & 1).astype(bool)
        return bits

    def _follow_right(self, tokens: Ids, places: Int64, ends: Int64) -> tuple[Int64, Mask]:
        """Go on from tokens that end at these offsets. Give each one's last token, and whether it reached the end."""
        last, has_failed = places.copy(), np.zeros(len(places), bool)
        going = np.flatnonzero(ends < len(self.query))
        while len(going):
            last[going] += 1
            entries = self._entries_of(tokens.take(last[going], mode="clip"))
            fits = (last[going] < len(tokens)) & self._is_fit(entries, ends[going])
            has_failed[going[~fits]] = True
            ends[going] += self._sizes[entries]
            going = going[fits & (ends[going] < len(self.query))]
        return last, ~has_failed

    def _follow_left(self, tokens: Ids, first: Int64, starts: Int64) -> tuple[Int64, Int64, Mask]:
        """Go back from tokens that start at these offsets, moving both. Tell also whether each reached the start."""
        has_failed = np.zeros(len(first), bool)
        going = np.flatnonzero(starts > 0)
        while len(going):
            first[going] -= 1
            entries = self._entries_of(tokens.take(first[going], mode="clip"))
            starts[going] -= self._sizes[entries]
            fits = (first[going] >= 0) & self._is_fit(entries, starts[going])
            has_failed[going[~fits]] = True
            going = going[fits & (starts[going] > 0)]
        return first, starts, ~has_failed

    def _starts_at_added_space(self, tokens: Ids, hits: Hits, document_starts: Int64) -> Mask:
        """Tell which matches start with the space that some tokenizers put before a document's text."""
        if not (self._spelling.adds_space and self.query.startswith(b" ")):
            return np.zeros(len(hits.first), bool)
        text_starts = document_starts + np.isin(tokens[document_starts], self._spelling.specials)
        is_added: Mask = (hits.first == text_starts) & (hits.lead == 0)
        return is_added

    def _apart(self, tokens: Ids, hits: Hits) -> Hits:
        """Leave out each match that overlaps an earlier one that stays, as `str.count` does."""
        if not self._can_overlap or (hits.first[1:] > hits.last[:-1]).all():
            return hits
        # A token that has no entry counts as a whole query's bytes, since no match goes through it.
        sizes = np.where(self._sizes > 0, self._sizes, len(self.query))[self._entries_of(tokens)]
        keep, free_from = [], 0
        for start in (offsets_of(sizes)[hits.first] + hits.lead).tolist():
            keep.append(start >= free_from)
            if keep[-1]:
                free_from = start + len(self.query)
        return hits.where(np.array(keep))


def _fits(query: bytes, pieces: list[bytes]) -> Iterator[tuple[int, int]]:
    for token, piece in enumerate(pieces):
        if not piece or (piece[0] not in query and query[0] not in piece):
            continue
        for offset in _occurrences(piece, query, 0):
            yield token, offset
        for offset in _occurrences(piece[:1], query, max(len(query) - len(piece) + 1, 0)):
            if piece.startswith(query[offset:]):  # It hangs over the end.
                yield token, offset
        for lead in _occurrences(query[:1], piece, 1):
            if query.startswith(piece[lead : lead + len(query)]):  # It hangs over the start.
                yield token, -lead


def _occurrences(part: bytes, whole: bytes, start: int) -> Iterator[int]:
    while (start := whole.find(part, start)) >= 0:
        yield start
        start += 1


def _places_of(anchor: AnchorByte, tokens: Ids) -> Int64:
    """Find the anchor's tokens. This is the one pass over all, in few calls, since each must win the GIL back."""
    ids = anchor.tokens.astype(tokens.dtype)[:, None]
    is_few = _COMPARING * len(ids) < _LOOKING_UP
    is_candidate = np.empty(len(tokens), bool)
    for start in range(0, len(tokens), _CHUNK):
        chunk, flags = tokens[start : start + _CHUNK], is_candidate[start : start + _CHUNK]
        if is_few:
            np.bitwise_or.reduce((chunk == ids).view(np.uint8), out=flags.view(np.uint8))
        else:
            anchor.is_token.take(chunk, out=flags, mode="clip")
    return np.flatnonzero(is_candidate)


def pattern_for(
    text: str, tokenizer: Tokenizer, dataset: str, warn: Callable[[str], None], spelling: Spelling | None = None
) -> Pattern:
    """Make the pattern of the bytes that a tokenizer's tokens spell for a user's text.

    Searching for the text's own ids would miss most matches, since its edges merge with their neighbours. Its ids only
    show what the tokenizer makes of it, such as lower case or one space for several.
    """
    _check(text)
    if not tokenizer.files:
        raise TokenizerError(f"{dataset} has no tokenizer, so it has no text. Import it again with --tokenizer.")
    spelling, core = spelling or spelling_of(tokenizer), text.strip()
    ids = tokenizer.encode(core).tolist()
    if tokenizer.info.unk_id in ids:
        warn(f"The tokenizer of {dataset} has no token for a part of TEXT, so the tokens may have lost it.")
        return Pattern(text.encode(), spelling)
    before, after = (text.partition(core)[::2]) if core else (text, "")
    query = _spaces(before, tokenizer, spelling) + spelling.of(ids).strip(b" ") + _spaces(after, tokenizer, spelling)
    if not query:
        raise SettingsError(f"The tokenizer of {dataset} keeps nothing of TEXT. Give other words.")
    return Pattern(query, spelling)


def _check(text: str) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise SettingsError("TEXT is not UTF-8, as the datasets' text is. Check the terminal's encoding.") from None
    if size == 0:
        raise SettingsError("TEXT is empty. Give the text to look for.")
    if size > MOST_BYTES:
        raise SettingsError(f"TEXT has {size:,} bytes, and the most is {MOST_BYTES:,}. Look for a part of it.")


def _spaces(spaces: str, tokenizer: Tokenizer, spelling: Spelling) -> bytes:
    """Spell white space as it is between two words. At a text's ends, many tokenizers drop it or add their own."""
    if not spaces:
        return b""
    framed = spelling.of(tokenizer.encode(f"a{spaces}a")).strip(b" ")
    return framed[1:-1] if framed[:1] == framed[-1:] == b"a" else spaces.encode()
