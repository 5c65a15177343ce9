"""API keys, tokens, private keys and the passwords in URLs."""

import re

from pipelines.curate.personal_data.masked_text import WORD_START, Found, MaskedText

_TOKENS = {  # What a key starts with, and the rest of it.
    "A[KS]IA": r"[A-Z0-9]{16}",
    "gh[pousr]_": r"[A-Za-z0-9]{30,}+",
    "github_pat_": r"\w{40,}+",
    "gl(?:pat|ptt|dt|rt|cbt|oas)-": r"[\w-]{20,}+(?:\.[0-9a-z]{2}\.[0-9a-z]{9})?",
    "x(?:ox[abeprs]|app)-": r"[0-9][A-Za-z0-9-]{15,}+",
    "AIza": r"[\w-]{35,}+",
    "GOCSPX-": r"[\w-]{24,}+",
    r"ya29\.": r"(?:c\.)?[\w-]{30,}+",
    "[sr]k_(?:live|test)_": r"[A-Za-z0-9]{16,}+",
    "whsec_": r"[A-Za-z0-9]{24,}+",
    "sk-(?:ant|proj|svcacct|admin|or)-": r"[\w-]{32,}+",
    "sk-": r"[A-Za-z0-9]{32,}+",
    "hf_": r"[A-Za-z0-9]{30,}+",
    "gsk_": r"[A-Za-z0-9]{48,}+",
    "npm_": r"[A-Za-z0-9]{36,}+",
    "pypi-AgE": r"[\w-]{40,}+",
    "dckr_pat_": r"[\w-]{24,}+",
    "do[opr]_v1_": r"[0-9a-f]{64}",
    "shp(?:at|ca|pa|ss)_": r"[0-9a-fA-F]{32}",
    r"SG\.": r"[\w-]{22}\.[\w-]{43}",
    "eyJ": r"[\w-]{8,}+\.(?:ey[\w-]++\.[\w-]*+|[\w-]*+(?:\.[\w-]{8,}+){3})",  # A JWT, signed or encrypted.
}
_TOKEN = re.compile(f"(?:{'|'.join(start + rest for start, rest in _TOKENS.items())})(?![A-Za-z0-9])", re.ASCII)
_ASSIGNED = r"""[\\"' \t]{0,8}(?:[:=>,]|=>|:=| )[\\"' \t]{0,8}"""
_NAMED_KEYS = {  # What stands before a key that has no start of its own, and the key.
    "(?i:secret[_ -]?(?:access[_ -]?)?key)": rf"{_ASSIGNED}((?:[A-Za-z0-9/+]|\\/){{40}})(?![A-Za-z0-9/+=])",
    "(?i:session_?token)": rf"{_ASSIGNED}([A-Za-z0-9/+]{{100,}}+=*+)",
    "AccountKey=": r"([A-Za-z0-9/+]{86}==)",
    r"hooks\.slack\.com/services/": r"(T[A-Z0-9]{8,12}/B[A-Z0-9]{8,12}/[A-Za-z0-9]{24})",
}
_NAMED_KEY = re.compile("|".join(name + key for name, key in _NAMED_KEYS.items()))
_URL_PASSWORD = r""":(?://|\\/\\/)[^\x00-\x20/:"<>\\]*:[^\x00-\x20/"<>\\@]+@"""
_URL_LOGIN = re.compile(  # A password should have no "@", but some do.
    r""":(?://|\\/\\/)[^\x00-\x20/:"<>\\]*+:([^\x00-\x20/"<>\\@]++(?:@[\w!$*^.-]{0,64}+(?=@)){0,4})@"""
)
# A variable, a word that stands for a password, or a port with a query after it.
_PLACEHOLDER = re.compile(
    r"\$[\w(]|.?[{\[]|\w*\]|\d+[,;?#']|(?:%(?:\(\w+\))?s|[*x.]+|pass(?:w(?:or)?d)?)\Z", re.IGNORECASE
)
_PEM_HEAD = r"-----BEGIN (?:[A-Z0-9]{2,9} )?PRIVATE KEY(?: BLOCK)?-----"
# Between two lines of a key may be escapes, the quotes and plus signs of a program's strings, or a comment's marks.
_PEM_BREAK = r"""(?:[\s"',>#*]|\\{1,4}[nr"]|\\(?=\r?\n)|<br ?/?>|\+(?=[\s"'])){0,80}+"""
_PEM_FIELD = r"(?:Proc-Type|DEK-Info|Version|Comment): [\w ,./()-]{1,80}+"
_BASE64 = r"(?:[A-Za-z0-9+/=]|\\{1,3}/|\\u00(?:2[bB]|3[dD]))"
_PEM_START = re.compile(rf"{_PEM_HEAD}(?:{_PEM_BREAK}{_PEM_FIELD}){{0,4}}+")
_PEM_LINE = re.compile(rf"{_PEM_BREAK}((?:{_BASE64}|\.\.\.)++)")
_PEM_END = re.compile(rf"{_PEM_BREAK}{_PEM_HEAD.replace('BEGIN', 'END')}")
# Only a JWT can fail after any number of characters, so its trigger passes over them.
_TOKEN_TRIGGER = rf"{WORD_START}(?:eyJ[\w-]{{8,}}|(?:{'|'.join(_TOKENS)})[\w.-]{{4}})"
SECRET_TRIGGER = "|".join([_TOKEN_TRIGGER, *_NAMED_KEYS, _URL_PASSWORD, _PEM_HEAD])


def find_secret(text: MaskedText, start: int) -> Found | None:
    if token := _TOKEN.match(text.whole, start):
        return Found(start, token.end(), "<SECRET>")
    if named := _NAMED_KEY.match(text.whole, start):
        return Found(*named.span(named.lastindex or 0), "<SECRET>")
    if login := _URL_LOGIN.match(text.whole, start):
        return None if _PLACEHOLDER.match(login[1]) else Found(*login.span(1), "<SECRET>")
    if (head := _PEM_START.match(text.whole, start)) and (stop := _end_of_private_key(text.whole, head.end())):
        return Found(start, stop, "<SECRET>")
    return None


def _end_of_private_key(text: str, position: int) -> int | None:
    """Find a key's end, or its last line if it is cut short. Code that only names the first line has neither."""
    stop, short_lines, is_open = None, 0, True
    # A whole key ends in one short line, or in PGP in two.
    while short_lines <= 2 and (line := _PEM_LINE.match(text, position)):
        position, is_long = line.end(), len(line[1]) >= 16
        if end := _PEM_END.match(text, position):
            return end.end() if stop or len(line[1]) >= 8 else None
        # With no end, neither the words after a key nor the next string of a list are part of it.
        is_open = is_open and not short_lines and "," not in line[0]
        is_cut = text[position : position + 1] in ("", '"') and line[0].startswith(("\n", "\r", "\\"))
        if is_open and (is_long or (is_cut and not line[1][1:].islower())):
            stop = position
        short_lines += not is_long
    return stop
