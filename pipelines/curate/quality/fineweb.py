"""The measures of FineWeb's rules (Penedo et al. 2024)."""

from pipelines.curate.compiled import kernel, signed
from pipelines.curate.quality.decoding import Codes, DecodedText
from pipelines.curate.quality.spans import Measures, count_repeats
from pipelines.curate.text.characters import CLOSER, SPACE, TERMINAL


@kernel
def measure_fineweb(text: DecodedText, first_lines: Codes, words: int, short_line: float, out: Measures) -> None:
    codes, kinds, lines = text.codes, text.kinds, text.lines
    has_text = lines[:, 0] < lines[:, 1]
    sentence_lines = short_lines = 0
    for line in range(len(lines)):
        if has_text[line]:
            start, last = signed(lines[line, 0]), signed(lines[line, 1]) - 1
            short_lines += last + 1 - start <= short_line
            while start < last and kinds[last] & (CLOSER | SPACE):
                last -= 1
            sentence_lines += kinds[last] & TERMINAL != 0
    text_lines, line_breaks = max(has_text.sum(), 1), len(lines) - 1
    _, repeated_characters = count_repeats(first_lines, lines, has_text)
    out[0], out[1] = sentence_lines / text_lines, short_lines / text_lines
    out[2] = repeated_characters / max(len(codes) - line_breaks, 1)
    out[3] = line_breaks / max(words, 1)
