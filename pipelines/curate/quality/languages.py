"""Cut a text that is not English into words, and find its stop words.

FineWeb-2 tuned each language's thresholds on a word splitter for that language. The rules use only how many words
there are, how long, and which repeat. So the cuts here come as often as that splitter's, but not at the same places.

With FineWeb-2's files, the filters agree with datatrove and those splitters on 96.7% of 1,321 pages in 29 languages.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import regex

from pipelines.curate.compiled import ODD, Hashes, helper, mixed, signed
from pipelines.curate.quality.decoding import Codes, DecodedText, Spans, span_hash
from pipelines.curate.quality.measures import hashes_of
from pipelines.curate.quality.splitting import APOSTROPHES, DOT, HYPHEN
from pipelines.curate.text.characters import DIGIT, LETTER, MARK, PUNCTUATION, Bytes, Classes, all_characters

# For each group of characters: its pattern, the percentage of neighbours with a cut between them, and its longest word.
_ANY_SIZE = 1 << 32
_GROUPS = (
    ("", 100, 1),  # Punctuation and symbols.
    (r"[\p{L}\p{N}]", 0, _ANY_SIZE),
    (r"[\p{M}\u200c\u200d\u00ad]", 0, _ANY_SIZE),
    (r"[[\u0900-\u0dff]&&[\p{L}\p{N}]]", 0, _ANY_SIZE),  # The scripts of India and Sri Lanka.
    (r"[\u200b\u0f0b\u1361]", 0, _ANY_SIZE),  # What Khmer, Tibetan and Ethiopic write in place of a space.
    (r"[\p{Ethiopic}&&\p{L}]", 0, _ANY_SIZE),
    (r"[\p{Han}&&\p{L}]", 45, 4),
    (r"[\p{Hiragana}&&\p{L}]", 30, 4),
    (r"[[\p{Katakana}\u30fc\uff70\uff9e\uff9f]&&\p{L}]", 0, 8),
    (r"[\p{Hangul}&&\p{L}]", 52, 4),
    (r"[\p{Thai}&&\p{L}]", 18, 12),
    (r"[\p{Lao}&&\p{L}]", 26, 12),
    (r"[\p{Khmer}&&\p{L}]", 24, 12),
    (r"[\p{Myanmar}&&\p{L}]", 36, 12),
    (r"[\p{Tibetan}&&\p{L}]", 0, 12),
)
_SIGN, _SPACED, _COMBINING, _INDIC, _SEPARATOR = range(5)
_CUT_PERCENT, _LONGEST = (np.array([group[column] for group in _GROUPS]) for column in (1, 2))
_SCRIPT_SHARE = 25  # A text is cut by script if one character in so many is of `_INDIC` or a later group.

# Where spaCy's rules for a language differ from those for English in ways that move the share of letter words.
_KEEPS_HYPHENS = {"ca", "da", "de", "el", "es", "fi", "hu", "ky", "lb", "nl", "nn", "no", "pt", "ro", "sr", "sv", "tt"}
# The classes of ASCII characters after which a dot stays on its word, as that of a German ordinal does.
_KEEPS_DOT_AFTER = {
    **dict.fromkeys(["de", "ht", "hu", "no", "sl", "sr", "tr"], DIGIT),
    **dict.fromkeys(["ar", "fa"], DIGIT | LETTER | PUNCTUATION),
}
_ELIDES = {"ca", "fr", "ht", "it", "lij"}
_CUTS_NUMBERS = {"ja"}
_JOINED_PERCENT = {"vi": 30}  # Vietnamese has a space after each syllable, and many words of two.
_LONGEST_ELIDED = 6  # As in "lorsqu'" and "quest'".
_BLANK, _COMMA = map(ord, " ,")


class Language(NamedTuple):
    """How to cut words. The `inner` stop words are those of scripts in which no space marks where they end."""

    groups: Bytes
    keeps_hyphens: bool
    keeps_dot_after: int
    cuts_numbers: bool
    elides: bool
    joined_percent: int
    inner_hashes: Hashes
    inner_sizes: Codes


def language_of(code: str, stop_words: Sequence[str]) -> tuple[Language, Hashes]:
    """Describe a language, and hash those of its stop words that count only as whole words."""
    groups, inner, whole = _groups(), list[str](), list[str]()
    for word in filter(None, dict.fromkeys(stop_words)):
        is_inner = " " in word or (groups.take(list(map(ord, word)), mode="clip") >= _SEPARATOR).any()
        (inner if is_inner else whole).append(word)
    language = Language(
        groups,
        code in _KEEPS_HYPHENS,
        _KEEPS_DOT_AFTER.get(code, 0),
        code in _CUTS_NUMBERS,
        code in _ELIDES or any(ord(word[-1]) in APOSTROPHES for word in whole),
        _JOINED_PERCENT.get(code, 0),
        hashes_of(inner),
        np.array(list(map(len, inner)), np.uint32),
    )
    return language, hashes_of(whole)


@cache
def _groups() -> Bytes:
    groups = np.zeros(len(all_characters()), np.uint8)
    for group, (pattern, _, _) in enumerate(_GROUPS[1:], 1):
        for run in regex.finditer(f"(?V1){pattern}+", all_characters()):
            groups[run.start() : run.end()] = group
    return groups


@helper
def needs_script_cuts(codes: Codes, groups: Bytes) -> bool:
    count = 0
    for place in range(len(codes)):
        count += groups[codes[place]] >= _INDIC
    return count * _SCRIPT_SHARE > len(codes)


@helper
def split_by_script(text: DecodedText, language: Language, words: Spans) -> int:
    """Cut at each sign and change of script, and into short runs where words are not spaced.

    Two neighbours alone decide on a cut between them, so a passage that repeats is cut alike each time.
    """
    codes, chunks, groups = text.codes, text.chunks, language.groups
    count = 0
    for chunk in range(len(chunks)):
        start, stop = signed(chunks[chunk, 0]), signed(chunks[chunk, 1])
        group = groups[codes[start]]
        for place in range(start + 1, stop):
            following = groups[codes[place]]
            if following == _COMBINING or (
                not language.cuts_numbers and _is_within_number(codes, text.kinds, place, stop)
            ):
                continue
            if following != _SEPARATOR and (
                following != group
                or place - start >= _LONGEST[group]
                or _is_chosen(codes[place - 1], codes[place], _CUT_PERCENT[group])
            ):
                words[count, 0], words[count, 1] = start, place
                start, count = place, count + 1
            group = following
        words[count, 0], words[count, 1] = start, stop
        count += 1
    return count


@helper
def _is_within_number(codes: Codes, kinds: Classes, place: int, stop: int) -> bool:
    is_mark = codes[place] == DOT or codes[place] == _COMMA
    return is_mark and place + 1 < stop and kinds[place - 1] & kinds[place + 1] & DIGIT != 0


@helper
def _is_chosen(left: Any, right: Any, percent: Any) -> bool:
    """Choose a percentage of all pairs, always the same ones."""
    return signed((mixed(np.uint64(left) * ODD + np.uint64(right)) >> np.uint64(32)) % np.uint64(100)) < signed(percent)


@helper
def adapt_words(text: DecodedText, english: Spans, language: Language, words: Spans) -> int:
    """Join and cut the words that the rules for English gave, where a language with spaces has other rules."""
    codes, kinds = text.codes, text.kinds
    count, is_open = 0, False
    for word in range(len(english)):
        start, stop = signed(english[word, 0]), signed(english[word, 1])
        is_attached = count > 0 and stop - start == 1 and words[count - 1, 1] == start
        goes_on = word + 1 < len(english) and english[word + 1, 0] == stop and kinds[stop] & (LETTER | DIGIT) != 0
        is_hyphen = is_attached and goes_on and language.keeps_hyphens and codes[start] == HYPHEN
        is_dot = is_attached and codes[start] == DOT and codes[start - 1] < 0x80
        if is_open or is_hyphen or (is_dot and kinds[start - 1] & language.keeps_dot_after):
            words[count - 1, 1], is_open = stop, is_hyphen
            continue
        if stop - start > 1:
            cut = _cut_within(codes, kinds, start, stop, language.elides)
            if cut:
                words[count, 0], words[count, 1] = start, cut
                start, count = cut, count + 1
        words[count, 0], words[count, 1] = start, stop
        count += 1
    if language.joined_percent:
        count = _join_syllables(text, words[:count], language.joined_percent)
    return count


@helper
def _cut_within(codes: Codes, kinds: Classes, start: int, stop: int, elides: bool) -> int:
    """Find the end of an elided word such as "l'", or a last mark that the rules for English leave on. Else give 0."""
    if elides:
        for place in range(start + 1, min(start + _LONGEST_ELIDED + 1, stop - 1)):
            if codes[place] in APOSTROPHES and kinds[place - 1] & kinds[place + 1] & LETTER:
                return place + 1
    last, before = codes[stop - 1], kinds[stop - 2]
    if last == DOT:
        return stop - 1 if before & MARK else 0
    return stop - 1 if last >= 0x80 and kinds[stop - 1] & PUNCTUATION and before & (LETTER | MARK) else 0


@helper
def _join_syllables(text: DecodedText, words: Spans, percent: int) -> int:
    """Make one word of a percentage of the pairs that have only a space between them, and count the words left."""
    count, previous, can_join = 0, np.uint64(0), False
    for word in range(len(words)):
        start, stop = signed(words[word, 0]), signed(words[word, 1])
        current, is_letters = span_hash(text.running, start, stop), text.kinds[start] & LETTER != 0
        is_next = can_join and is_letters and words[count - 1, 1] == start - 1 and text.codes[start - 1] == _BLANK
        if is_next and _is_chosen(previous, current, percent):
            words[count - 1, 1], can_join = stop, False
        else:
            words[count, 0], words[count, 1] = start, stop
            count, previous, can_join = count + 1, current, is_letters
    return count


@helper
def count_inner_stop_words(text: DecodedText, language: Language) -> int:
    present = 0
    for word in range(len(language.inner_hashes)):
        size = signed(language.inner_sizes[word])
        for start in range(len(text.codes) - size + 1):
            if span_hash(text.running, start, start + size) == language.inner_hashes[word]:
                present += 1
                break
    return present
