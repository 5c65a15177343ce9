"""Measure source files for the signs of generated, minified and data files.

The rules follow StarCoder (Li et al. 2023), StarCoder2 (Lozhkov et al. 2024) and OpenCoder (Huang et al. 2024). Those
know a file's language, and spare Markdown or limit JSON by it. Here the text alone must show what it is.
"""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from pipelines.curate.compiled import helper, kernel, signed
from pipelines.curate.text.characters import LETTER, MARK, SPACE, Bytes, Classes, character_classes, wide_character
from schemas.rules import CODE_RULES

Measures = NDArray[np.float64]

(
    _LOCK_FILE,
    _GENERATED_NOTICE,
    _XML_DECLARATION,
    _DATA_LENGTH,
    _UNREADABLE,
    _ENCODED_RUN,
    _ENCODED,
    _LINE_COUNT,
    _LONGEST_LINE,
    _MEAN_LINE,
    _HEX_LITERALS,
    _DIGITS,
    _LETTERS,
    _LONG_STRING_WORDS,
) = range(len(CODE_RULES))


def measure_code(texts: Sequence[str]) -> Measures:
    """Give a row for each text, with a column for each of `CODE_RULES`."""
    measures = np.zeros((len(texts), len(CODE_RULES)))
    for text, row in zip(texts, measures, strict=True):
        head = text[:_HEAD].removeprefix("\ufeff")
        row[_LOCK_FILE] = _LOCK_FILE_START.match(head) is not None
        row[_GENERATED_NOTICE] = _has_generated_notice(head)
        row[_XML_DECLARATION] = head.lstrip().startswith("<?xml ")
        row[_DATA_LENGTH] = len(text) if _is_json(head, text) or _is_table(head, text) else 0
        _measure(np.frombuffer(text.encode(errors="surrogatepass"), np.uint8), character_classes(), _byte_kinds(), row)
    return measures


# What kind of file it is, by its start.

_HEAD = 2000  # Characters. A notice may follow a licence, and Apache's takes 600.
_LOCK_FILE_START = re.compile(
    r"""
      \{ (?: \s*+ "(?:name|version|requires)": [^\n]*+ ){0,3} \s*+ "lockfileVersion":   # npm, Bun
    | lockfileVersion:                                                                 # pnpm
    | (?: \#[^\n]*+\n ){0,2} \#\ yarn\ lockfile
    | \{ \s*+ "_readme": \s*+ \[ \s*+ "This\ file\ locks                               # Composer
    | \{ \s*+ "_meta": \s*+ \{ \s*+ "hash":                                            # Pipenv
    | \{ \s*+ "nodes": \s*+ \{ [^\0]{0,500}? "locked":                                 # Nix
    | (?: (?:\#|version\ =|revision\ =|requires-python\ =) [^\n]*+\n | \r?\n )*+       # Cargo, Poetry, uv
      (?: \[\[package]] \r?\n name\ = | resolution-markers\ = )
    | (?:GEM|GIT|PATH) \r?\n \ \ remote:                                               # Bundler
    | PODS: \r?\n \ \ -                                                                # CocoaPods
    | %\{ \s*+ "\w++":\ \{:(?:hex|git),                                                # Mix
    | \S++ \ v\d\S*+ \ h1:                                                             # go.sum
    """,
    re.VERBOSE,
)
_COMMENT_START = r"""[ \t]*+ (?: [/*#;%!=|{(<'"-] | \.\\" | \.\.\  | dnl\  | rem\  ) [^\w@\n]*+"""
_BY_MACHINE = r"(?: auto(?:matically)?[ -]? | machine[ -] ) generated"
# A notice is about the file itself. A comment on "an automatically generated id" is none.
_NOTICE = re.compile(
    rf"""
      (?: {_COMMENT_START} | [ \t]*+ ) (?: (?:warning|note|notice|attention|caution|do\ not\ (?:edit|modify)) \W++ )?
      (?: this\ (?: (?:source|header|c)\ )? (?:file|code|header|module|source) \ (?:is|was|has\ been)
          \ (?: {_BY_MACHINE} | generated\b )
        | this\ is\ an?\ (?: {_BY_MACHINE} | generated ) \ (?:\w++\ )? (?:file|code|header)\b )
    | {_COMMENT_START}
      (?: @generated\b
        | (?:file\ |code\ )? (?: {_BY_MACHINE} | generated\ automatically ) (?: \ (?:by|from|with|using|on|file|code|header)\b | \ ?[^\w\s] | \s*+$ )
        | (?:file|code) \ generated\ (?:by|from|with)\b
        | a\ bison\ parser,\ made | a\ lexical\ scanner\ generated )
    """,
    re.VERBOSE,
)
_COMMENT = re.compile(_COMMENT_START, re.VERBOSE)
_GENERATED_BY = re.compile(rf"{_COMMENT_START} generated\ (?:by|from|with|using)\b", re.VERBOSE)
_KEEP_OUT = re.compile(r"(?:do not|don't) (?:\w+ )?(?:edit|modify)|will be (?:lost|overwritten)")
_FIRST_LINES = 5


def _has_generated_notice(head: str) -> bool:
    head = head.lower()
    if "generated" not in head and "bison" not in head:
        return False
    lines = head.splitlines()
    for number, line in enumerate(lines):
        if "generated" not in line and "bison" not in line:
            continue
        if _NOTICE.match(line) or (number < _FIRST_LINES and _GENERATED_BY.match(line)):
            return True
        nearby = " ".join(filter(_COMMENT.match, lines[max(number - 2, 0) : number + 3]))
        if "generated" in line and _COMMENT.match(line) and _KEEP_OUT.search(nearby):
            return True
    return False


# The head may end within a string or a word.
_JSON_TOKENS = re.compile(
    r"""\s*+ [{\[] (?: [\s{}\[\],:\d.eE+-]++ | "(?:[^"\\\n]++|\\.?)*+(?:"|\Z) | true | false | null | [a-z]{1,4}\Z )*+""",
    re.VERBOSE,
)
_QUOTED = re.compile(r'"[^"]*+"')
_TABLE_ROWS = 8  # So many at each end must have the same number of fields.


def _is_json(head: str, text: str) -> bool:
    """Tell JSON and JSON Lines by their tokens. Parsing would cost more than all the other rules."""
    return _JSON_TOKENS.fullmatch(head) is not None and text[-100:].rstrip().endswith(("}", "]"))


def _is_table(head: str, text: str) -> bool:
    """Tell CSV and its like by the first and last rows."""
    first_line = head.partition("\n")[0]
    separators = [mark for mark in ",\t;|" if mark in first_line]
    if not separators or first_line.startswith(("#", "/", "|")):
        return False
    first, last = (_QUOTED.sub("q", text[: 8 * _HEAD]).splitlines(), text[-8 * _HEAD :].rstrip("\r\n").splitlines())
    if min(len(first), len(last)) <= _TABLE_ROWS:
        return False
    rows = first[:_TABLE_ROWS] + [_QUOTED.sub("q", row) for row in last[-_TABLE_ROWS:]]
    # In code, a comma or a semicolon ends each line, and a tab starts it.
    return any(
        len({row.count(mark) for row in rows}) == 1 and any(mark in row.strip().strip(mark) for row in rows)
        for mark in separators
    )


# What its characters are, in compiled loops over its UTF-8.

# A share is of at least so many characters, and a mean of so many lines: too few say nothing of how a file was made.
_FEWEST_CHARACTERS, _FEWEST_LINES = 200, 3
_WRAPPED_LINE, _LONGEST_PARAGRAPH = 80, 10_000
_LONG_WORD = 20
_SHORTEST_BASE64, _FEWEST_ESCAPES = 64, 8

_LF, _CR, _COMMA, _BACKSLASH, _SLASH, _ZERO, _SMALL_X, _SMALL_U = b"\n\r,\\/0xu"
_CLOSING_BRACKET, _OPENING_PARENTHESIS, _SMALL_H = b"](h"
_LOWER_CASE, _REPLACEMENT = 0x20, 0xFFFD
_IS_LETTER, _IS_DIGIT, _IS_SPACE, _IS_SYNTAX, _IS_CONTROL, _IS_HEX, _IS_BASE64, _IS_WORD, _IS_QUOTE = (
    1 << bit for bit in range(9)
)


@cache
def _byte_kinds() -> Classes:
    patterns = {
        _IS_LETTER: rb"[A-Za-z]",
        _IS_DIGIT: rb"\d",
        _IS_SPACE: rb"\s",
        _IS_SYNTAX: rb"[{};=]",
        _IS_CONTROL: rb"[\0-\x08\x0e-\x1a\x1c-\x1f]",  # Not the escape character, which scripts use for colours.
        _IS_HEX: rb"[\dA-Fa-f]",
        _IS_BASE64: rb"[A-Za-z\d+/=\r\n]",
        _IS_WORD: rb"\w",
        _IS_QUOTE: rb"[\"']",
    }
    kinds = np.zeros(256, np.uint16)
    for kind, pattern in patterns.items():
        kinds[[match.start() for match in re.finditer(pattern, bytes(range(256)))]] |= kind
    return kinds


@kernel
def _measure(data: Bytes, classes: Classes, kinds: Classes, row: Measures) -> None:
    characters = max(_measure_lines(data, classes, kinds, row), _FEWEST_CHARACTERS)
    base64, longest_base64 = _base64_runs(data, kinds)
    escapes, longest_escapes, hex_literals = _hex_runs(data, kinds)
    row[_ENCODED_RUN] = max(longest_base64, longest_escapes)
    row[_ENCODED] = min((base64 + escapes) / characters, 1.0)
    row[_HEX_LITERALS] = hex_literals / characters
    row[_LONG_STRING_WORDS] = _long_string_words(data, kinds) / characters


@helper
def _at(data: Bytes, place: int) -> int:
    """Give a byte, or 0 past the end."""
    return signed(data[np.uint64(place)]) if place < len(data) else 0


@helper
def _measure_lines(data: Bytes, classes: Classes, kinds: Classes, row: Measures) -> int:
    """Fill in the measures of lines and of kinds of character, and count the characters."""
    place = lines = longest = lengths = characters = visible = all_letters = digits = unreadable = 0
    while place < len(data):
        length = letters = wide_letters = spaces = syntax = links = 0
        while place < len(data):
            byte = _at(data, place)
            if byte >= 0x80:
                code, place = wide_character(data, place, len(data))
                wide_letters += classes[code] & (LETTER | MARK) != 0
                spaces += classes[code] & SPACE != 0
                unreadable += code == _REPLACEMENT
            elif byte in (_LF, _CR):
                place += 2 if byte == _CR and _at(data, place + 1) == _LF else 1
                characters += 1
                break
            else:
                kind, place = kinds[np.uint64(byte)], place + 1
                letters += kind & _IS_LETTER != 0
                digits += kind & _IS_DIGIT != 0
                spaces += kind & _IS_SPACE != 0
                syntax += kind & _IS_SYNTAX != 0
                unreadable += kind & _IS_CONTROL != 0
                if byte == _CLOSING_BRACKET:
                    links += _at(data, place) == _OPENING_PARENTHESIS and _at(data, place + 1) == _SMALL_H
            length += 1
        characters, visible = characters + length, visible + length - spaces
        all_letters += letters + wide_letters
        # A paragraph of Markdown is often one line. It has few marks of code, and words or a link.
        has_words = links > 0 or 20 * (spaces + wide_letters) >= length
        is_prose = has_words and 50 * syntax <= length and 3 * (letters + wide_letters + spaces) >= 2 * length
        if is_prose and length <= _LONGEST_PARAGRAPH:
            length = min(length, _WRAPPED_LINE)
        lines, longest, lengths = lines + 1, max(longest, length), lengths + length
    row[_LINE_COUNT], row[_LONGEST_LINE], row[_MEAN_LINE] = lines, longest, lengths / max(lines, _FEWEST_LINES)
    row[_UNREADABLE] = unreadable / max(characters, _FEWEST_CHARACTERS)
    row[_DIGITS] = digits / max(visible, _FEWEST_CHARACTERS)
    row[_LETTERS] = 1 - (visible - all_letters) / max(visible, _FEWEST_CHARACTERS)
    return characters


@helper
def _base64_runs(data: Bytes, kinds: Classes) -> tuple[int, int]:
    """Give the total and the greatest length of the runs of base64, which may span lines."""
    total = longest = 0
    place = _SHORTEST_BASE64 - 1
    while place < len(data):  # Each run that is long enough has one of the bytes that are looked at.
        if kinds[data[place]] & _IS_BASE64:
            start, seen = place, 0
            while start > 0 and kinds[data[start - 1]] & _IS_BASE64:
                start -= 1
            place, returns = start, 0
            while kinds[_at(data, place)] & _IS_BASE64:
                seen, returns, place = seen | kinds[data[place]], returns + (data[place] == _CR), place + 1
            length = place - start - returns
            if length >= _SHORTEST_BASE64 and seen & _IS_DIGIT:  # A row of slashes or a list of words has no digit.
                total, longest = total + length, max(longest, length)
        place += _SHORTEST_BASE64
    return total, longest


@helper
def _hex_runs(data: Bytes, kinds: Classes) -> tuple[int, int, int]:
    """Give the total and the greatest length of the runs of bytes and escapes, and the total of the hex literals."""
    total = longest = literals = place = 0
    run_stop = run_length = items = 0
    while place < len(data):
        start = place
        first, second = _at(data, place), _at(data, place + 1)
        if first == _BACKSLASH and second in (_SMALL_X, _SMALL_U):
            size = 4 if second == _SMALL_X else 6
            place = _stop_of(data, kinds, start + 2, min(start + size, len(data)), _IS_HEX)
            is_item = place == start + size
        elif kinds[first] & _IS_WORD:
            has_prefix = first == _ZERO and second | _LOWER_CASE == _SMALL_X
            digits_start = start + 2 * has_prefix
            digits_stop = _stop_of(data, kinds, digits_start, len(data), _IS_HEX)
            place = _stop_of(data, kinds, digits_stop, len(data), _IS_WORD)
            if has_prefix and digits_start < digits_stop == place:
                literals += place - start
            is_item = digits_stop == place == digits_start + 2
        else:
            place += 1
            continue
        if not is_item:
            continue
        if start != run_stop:
            run_length = items = 0
        # As in StarCoder2, a comma and a space end a run, so that a cipher's table does not cost its file.
        run_stop = place + 1 if _at(data, place) == _COMMA else _stop_of(data, kinds, place, len(data), _IS_SPACE)
        run_length, items = run_length + run_stop - start, items + 1
        if items >= _FEWEST_ESCAPES:
            total += run_length if items == _FEWEST_ESCAPES else run_stop - start
            longest = max(longest, run_length)
    return total, longest, literals


@helper
def _stop_of(data: Bytes, kinds: Classes, place: int, stop: int, kind: int) -> int:
    while place < stop and kinds[data[np.uint64(place)]] & kind:
        place += 1
    return place


@helper
def _long_string_words(data: Bytes, kinds: Classes) -> int:
    """Count the characters of the long ASCII words, other than paths and URLs, in strings that end on their line."""
    total = place = 0
    while place < len(data):
        quote, place = _at(data, place), place + 1
        if not kinds[np.uint64(quote)] & _IS_QUOTE:
            continue
        in_string = length = 0
        is_path = False
        while place < len(data):
            byte, place = _at(data, place), place + 1
            if byte == quote or byte >= 0x80 or kinds[np.uint64(byte)] & _IS_SPACE:
                in_string += length if length > _LONG_WORD and not is_path else 0
                length, is_path = 0, False
                if byte == quote:
                    total += in_string
                if byte in (quote, _LF, _CR):
                    break
            else:
                length, is_path = length + 1, is_path or byte == _SLASH
                if byte == _BACKSLASH and _at(data, place) in (quote, _BACKSLASH):
                    length, place = length + 1, place + 1
    return total
