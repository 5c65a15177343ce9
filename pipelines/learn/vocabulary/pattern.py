"""The split pattern: the default, and the checks on a user's own.

Three engines read it: rustbpe's, that of `tokenizers` 1.0, and Oniguruma in `tokenizers` 0.23.
"""

import re
from itertools import pairwise

import rustbpe

from formats.tokenizer.engines import HuggingFace
from formats.tokenizer.tiktoken import PATTERNS, tokenizer_json
from formats.tokenizer.tokenizer import PROBES
from schemas.errors import SettingsError

# Qwen3.5's, letter for letter, since gigatoken takes only patterns that it knows. Marks stay with their letters.
DEFAULT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_WORD = r"\p{L}\p{M}\p{N}\p{Pc}"
_RESPELLED = {r"\w": f"[{_WORD}]", r"\W": f"[^{_WORD}]"}  # The engines disagree on joiners and superscripts.
# What Oniguruma refuses or reads otherwise. With `tokenizers` 1.0 installed, no trial would show that.
_UNPORTABLE = {
    r"\(\?(?![:=!>]|<[=!]|i:)[\w<-]*.?": r"Of groups with options, use only (?i:...). For any character, write [\s\S]",
    r"\\[pP](?:[^{]|\{[^}]*[=:][^}]*\})": r"Write a class by its name alone, in braces, as in \p{L} or \p{Han}",
    r"\\x[89a-fA-F][0-9a-fA-F]|\\u\{|\\U": r"Write a character as in \x{e9}",
    r"\[:\^?\w+:\]": r"Write a class as in \p{L} or [a-z]",
    r"\\[<>]|\\b\{": r"Leave out the backslash, or write a boundary with (?=...) and (?<=...)",
    r"\[(?:\\.|[^\]\\])*?(?:--|~~)": r"Write a dash in a class as \-, and a difference as in [\p{L}&&[^a]]",
}
_TRIALS = (
    *PROBES,
    "".join(map(chr, range(128))),
    "I'M camelCase HTTPServer snake_case 1234567 3.14 a1b2\n\n\n    x  \n\t\ty \r\n\r\n z\n",
    "हिन्दी भाषा ภาษาไทย 한국어 日本語のカナ、中文。 עִבְרִית می\u200cخواهم ١٢٣ Ελληνικά e\u0301 \u0301 ǅ ʰ",
    "x² ½ Ⅷ €5 «a» — \u00a0\u3000\u2028\u0085 \u00ad\ufeff\ufffd\ue000\U0010ffff 👩\u200d🔬 ❤\ufe0f",
)
_NAMES = "name one of " + ", ".join(PATTERNS)


def choose_pattern(given: str | None) -> str:
    """Give the pattern that `--split-pattern` means, if it covers all text and each engine splits alike with it."""
    if given is None:
        return DEFAULT_PATTERN
    if given in PATTERNS:
        return PATTERNS[given]
    if re.fullmatch(r"[\w/-]*", given):
        raise SettingsError(f"--split-pattern cannot be {given!r}. Give a regular expression, or {_NAMES}.")
    for spelling, remedy in _UNPORTABLE.items():
        if found := re.match(rf"(?s)(?:\\.|[^\\])*?({spelling})", given):
            raise SettingsError(
                f"--split-pattern has {found[1]}, which the releases of `tokenizers` do not read alike. {remedy}."
            )
    pattern = re.sub(r"\\.", lambda escape: _RESPELLED.get(escape[0], escape[0]), given)
    _check_coverage(pattern)
    _check_agreement(pattern)
    return pattern


def for_trainer(pattern: str) -> str:
    """Spell a known pattern so that rustbpe matches all before its lookahead in one step, which saves a fifth."""
    if pattern not in (DEFAULT_PATTERN, *PATTERNS.values()):
        return pattern
    plain, lookahead, rest = pattern.partition(r"|\s+(?!\S)")
    return f"(?:{plain}){lookahead}{rest}"


def _check_coverage(pattern: str) -> None:
    """With no merges, the trainer's ids are the bytes that it has matched."""
    trainer = rustbpe.Tokenizer()
    try:
        trainer.train_from_iterator(iter(()), 256, pattern=pattern)
    except ValueError as error:
        raise SettingsError(f"--split-pattern cannot be used ({error}). Mend it, or {_NAMES}.") from None
    for text in _TRIALS:
        if (matched := bytes(trainer.encode(text)).decode()) != text:
            lost = next(letter for letter, kept in zip(text, [*matched, ""], strict=False) if letter != kept)
            raise SettingsError(
                rf"--split-pattern must match all text, and leaves out {lost!r}. End it with |[\s\S], let no branch "
                f"match nothing, and put no repeat within a repeat. Or {_NAMES}."
            )


def _check_agreement(pattern: str) -> None:
    """Train until each word of the trials is one token, so that the ids show how each engine has split them."""
    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(iter(_TRIALS), 1 << 20, pattern=pattern)
    tokens = [token for token, _ in trainer.get_mergeable_ranks()]
    expected = [[tokens[token] for token in trainer.encode(text)] for text in _TRIALS]
    # With a token for each two neighbours, a split that the tokenizer misses shows too.
    tokens = list(dict.fromkeys([*tokens, *(left + right for words in expected for left, right in pairwise(words))]))
    try:
        spec = tokenizer_json({token: rank for rank, token in enumerate(tokens)}, pattern, {})
        encoded = HuggingFace(spec, (), lowercase=False).encode(_TRIALS)
    except Exception as error:  # The library raises bare Exceptions.
        raise SettingsError(f"`tokenizers` cannot use --split-pattern ({error}). Mend it, or {_NAMES}.") from None
    for words, ids in zip(expected, encoded, strict=True):
        for word, token in zip(words, ids.tolist(), strict=False):
            if word != tokens[token]:
                raise SettingsError(
                    f"--split-pattern means something else to the trainer, which finds the word {word.decode()!r}, "
                    rf"than to `tokenizers`. Write classes as in \p{{L}}, use no \b, or {_NAMES}."
                )
