"""Decode a text, and note all that the rules later look up."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipelines.curate.compiled import ODD, Hashes, helper, kernel, lowest_bit, signed
from pipelines.curate.text.characters import DIGIT, LETTER, SPACE, Bytes, Classes, wide_character

Codes = NDArray[np.uint32]
Spans = NDArray[np.uint32]  # A row for each word or line: where it starts, and where it stops.

_LINE_FEED, _RETURN = b"\n\r"
_STRIDE = 256
_ONE = np.uint64(1)


class DecodedText(NamedTuple):
    """A text's characters, the class of each, and a `running` hash of all those before each place.

    `marks` counts those before each place that are neither letters nor digits. `chunks` are what stands between white
    space. `lines` end before their trailing white space. A text that ends in a line feed has an empty last line.
    """

    codes: Codes
    kinds: Classes
    running: Hashes
    marks: Codes
    chunks: Spans
    lines: Spans


@kernel
def room_for(size: int) -> DecodedText:
    """Make the arrays for any text of up to `size` bytes. Memory is taken only for what is written to them."""
    codes, kinds, running = np.empty(size, np.uint32), np.empty(size, np.uint16), np.empty(size + 1, np.uint64)
    chunks, lines = np.empty((size // 2 + 2, 2), np.uint32), np.empty((size + 1, 2), np.uint32)
    return DecodedText(codes, kinds, running, np.empty(size + 1, np.uint32), chunks, lines)


@kernel
def decode(data: Bytes, classes: Classes, room: DecodedText) -> DecodedText:
    """Decode a text into `room`, and give the parts of it that were filled. CR LF becomes LF."""
    codes = room.codes[: _fill_codes(data, room.codes)]
    kinds = room.kinds[: len(codes)]
    _fill_classes(codes, classes, kinds, room.running, room.marks)
    chunks, lines = _fill_spans(codes, kinds, room.chunks.reshape(-1), room.lines.reshape(-1))
    _trim_ends(kinds, room.lines[:lines])
    return DecodedText(codes, kinds, room.running, room.marks, room.chunks[:chunks], room.lines[:lines])


@helper
def _fill_codes(data: Bytes, codes: Codes) -> int:
    position = count = 0
    while position < len(data):
        stop = min(position + _STRIDE, len(data))
        if _copy_if_plain(data[position:stop], codes[count:]):
            position, count = stop, count + stop - position
        while position < stop:
            code = signed(data[np.uint64(position)])
            if code >= 0x80:
                code, position = wide_character(data, position, len(data))
            else:
                position += 1
            codes[np.uint64(count)] = code
            count += not (code == _RETURN and position < len(data) and data[position] == _LINE_FEED)
    return count


@helper
def _copy_if_plain(data: Bytes, codes: Codes) -> bool:
    """Copy bytes in vector instructions if each is a character that stays, and tell whether it is so."""
    is_plain = True
    for place in range(len(data)):
        is_plain &= (data[place] < 0x80) & (data[place] != _RETURN)
    for place in range(len(data) * is_plain):
        codes[place] = data[place]
    return is_plain


@helper
def _fill_classes(codes: Codes, classes: Classes, kinds: Classes, running: Hashes, marks: Codes) -> None:
    hash_so_far, marks_so_far = np.uint64(0), 0
    for place in range(len(codes)):
        code = codes[place]
        kind = kinds[place] = classes[code]
        running[place], marks[place] = hash_so_far, marks_so_far
        hash_so_far = hash_so_far * ODD + np.uint64(code + 1)
        marks_so_far += kind & (LETTER | DIGIT) == 0
    running[len(codes)], marks[len(codes)] = hash_so_far, marks_so_far


@helper
def _fill_spans(codes: Codes, kinds: Classes, chunks: Codes, lines: Codes) -> tuple[int, int]:
    """Fill in the starts and stops, in turn, of the chunks and of the lines. Return how many there are of each."""
    chunk_edges, line_edges, was_solid = 0, 1, np.uint64(0)
    lines[0] = 0
    for start in range(0, len(codes), 64):
        solid, line_feeds = _masks(codes[start : start + 64], kinds[start:])
        changes = solid ^ (solid << _ONE | was_solid)
        was_solid = solid >> np.uint64(63)
        while changes:
            chunks[chunk_edges] = np.uint64(start) + lowest_bit(changes)
            chunk_edges, changes = chunk_edges + 1, changes & (changes - _ONE)
        while line_feeds:
            place = np.uint64(start) + lowest_bit(line_feeds)
            lines[line_edges], lines[line_edges + 1] = place, place + _ONE
            line_edges, line_feeds = line_edges + 2, line_feeds & (line_feeds - _ONE)
    chunks[chunk_edges] = lines[line_edges] = len(codes)
    return (chunk_edges + 1) // 2, (line_edges + 1) // 2


@helper
def _masks(codes: Codes, kinds: Classes) -> tuple[Any, Any]:
    """Give a bit for each of up to 64 characters that is no white space, and one for each line feed."""
    solid = line_feeds = np.uint64(0)
    for place in range(len(codes)):
        solid |= np.uint64(kinds[place] & SPACE == 0) << np.uint64(place)
        line_feeds |= np.uint64(codes[place] == _LINE_FEED) << np.uint64(place)
    return solid, line_feeds


@helper
def _trim_ends(kinds: Classes, lines: Spans) -> None:
    for line in range(len(lines)):
        while lines[line, 0] < lines[line, 1] and kinds[lines[line, 1] - 1] & SPACE:
            lines[line, 1] -= 1


@helper
def stripped(kinds: Classes, start: Any, stop: Any) -> tuple[Any, Any]:
    """Leave out the white space at both ends of a span."""
    start, stop = np.int64(start), np.int64(stop)
    while start < stop and kinds[start] & SPACE:
        start += 1
    while start < stop and kinds[stop - 1] & SPACE:
        stop -= 1
    return start, stop
