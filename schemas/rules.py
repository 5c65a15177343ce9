"""The quality filters' rules with their usual thresholds."""

from typing import Literal, NamedTuple

FilterName = Literal["gopher", "repetition", "c4", "fineweb", "code"]
# For each rule of the chosen filters, its threshold, or None where it is switched off.
Thresholds = dict[str, float | None]


class Rule(NamedTuple):
    """A document goes when its measure is under the `threshold` of a `min-` rule, or over that of a `max-` rule."""

    name: str
    threshold: float
    measure: str = ""

    @property
    def is_floor(self) -> bool:
        return ":min-" in self.name


# A document's reason is the first of these that it fails. The kernels give their measures in this order.
RULES = (
    Rule("gopher:min-words", 50, "Words, without punctuation"),
    Rule("gopher:max-words", 100_000, "The same"),
    Rule("gopher:min-word-length", 3, "The mean length of those words"),
    Rule("gopher:max-word-length", 10, "The same"),
    Rule("gopher:max-hashes", 0.1, "Hash signs a word"),
    Rule("gopher:max-ellipses", 0.1, "Ellipses a word"),
    Rule("gopher:max-bullet-lines", 0.9, "The share of lines that start with a bullet or a hyphen"),
    Rule("gopher:max-ellipsis-lines", 0.3, "The share of lines that end in an ellipsis"),
    Rule("gopher:min-letter-words", 0.8, "The share of words with a letter"),
    Rule("gopher:min-stop-words", 2, "How many of these occur: the, be, to, of, and, that, have, with"),
    Rule("repetition:max-paragraphs", 0.3, "The share of paragraphs that repeat an earlier one"),
    Rule("repetition:max-paragraph-characters", 0.2, "The share of characters in those"),
    Rule("repetition:max-lines", 0.3, "The share of lines that repeat an earlier one. A blank line never does"),
    Rule("repetition:max-line-characters", 0.2, "The share of characters in those"),
    Rule("repetition:max-top-2-gram", 0.2, "The share of characters in the commonest run of 2 words"),
    Rule("repetition:max-top-3-gram", 0.18, "The share of characters in the commonest run of 3 words"),
    Rule("repetition:max-top-4-gram", 0.16, "The share of characters in the commonest run of 4 words"),
    Rule("repetition:max-5-grams", 0.15, "The share of characters in repeated runs of 5 words"),
    Rule("repetition:max-6-grams", 0.14, "The share of characters in repeated runs of 6 words"),
    Rule("repetition:max-7-grams", 0.13, "The share of characters in repeated runs of 7 words"),
    Rule("repetition:max-8-grams", 0.12, "The share of characters in repeated runs of 8 words"),
    Rule("repetition:max-9-grams", 0.11, "The share of characters in repeated runs of 9 words"),
    Rule("repetition:max-10-grams", 0.1, "The share of characters in repeated runs of 10 words"),
    Rule("fineweb:min-sentence-lines", 0.12, "The share of lines with text that end a sentence"),
    Rule("fineweb:max-short-lines", 0.67, "The share of them that are short"),
    Rule("fineweb:max-repeated-characters", 0.01, "The share of characters in repeated lines"),
    Rule("fineweb:max-line-breaks", 0.3, "Line breaks a word"),
)
SHORT_LINE = Rule("fineweb:short-line-length", 30, "No rule: a line of so many characters at most is short")

# `quality/c4.py` gives its measures in this order. They are of the lines that the edits leave.
C4_RULES = (
    Rule("c4:max-lorem-ipsum", 0, "How often 'lorem ipsum' occurs"),
    Rule("c4:max-curly-brackets", 0, "Opening curly brackets"),
    Rule("c4:min-sentences", 5, "The sentences that the edits leave"),
)
# These drop no document: they say which lines and marks are removed from it. 0 switches one off, as None does.
C4_EDITS = (
    Rule("c4:fewest-line-words", 3, "An edit: removes a line with fewer words"),
    Rule("c4:longest-word", 1000, "An edit: removes a line with a word of more characters"),
    Rule("c4:remove-citations", 1, "An edit: removes marks such as [3] and [edit]"),
    Rule("c4:remove-javascript-lines", 1, "An edit: removes a line that mentions JavaScript"),
    Rule("c4:remove-policy-lines", 1, "An edit: removes a line on cookies or a policy"),
    Rule("c4:remove-unpunctuated-lines", 0, "An edit: removes a line that ends no sentence. C4 has 1, and FineWeb 0"),
)

# `quality/source_code.py` gives its measures in this order. A kind of file is the better reason, so those come first.
CODE_RULES = (
    Rule("code:max-lock-file", 0, "1 if it starts like a package manager's lock file"),
    Rule("code:max-generated-notice", 0, "1 if its first 2,000 characters say that it was generated"),
    Rule("code:max-xml-declaration", 0, "1 if it starts with an XML declaration"),
    Rule("code:max-data-length", 5000, "Its characters, if it is JSON or a table"),
    Rule("code:max-unreadable", 0.01, "The share of control characters and U+FFFD"),
    Rule("code:max-encoded-run", 1024, "The longest run of base64, hex bytes or escapes"),
    Rule("code:max-encoded", 0.5, "The share of characters in such runs"),
    Rule("code:max-line-count", 100_000, "Lines"),
    Rule("code:max-longest-line", 1000, "The characters of its longest line. A paragraph of prose counts as 80"),
    Rule("code:max-mean-line", 100, "Their mean over all lines"),
    Rule("code:max-hex-literals", 0.4, "The share of characters in literals such as 0xff"),
    # OpenCoder has 0.2, which drops headers of constants.
    Rule("code:max-digits", 0.3, "The share of digits outside names"),
    Rule("code:min-letters", 0.25, "The share of letters"),
    Rule("code:max-long-string-words", 0.4, "The share of characters in strings' words of over 20 with a digit"),
)

# In the order in which a document meets them, which for web pages is that of FineWeb's recipe.
_FINEWEB = [rule.name for rule in RULES].index("fineweb:min-sentence-lines")
DROPPING_RULES = (*RULES[:_FINEWEB], *C4_RULES, *RULES[_FINEWEB:], *CODE_RULES)
