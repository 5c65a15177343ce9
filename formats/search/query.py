"""From a user's text to the bytes that a tokenizer's tokens spell for it.

Searching for the text's own ids would miss most matches, since its edges merge with their neighbours. Its ids only
show what the tokenizer makes of it, such as lower case or one space for several.
"""

from collections.abc import Callable

from formats.search.pattern import Pattern
from formats.tokenizer import Tokenizer
from formats.tokenizer.spelling import Spelling, spelling_of
from schemas.errors import SettingsError, TokenizerError

MOST_BYTES = 10_000


def pattern_for(text: str, tokenizer: Tokenizer, dataset: str, warn: Callable[[str], None]) -> Pattern:
    _check(text)
    if not tokenizer.files:
        raise TokenizerError(f"{dataset} has no tokenizer, so it has no text. Import it again with --tokenizer.")
    spelling, core = spelling_of(tokenizer), text.strip()
    ids = tokenizer.encode(core).tolist()
    if tokenizer.info.unk_id in ids:
        warn(f"The tokenizer of {dataset} has no token for a part of TEXT, so the tokens may have lost it.")
        return Pattern(text.encode(), spelling)
    before, after = (text.partition(core)[::2]) if core else (text, "")
    query = _spaces(before, tokenizer, spelling) + spelling.of(ids).strip(b" ") + _spaces(after, tokenizer, spelling)
    if not query:
        raise SettingsError(f"The tokenizer of {dataset} keeps nothing of TEXT. Give other words.")
    return Pattern(query, spelling)


def _check(text: str) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise SettingsError("TEXT is not UTF-8, as the datasets' text is. Check the terminal's encoding.") from None
    if size == 0:
        raise SettingsError("TEXT is empty. Give the text to look for.")
    if size > MOST_BYTES:
        raise SettingsError(f"TEXT has {size:,} bytes, and the most is {MOST_BYTES:,}. Look for a part of it.")


def _spaces(spaces: str, tokenizer: Tokenizer, spelling: Spelling) -> bytes:
    """Spell white space as it is between two words. At a text's ends, many tokenizers drop it or add their own."""
    if not spaces:
        return b""
    framed = spelling.of(tokenizer.encode(f"a{spaces}a")).strip(b" ")
    return framed[1:-1] if framed[:1] == framed[-1:] == b"a" else spaces.encode()
