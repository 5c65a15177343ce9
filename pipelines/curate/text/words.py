"""The words by which texts are compared.

A word is a run of letters and digits, without its case and in Unicode's compatibility decomposition. So a copy that was
wrapped, cased, punctuated or normalized anew has the same words. In a script without spaces, and in Hangul, each
character with its marks is a word.

The operators between two words are one more word, so that `7 + 3` is not `7 * 3`. Some signs are as often layout: a
dash counts only before a digit. Beside a line break, so do `* / + > |`, which may start an item, a quote or a comment.
"""

import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from formats.documents import Documents, Ids, Int64
from pipelines.curate.compiled import ODD, helper, kernel, signed
from pipelines.curate.text.characters import Bytes, all_characters, wide_character
from pipelines.curate.text.texts import SLACK, Speller, Texts, TokenBytes, append_piece, prefix_ends_of

# A word's hash has its kind in the lowest three bits. A NUMBER ends in a digit, and a CLUSTER is of Thai or the like.
WordHashes = NDArray[np.uint32]
NO_WORD, WORD, NUMBER, OPERATORS, HAN, KANA, HANGUL, CLUSTER = range(8)
KIND_MASK = 7
_MARK = 8  # The kind of a character that belongs to the one before it.
_KINDS = {
    WORD: r"\p{L}",
    NUMBER: r"\p{N}",
    HAN: r"[[\p{Han}\p{Yi}]&&[\p{L}\p{N}]]",
    KANA: r"[[\p{Hiragana}\p{Katakana}\p{Bopomofo}\u30fc]&&\p{L}]",
    HANGUL: r"[\p{Hangul}&&\p{L}]",
    CLUSTER: r"[[\p{Line_Break=SA}\p{Javanese}\p{Balinese}]&&\p{L}]",
    # With the later parts of a Hangul syllable, and the vowels of Thai and Lao that follow their consonant.
    _MARK: r"[[\p{M}\u1160-\u11ff\u0e30\u0e32\u0e45\u0eb0\u0eb2]--[\p{Variation_Selector}\u0338]]",
}

# A gap is what stands between two words. It is a sum over its characters, with ten bits for each of these counts,
# then a bit for a digit that follows, and then a hash of its signs.
_DASH, _WEAK_OPERATOR, _OPERATOR, _LINE_BREAK, _BEFORE_DIGIT = (1 << 10 * field for field in range(5))
_SIGN = 2 * _BEFORE_DIGIT
_DASHES, _WEAK_OPERATORS, _OPERATORS, _LINE_BREAKS = (1023 << 10 * field for field in range(4))
_SIGNS = {0: "[()]", _OPERATOR: r"[\p{Sm}^%&\u0338]", _WEAK_OPERATOR: r"[*/+>|]", _DASH: "-"}
_OTHER_DASHES = "\u2010\u2012\u2013\u2212"

# A step is what a character or a token does. It multiplies the open word's hash by its `scale` and adds its `letters`.
# It adds to the `gap`, and its `kind` is that of its last letter. Each of the last two is all ones where it holds.
_STEP = np.dtype(
    [("gap", "i8"), ("scale", "u4"), ("letters", "u4"), ("kind", "u1"), ("ends_word", "i1"), ("has_letters", "i1")],
    align=True,
)
_WordSteps = NDArray[Any]
_SPELLED = 9  # The kind of a token that is more than one step.
_FACTOR, _LOW_HALF = 0x6659FD93, 0xFFFFFFFF
_NO_ROOM = -1  # In place of a count of words, when an array is too small.


class Words(NamedTuple):
    """A hash for each word. Those of text `i` are from `edges[i]` to `edges[i + 1]`."""

    hashes: WordHashes
    edges: Int64


# The open word's hash and its kind, the gap since the last letter, and the number of words so far.
_State = tuple[Any, Any, Any, Any]


def words_of(texts: Texts) -> Words:
    return Words(*_words_of_texts(*texts, _character_steps()))


@cache
def _character_steps() -> _WordSteps:
    characters = all_characters()
    steps, hashes = np.zeros(len(characters), _STEP), _character_hashes(np.arange(len(characters)))
    gaps, kinds = steps["gap"], steps["kind"]
    for kind, pattern in _KINDS.items():
        for run in regex.finditer(f"(?V1){pattern}+", characters):
            kinds[run.start() : run.end()] = kind
    steps["scale"], steps["letters"] = np.select([kinds == _MARK, kinds > 0], [1, _FACTOR]), hashes * (kinds > 0)
    gaps[kinds == NUMBER], gaps[list(map(ord, "\n\r"))] = _BEFORE_DIGIT, _LINE_BREAK
    for count, pattern in _SIGNS.items():
        signs = list(map(ord, regex.findall(pattern, characters)))
        gaps[signs] = (hashes[signs] >> 16) * _SIGN + count
    gaps[list(map(ord, _OTHER_DASHES))] = gaps[ord("-")]

    changing = regex.findall(r"[\p{Cased}\P{Decomposition_Type=None}]", characters)
    folded = [unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", one).upper().casefold()) for one in changing]
    plain, codes = {part: steps.item(ord(part)) for part in set("".join(folded))}, list(map(ord, changing))
    steps[codes] = list(map(_joined, (map(plain.get, parts) for parts in folded), (kinds[codes] > 0).tolist()))
    steps["ends_word"], steps["has_letters"] = np.where(kinds, 0, -1), np.where(kinds, -1, 0)
    return steps


def _joined(parts: Iterable[Any], is_letter: bool) -> tuple[int, ...]:
    """Make one step of the parts of a character: of its letters, or if it is no letter, of its signs."""
    gap, scale, letters, kind = 0, int(is_letter), 0, NO_WORD
    for its_gap, its_scale, its_letters, its_kind, *_ in parts:
        if bool(its_kind) == is_letter:
            gap, kind = (gap, kind) if kind else (gap + its_gap, its_kind)
            scale, letters = scale * its_scale & _LOW_HALF, letters * its_scale + its_letters & _LOW_HALF
    return gap, scale * bool(kind), letters, kind, 0, 0


def _character_hashes(codes: Int64) -> Int64:
    """Give each a hash of 32 bits, of which those for a word's kind are 0."""
    hashes = codes.astype(np.uint64) * ODD
    mixed: Int64 = ((hashes ^ hashes >> np.uint64(29)) * ODD >> np.uint64(32)).astype(np.int64)
    return mixed & ~KIND_MASK


_TWO_STARS = 2 * (int(_character_hashes(np.array([ord("*")]))[0]) >> 16)  # Markdown's emphasis.


@helper
def hash_of_run(words: WordHashes, start: int, count: int) -> Any:
    running = np.uint64(0)
    for step in range(count):
        running = (running + words[np.uint64(start + step)]) * ODD
    return running


@helper
def _fill_token_step(piece: Bytes, steps: _WordSteps, token: Any) -> None:
    """Work out a token's one step, from all zeros. It has none unless it is ASCII, with no break after a letter."""
    token.scale = 1
    for byte in piece:
        step = steps[byte]
        if byte >= 0x80 or (token.kind and not step.kind):
            token.kind = _SPELLED
            return
        token.gap += 0 if token.kind else step.gap
        token.scale, token.letters = token.scale * step.scale, token.letters * step.scale + step.letters
        token.kind, token.ends_word, token.has_letters = step.kind, token.ends_word | step.ends_word, step.has_letters
    if not len(piece):
        token.kind = _SPELLED


@helper
def _start_of_text(count: Any) -> _State:
    return 0, NO_WORD, _LINE_BREAK, count


@helper
def _take_step(step: Any, state: _State, hashes: WordHashes) -> _State:
    """Take a step that is no mark. No branch depends on where words end: a wrong guess costs more than a word."""
    word, kind, gap, count = state
    hashes[np.uint64(count)] = word | kind
    count += kind & step.ends_word != 0
    gap += step.gap
    ended_gap = gap & step.has_letters
    if ended_gap & (_DASHES | _WEAK_OPERATORS | _OPERATORS):
        hashes[np.uint64(count)] = gap // _SIGN << 3 | OPERATORS
        count += _has_operators(gap)
    return word * signed(step.scale) + signed(step.letters), signed(step.kind), gap - ended_gap, count


@helper
def _has_operators(gap: Any) -> Any:
    is_in_line = (gap & _WEAK_OPERATORS != 0) & (gap & _LINE_BREAKS == 0) & (gap // _SIGN != _TWO_STARS)
    return is_in_line | (gap & (_OPERATORS | _BEFORE_DIGIT) != 0)


@helper
def _close_word(state: _State, hashes: WordHashes) -> _State:
    word, kind, gap, count = state
    hashes[np.uint64(count)] = word | kind
    return 0, NO_WORD, gap, count + (kind != NO_WORD)


@helper
def _read_words(data: Bytes, steps: _WordSteps, state: _State, hashes: WordHashes) -> _State:
    """Read some text that no mark follows. Only a word that letters of ASCII may continue is left open."""
    position = 0
    while position < len(data):
        code = signed(data[np.uint64(position)])
        if code < 0x80 and state[1] < HAN:
            state = _take_step(steps[np.uint64(code)], state, hashes)
            position += 1
            continue
        code, position = (code, position + 1) if code < 0x80 else wide_character(data, position, len(data))
        step = steps[np.uint64(code)]
        if step.kind == _MARK:  # Marks are summed, since their order on one letter does not count.
            word, kind, gap, count = state
            state = word + signed(step.letters) * (kind != NO_WORD), kind, gap, count
            continue
        if step.kind >= HAN or state[1] >= HAN:
            state = _close_word(state, hashes)
        state = _take_step(step, state, hashes)
    return _close_word(state, hashes) if state[1] >= HAN else state


@kernel
def _words_of_texts(data: Bytes, starts: Int64, stops: Int64, steps: _WordSteps) -> tuple[WordHashes, Int64]:
    hashes, edges = np.empty((stops - starts).sum() + 2, np.uint32), np.zeros(len(starts) + 1, np.int64)
    for text in range(len(starts)):
        state = _read_words(data[starts[text] : stops[text]], steps, _start_of_text(edges[text]), hashes)
        edges[text + 1] = _close_word(state, hashes)[3]
    return hashes[: edges[-1]], edges


class _WordTables(NamedTuple):
    token_steps: _WordSteps
    token_bytes: TokenBytes
    character_steps: _WordSteps


class WordReader:
    """Finds the same words straight from token ids, which is faster than by way of their text.

    Most tokens are ASCII letters, or a break and then perhaps such letters. What one of those does is worked out once,
    and takes one step. The other tokens are spelled, and read byte by byte.
    """

    def __init__(self, speller: Speller) -> None:
        self._speller, steps = speller, _character_steps()
        self._tables = _WordTables(_token_steps(speller.token_bytes, steps), speller.token_bytes, steps)

    def words(self, documents: Documents) -> Words:
        tokens, prefix_ends = self._speller.checked_tokens(documents), prefix_ends_of(documents)
        room = 3 * len(tokens)  # Nearly always enough. To count the tokens' bytes first would take a seventh longer.
        while (words := Words(*_words_of_tokens(tokens, documents.offsets, prefix_ends, self._tables, room))).edges[
            -1
        ] == _NO_ROOM:
            room *= 4
        return words


@kernel
def _token_steps(token_bytes: TokenBytes, steps: _WordSteps) -> _WordSteps:
    pieces, starts, sizes = token_bytes
    token_steps = np.zeros(len(sizes), _STEP)
    for token in range(len(sizes)):
        _fill_token_step(pieces[starts[token] : starts[token] + sizes[token]], steps, token_steps[token])
    return token_steps


@kernel
def _words_of_tokens(
    tokens: Ids, offsets: Int64, prefix_ends: Int64, tables: _WordTables, room: int
) -> tuple[WordHashes, Int64]:
    """Read into arrays with so much room. If that is too little, the last edge is `_NO_ROOM`."""
    spelled, hashes, edges = np.empty(room, np.uint8), np.empty(room, np.uint32), np.zeros(len(offsets), np.int64)
    for document in range(len(prefix_ends)):
        count = edges[document]
        for start, stop in ((offsets[document], prefix_ends[document]), (prefix_ends[document], offsets[document + 1])):
            if count != _NO_ROOM:
                count = _read_tokens(tokens[start:stop], tables, spelled, hashes, count)
        edges[document + 1] = count
    return hashes[: edges[-1]], edges


@helper
def _read_tokens(tokens: Ids, tables: _WordTables, spelled: Bytes, hashes: WordHashes, count: int) -> Any:
    token_steps, token_bytes, steps = tables
    state, place = _start_of_text(count), 0
    while place < len(tokens):
        size = 0
        while place < len(tokens) and token_steps[tokens[np.uint64(place)]].kind == _SPELLED:
            if size + token_bytes.sizes[tokens[np.uint64(place)]] + SLACK > len(spelled):
                return _NO_ROOM
            size = append_piece(tokens[np.uint64(place)], token_bytes, spelled, size)
            place += 1
        # A spelled byte adds at most one word, and a step two.
        if state[3] + size + 2 * (len(tokens) - place) + SLACK > len(hashes):
            return _NO_ROOM
        state = _read_words(spelled[:size], steps, state, hashes)
        taken, state = _take_steps(tokens[place:], token_steps, state, hashes)
        place += taken
    return _close_word(state, hashes)[3] if len(tokens) else count


@helper
def _take_steps(tokens: Ids, token_steps: _WordSteps, state: _State, hashes: WordHashes) -> tuple[int, _State]:
    """Take the tokens before the first that is spelled, and count them."""
    for place in range(len(tokens)):
        step = token_steps[tokens[place]]
        if step.kind == _SPELLED:
            return place, state
        state = _take_step(step, state, hashes)
    return len(tokens), state
