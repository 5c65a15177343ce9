"""The measures of FineWeb's rules (Penedo et al. 2024)."""

import numpy as np

from pipelines.curate.compiled import kernel
from pipelines.curate.quality.decoding import Codes, DecodedText, stripped
from pipelines.curate.quality.spans import Measures, count_repeats
from pipelines.curate.text.characters import TERMINAL


@kernel
def measure_fineweb(text: DecodedText, first_lines: Codes, words: int, short_line: float, out: Measures) -> None:
    codes, kinds, lines = text.codes, text.kinds, text.lines
    has_text = np.zeros(len(lines), np.bool_)
    sentence_lines = short_lines = 0
    for line in range(len(lines)):
        start, stop = stripped(kinds, lines[line, 0], lines[line, 1])
        if start < stop:
            has_text[line] = True
            sentence_lines += kinds[lines[line, 1] - 1] & TERMINAL != 0
            short_lines += lines[line, 1] - lines[line, 0] <= short_line
    text_lines, line_breaks = max(has_text.sum(), 1), len(lines) - 1
    _, repeated_characters = count_repeats(first_lines, lines, has_text)
    out[0], out[1] = sentence_lines / text_lines, short_lines / text_lines
    out[2] = repeated_characters / max(len(codes) - line_breaks, 1)
    out[3] = line_breaks / max(words, 1)
