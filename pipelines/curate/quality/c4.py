"""C4's rules (Raffel et al. 2020): remove the lines of a page that are not prose, and measure what is left."""

import re
from typing import NamedTuple

from schemas.rules import C4_EDITS, Thresholds

_CITATION = re.compile(r"\[(?:\d*+|edit|citation needed)]")
_LOREM_IPSUM, _JAVASCRIPT = "lorem ipsum", "javascript"
_POLICIES = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")

# The scripts that put no space between words, by the usual length of a word.
_HAN_AND_HIRAGANA = "\u3005\u3040-\u309f\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_THAI_AND_LAO = "\u0e01-\u0eff"
_LONGER_WORDS = f"\u30a0-\u30ff\uff66-\uff9f{_THAI_AND_LAO}\u0f00-\u109f\u1780-\u17ff"  # With Tibetan, Burmese, Khmer.
_UNSPACED = re.compile(f"[{_HAN_AND_HIRAGANA}{_LONGER_WORDS}]")
_UNSPACED_WORD = re.compile(
    rf"[{_HAN_AND_HIRAGANA}]{{1,2}}|[{_LONGER_WORDS}]{{1,5}}|\w[^\s{_HAN_AND_HIRAGANA}{_LONGER_WORDS}]*"
)

# The marks that end a sentence in Chinese, Japanese, Khmer, Burmese, Tibetan, Indic scripts, Arabic, Urdu, Armenian and
# Ethiopic. They need no space after them.
_OTHER_ENDS = "。｡．！？។៕။།।॥؟۔։።፧"
_ENDS = f".!?{_OTHER_ENDS}"
_ABBREVIATIONS = (
    "Mr|Ms|Dr|St|Jr|Mt|Co|vs",
    r"Mrs|Gen|Gov|Sen|Rep|Rev|Inc|Ltd|Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sep|Oct|Nov|Dec|[Ee]\.g|[Ii]\.e",
    "Prof|Corp|Bros|Sept",
)
_NO_ABBREVIATION = "".join(rf"(?<!\b(?:{words})\.)" for words in _ABBREVIATIONS)
# The end of a sentence that another follows on its line, close to where spaCy's sentencizer finds one. No search runs
# past the next mark, so a long row of marks takes linear time.
_SENTENCE_BREAK = re.compile(
    rf"""[{_ENDS}]
    (?: (?=[^\w\s{_ENDS}]*+ \s) | (?<=[a-z]\.)(?=[A-Z]) | (?<![.!?]) )  # Before a space, in one.Two, or anywhere.
    (?=[^\w\n{_ENDS}]*+ \w)
    (?<!\.\.) (?<!(?<![\w'’])[A-Za-z]\.) {_NO_ABBREVIATION}  # No ellipsis, initial or abbreviation.
    """,
    re.VERBOSE,
)
# Thai and Lao end a sentence with a space. They also put one around a name or a number, where the runs are shorter.
_THAI_BREAK = re.compile(f" (?<=[{_THAI_AND_LAO}]{{15}} )(?=[{_THAI_AND_LAO}])")
_THAI_VOWEL, _LAO_VOWEL = "\u0e32", "\u0eb2"  # The most common letter of each: finding it costs less than a search.
_OTHER_LINE_END = re.compile(f"(?:[{_OTHER_ENDS}][”’」』）)]?|[{_THAI_AND_LAO}」』])$")


class Cleaned(NamedTuple):
    text: str
    changes: int  # Lines removed or changed. It is 0 only if the text is as it was.
    measures: tuple[float, ...]  # One for each of `C4_RULES`.


def cleaned(text: str, settings: Thresholds) -> Cleaned:
    """Edit a page's lines as `settings` say for each of `C4_EDITS`. One that they do not name has its usual value."""
    fewest_words, longest_word, no_citations, no_javascript, no_policies, no_unpunctuated = (
        settings.get(edit.name, edit.threshold) or 0 for edit in C4_EDITS
    )
    # Most pages have none of the phrases, and one search of the page costs less than one of each line.
    page = (_CITATION.sub("", text) if no_citations else text).lower()
    policies = [phrase for phrase in _POLICIES if no_policies and phrase in page]
    has_phrases = bool(policies) or _LOREM_IPSUM in page or _JAVASCRIPT in page

    lines, kept = text.splitlines(), []
    untouched = lorem_ipsums = brackets = 0
    for original in lines:
        line = original.strip()
        if _has_few_words(line, fewest_words) or (0 < longest_word < len(line) and _has_long_word(line, longest_word)):
            continue
        if no_citations and "[" in line:
            line = _CITATION.sub("", line)
        if no_unpunctuated and not _ends_sentence(line):
            continue
        # The order is C4's: a bracket does not count in a line about JavaScript, and does in one about cookies.
        lowered = line.lower() if has_phrases else ""
        lorem_ipsums += lowered.count(_LOREM_IPSUM)
        if no_javascript and _JAVASCRIPT in lowered:
            continue
        if "{" in line:
            brackets += line.count("{")
        if policies and any(phrase in lowered for phrase in policies):
            continue
        kept.append(line)
        untouched += line == original

    edited = "\n".join(kept).strip()
    changes = 0 if edited == text else max(len(lines) - untouched, 1)
    sentences = sum(map(bool, kept)) + _sentence_breaks(edited)
    return Cleaned(edited, changes, (float(lorem_ipsums), float(brackets), float(sentences)))


def _has_few_words(line: str, fewest: float) -> bool:
    if fewest > len(line):
        return True
    if len(line.split(None, int(fewest))) >= fewest:
        return False
    return not _is_unspaced(line) or len(_UNSPACED_WORD.findall(line)) < fewest


def _has_long_word(line: str, longest: float) -> bool:
    return any(
        not _is_unspaced(word) or max(map(len, _UNSPACED_WORD.findall(word))) > longest
        for word in line.split()
        if len(word) > longest
    )


def _is_unspaced(text: str) -> bool:
    return not text.isascii() and _UNSPACED.search(text) is not None


def _ends_sentence(line: str) -> bool:
    if line.endswith((".", "?", "!", '"', "'")):
        return not line.endswith("...")
    return _OTHER_LINE_END.search(line[-2:]) is not None


def _sentence_breaks(text: str) -> int:
    breaks = len(_SENTENCE_BREAK.findall(text))
    if _THAI_VOWEL in text or _LAO_VOWEL in text:
        breaks += len(_THAI_BREAK.findall(text))
    return breaks
