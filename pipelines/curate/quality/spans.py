"""Compare the words, lines or paragraphs of one text."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from formats.documents import Mask
from pipelines.curate.compiled import ODD, Hashes, helper, kernel, mixed, signed
from pipelines.curate.quality.decoding import Codes, Spans

Measures = NDArray[np.float64]

# The powers of the hash's multiplier, for each value of each of an exponent's bytes.
_POWERS = np.array(
    [[pow(int(ODD), byte << 8 * digit, 1 << 64) for byte in range(256)] for digit in range(4)], np.uint64
)


@kernel
def span_hashes(running: Hashes, spans: Spans) -> Hashes:
    """Hash spans in constant time each, from the text's running hash."""
    hashes = np.empty(len(spans), np.uint64)
    for span in range(len(spans)):
        start, stop = spans[span, 0], spans[span, 1]
        hashes[span] = mixed(running[stop] - running[start] * _power(np.uint64(stop - start)))
    return hashes


@helper
def _power(exponent: Any) -> Any:
    power, digit = np.uint64(1), 0
    while exponent:
        power *= _POWERS[digit, exponent & np.uint64(0xFF)]
        exponent >>= np.uint64(8)
        digit += 1
    return power


@kernel
def count_repeats(firsts: Codes, spans: Spans, counted: Mask) -> tuple[int, int]:
    """Count the `counted` spans that equal an earlier one, and their characters. `firsts` is from `first_equals`."""
    count = characters = 0
    for span, first in enumerate(firsts):
        if first != span and counted[span]:
            count += 1
            characters += signed(spans[span, 1] - spans[span, 0])
    return count, characters
