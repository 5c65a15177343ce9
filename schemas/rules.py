"""The quality filters' rules with their usual thresholds."""

from typing import Literal, NamedTuple

FilterName = Literal["gopher", "repetition", "c4", "fineweb", "code"]
# For each rule of the chosen filters, its threshold, or None where it is switched off.
Thresholds = dict[str, float | None]


class Rule(NamedTuple):
    """A document goes when its measure is under the `threshold` of a `min-` rule, or over that of a `max-` rule."""

    name: str
    threshold: float

    @property
    def is_floor(self) -> bool:
        return ":min-" in self.name


# A document's reason is the first of these that it fails. The kernels give their measures in this order.
RULES = (
    Rule("gopher:min-words", 50),
    Rule("gopher:max-words", 100_000),
    Rule("gopher:min-word-length", 3),
    Rule("gopher:max-word-length", 10),
    Rule("gopher:max-hashes", 0.1),
    Rule("gopher:max-ellipses", 0.1),
    Rule("gopher:max-bullet-lines", 0.9),
    Rule("gopher:max-ellipsis-lines", 0.3),
    Rule("gopher:min-letter-words", 0.8),
    Rule("gopher:min-stop-words", 2),
    Rule("repetition:max-paragraphs", 0.3),
    Rule("repetition:max-paragraph-characters", 0.2),
    Rule("repetition:max-lines", 0.3),
    Rule("repetition:max-line-characters", 0.2),
    Rule("repetition:max-top-2-gram", 0.2),
    Rule("repetition:max-top-3-gram", 0.18),
    Rule("repetition:max-top-4-gram", 0.16),
    Rule("repetition:max-5-grams", 0.15),
    Rule("repetition:max-6-grams", 0.14),
    Rule("repetition:max-7-grams", 0.13),
    Rule("repetition:max-8-grams", 0.12),
    Rule("repetition:max-9-grams", 0.11),
    Rule("repetition:max-10-grams", 0.1),
    Rule("fineweb:min-sentence-lines", 0.12),
    Rule("fineweb:max-short-lines", 0.67),
    Rule("fineweb:max-repeated-characters", 0.01),
    Rule("fineweb:max-line-breaks", 0.3),
)
SHORT_LINE = Rule("fineweb:short-line-length", 30)  # No rule of its own: it says which lines are short.

# `quality/c4.py` gives its measures in this order. They are of the lines that the edits leave.
C4_RULES = (
    Rule("c4:max-lorem-ipsum", 0),
    Rule("c4:max-curly-brackets", 0),
    Rule("c4:min-sentences", 5),
)
# These drop no document: they say which lines and marks are removed from it. 0 switches one off, as None does.
C4_EDITS = (
    Rule("c4:fewest-line-words", 3),
    Rule("c4:longest-word", 1000),
    Rule("c4:remove-citations", 1),
    Rule("c4:remove-javascript-lines", 1),
    Rule("c4:remove-policy-lines", 1),
    Rule("c4:remove-unpunctuated-lines", 0),  # C4 itself removes them, and FineWeb does not.
)

# `quality/source_code.py` gives its measures in this order. A kind of file is the better reason, so those come first.
CODE_RULES = (
    Rule("code:max-lock-file", 0),
    Rule("code:max-generated-notice", 0),
    Rule("code:max-xml-declaration", 0),
    Rule("code:max-data-length", 5000),
    Rule("code:max-unreadable", 0.01),
    Rule("code:max-encoded-run", 1024),
    Rule("code:max-encoded", 0.5),
    Rule("code:max-line-count", 100_000),
    Rule("code:max-longest-line", 1000),
    Rule("code:max-mean-line", 100),
    Rule("code:max-hex-literals", 0.4),
    Rule("code:max-digits", 0.3),  # OpenCoder has 0.2, which drops headers of constants.
    Rule("code:min-letters", 0.25),
    Rule("code:max-long-string-words", 0.4),
)

# In the order in which a document meets them, which for web pages is that of FineWeb's recipe.
_FINEWEB = [rule.name for rule in RULES].index("fineweb:min-sentence-lines")
DROPPING_RULES = (*RULES[:_FINEWEB], *C4_RULES, *RULES[_FINEWEB:], *CODE_RULES)
