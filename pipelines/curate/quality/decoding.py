"""Decode a text, and note all that the rules later look up."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipelines.curate.compiled import (
    ODD,
    PADDING,
    Hashes,
    bits_where,
    compared,
    helper,
    items_of,
    lowest_bit,
    mixed,
    signed,
)
from pipelines.curate.text.characters import SPACE, Bytes, Classes, wide_character

Codes = NDArray[np.uint32]
Spans = NDArray[np.uint32]  # A row for each word or line: where it starts, and where it stops.

_LINE_FEED, _RETURN = b"\n\r"
_STRIDE = 64
_ONE, _BYTE = np.uint64(1), np.uint64(0xFF)
ALL_BITS = np.uint64(2**64 - 1)
# The powers of the hash's multiplier, for each value of each of an exponent's bytes, and the first 256 of its inverse.
_POWERS = np.array([[pow(int(ODD), byte << 8 * digit, 2**64) for byte in range(256)] for digit in range(4)], np.uint64)
_INVERSE_POWERS = np.array([pow(int(ODD), -1 - byte, 2**64) for byte in range(256)], np.uint64)


class DecodedText(NamedTuple):
    """A text's characters, the class of each, and a `running` hash of all those before each place.

    `chunks` are what stands between white space. `lines` end before their trailing white space. A text that ends in a
    line feed has an empty last line.
    """

    codes: Codes
    kinds: Classes
    running: Hashes
    chunks: Spans
    lines: Spans


def room_for(size: int) -> DecodedText:
    """Make the arrays for any text of up to `size` bytes. Memory is taken only for what is written to them."""
    codes, kinds, running = (np.empty(size + PADDING, kind) for kind in ("u4", "u2", "u8"))
    chunks, lines = np.empty((size // 2 + 2, 2), np.uint32), np.empty((size + 1, 2), np.uint32)
    return DecodedText(codes, kinds, running, chunks, lines)


@helper
def decode(data: Bytes, classes: Classes, room: DecodedText) -> DecodedText:
    """Decode a text into `room`, and give the parts of it that were filled. CR LF becomes LF."""
    size = _fill_codes(data, room.codes)
    _fill_classes(items_of(room.codes), size, items_of(classes), items_of(room.kinds))
    _fill_running(items_of(room.codes), size, items_of(room.running))
    codes, kinds = room.codes[:size], room.kinds[:size]
    chunks, lines = _fill_chunks(kinds, room.chunks), _fill_lines(codes, kinds, room.lines)
    return DecodedText(codes, kinds, room.running, room.chunks[:chunks], room.lines[:lines])


@helper
def _fill_codes(data: Bytes, codes: Codes) -> int:
    position = count = 0
    while position < len(data):
        stop = min(position + _STRIDE, len(data))
        is_whole = stop - position == _STRIDE
        if is_whole and not compared(_STRIDE, data, position, 0x80, 0x80) | compared(
            _STRIDE, data, position, 0xFF, _RETURN
        ):
            _widen(items_of(data[position:]), items_of(codes[count:]))
            position, count = stop, count + _STRIDE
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
def _widen(data: Bytes, codes: Codes) -> None:
    for place in range(_STRIDE):
        codes[place] = data[place]


@helper
def _fill_classes(codes: Codes, size: int, classes: Classes, kinds: Classes) -> None:
    for place in range(size):
        kinds[place] = classes[codes[place]]


@helper
def _fill_running(codes: Codes, size: int, running: Hashes) -> None:
    """Fill in the polynomial hash, divided by a power of its multiplier, so that no product waits for another."""
    so_far = np.uint64(0)
    for start in range(0, size + 1, 256):
        for offset in range(min(256, size - start)):
            running[start + offset] = so_far
            so_far += (codes[start + offset] + _ONE) * _INVERSE_POWERS[offset]
        running[size] = so_far
        so_far *= _POWERS[1, 1]


@helper
def span_hash(running: Hashes, start: Any, stop: Any) -> Any:
    """Hash a span in constant time."""
    first, last = np.uint64(start), np.uint64(stop)
    before, exponent, digit = running[first] * _POWERS[0, first & _BYTE], last - first, 0
    before *= _POWERS[0, exponent & _BYTE]
    while exponent > _BYTE:
        exponent, digit = exponent >> np.uint64(8), digit + 1
        before *= _POWERS[digit, exponent & _BYTE]
    return mixed(running[last] * _POWERS[0, last & _BYTE] - before)


@helper
def _fill_chunks(kinds: Classes, chunks: Spans) -> int:
    edges, was_solid = np.uint64(0), np.uint64(0)
    for start in range(0, len(kinds) + 1, 64):
        solid = bits_where(kinds, start, SPACE, 0)
        changes = solid ^ (solid << _ONE | was_solid)
        was_solid = solid >> np.uint64(63)
        while changes:
            chunks[0, edges] = np.uint64(start) + lowest_bit(changes)  # Starts and stops in turn, through all rows.
            edges, changes = edges + _ONE, changes & (changes - _ONE)
    return signed(edges >> _ONE)


@helper
def _fill_lines(codes: Codes, kinds: Classes, lines: Spans) -> int:
    count = line_start = 0
    for start in range(0, len(codes), 64):
        line_feeds = bits_where(codes, start, ALL_BITS, _LINE_FEED)
        while line_feeds:
            place = start + signed(lowest_bit(line_feeds))
            lines[count, 0], lines[count, 1] = line_start, _trimmed_stop(kinds, line_start, place)
            count, line_start, line_feeds = count + 1, place + 1, line_feeds & (line_feeds - _ONE)
    lines[count, 0], lines[count, 1] = line_start, _trimmed_stop(kinds, line_start, len(codes))
    return count + 1


@helper
def _trimmed_stop(kinds: Classes, start: int, stop: int) -> int:
    while start < stop and kinds[np.uint64(stop - 1)] & SPACE:
        stop -= 1
    return stop


@helper
def stripped(kinds: Classes, start: Any, stop: Any) -> tuple[Any, Any]:
    """Leave out the white space at both ends of a span."""
    start, stop = np.int64(start), np.int64(stop)
    while start < stop and kinds[np.uint64(start)] & SPACE:
        start += 1
    return start, _trimmed_stop(kinds, start, stop)
