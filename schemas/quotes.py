"""A record's own words in a message. They may be what --where or --map is to remove: shown, and never stored."""

import re

_QUOTE = re.compile(r""" \[it says (?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\]""")


def quote(words: str) -> str:
    return f" [it says {words!r}]"


def without_quotes(message: str) -> str:
    return _QUOTE.sub("", message)
