"""Replaces emails, public IP addresses, phone numbers and keys with fixed stand-ins.

Each kind has a trigger, which RE2 finds in a whole batch, and a function that looks at the text around one trigger
and says what to replace. RE2 is fast and linear, but cannot look at a match's surroundings; Python's `re` can.
Time stays linear since a function reads a bounded stretch of text, or else only what its trigger has passed over.
"""

import bisect
import functools
import ipaddress
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

VERSION = 1  # Goes into a dataset's id. Raise it with any change to what is replaced.

_CONTEXT = 48  # The characters before a match that may decide about it.
_MOST_ROUNDS = 8  # Bounds the time for a chain in which each replacement frees the one before it.
_MARK = b"\xff"  # No UTF-8 has this byte.
# JSON's "\n" and a URL's "%20" end in a letter or a digit, and yet a word starts after them.
_ESCAPE = r"\\[nrt]|\\u[0-9a-fA-F]{4}|%(?:2[0-9AC-F]|[03][9A-F]|[57][B-D])"
_START = rf"(?:\b|_|{_ESCAPE})"
_OPENING = re.compile(rf"(?!\\u0040|%2540)(?:_|{_ESCAPE})")  # What `_START` has matched. These two are an "@".
_LAST_ESCAPE = re.compile(rf"(?:{_ESCAPE})\Z")
_BARE_FRACTION = re.compile(r"[0-9][ ,a-zA-Z-]{1,2}\.[0-9]")
_JOINING = re.compile(r"[\w-]", re.ASCII)  # A replacement next to one of these makes a word's start or end.


class _Found(NamedTuple):
    start: int
    stop: int
    stand_in: str


class _Text:
    """A text that is being masked from left to right."""

    def __init__(self, whole: str) -> None:
        self.whole = whole
        self.done = 0  # Where the last replacement ends.
        self.pieces: list[str] = []  # What has become of the text up to there.
        self.may_have_new_triggers = False
        self._tail = ""

    def replace(self, found: _Found) -> None:
        self.pieces.append(self.whole[self.done : found.start] + found.stand_in)
        self.done, self._tail = found.stop, (self._tail + self.pieces[-1])[-_CONTEXT:]
        sides = self.whole[max(found.start - 1, 0) : found.start] + self.whole[found.stop : found.stop + 1]
        self.may_have_new_triggers |= bool(_JOINING.search(sides))

    def before(self, place: int) -> str:
        """Give what will stand before a place in the result, with an escape at its end as a space."""
        before = (self._tail + self.whole[max(self.done, place - _CONTEXT) : place])[-_CONTEXT:]
        escape = _LAST_ESCAPE.search(before, len(before) - 6)
        return before[: escape.start()] + " " if escape else before

    def is_drawing(self, start: int, stop: int) -> bool:
        """Tell whether these digits are in an SVG path, where "1.5.25.5" is three numbers."""
        return bool(_BARE_FRACTION.search(self.before(start)) or _BARE_FRACTION.search(self.whole, stop, stop + 24))


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


# Keys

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
_TOKEN_TRIGGER = rf"{_START}(?:eyJ[\w-]{{8,}}|(?:{'|'.join(_TOKENS)})[\w.-]{{4}})"
_SECRET_TRIGGER = "|".join([_TOKEN_TRIGGER, *_NAMED_KEYS, _URL_PASSWORD, _PEM_HEAD])


def _find_secret(text: _Text, start: int) -> _Found | None:
    if token := _TOKEN.match(text.whole, start):
        return _Found(start, token.end(), "<SECRET>")
    if named := _NAMED_KEY.match(text.whole, start):
        return _Found(*named.span(named.lastindex or 0), "<SECRET>")
    if login := _URL_LOGIN.match(text.whole, start):
        return None if _PLACEHOLDER.match(login[1]) else _Found(*login.span(1), "<SECRET>")
    if (head := _PEM_START.match(text.whole, start)) and (stop := _end_of_private_key(text.whole, head.end())):
        return _Found(start, stop, "<SECRET>")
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


# Emails

# Scripts with no space between a word and an address: Thai, Lao, Tibetan, Burmese, Khmer, Korean, Japanese, Chinese.
_UNSPACED = (
    r"\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u3005-\u3007\u3040-\u30fa\u30fc-\u9fff\uac00-\ud7af\uf900-\ufaff"
    r"\uff10-\uff19\uff21-\uff3a\uff41-\uff5a\uff66-\uffdc\U00020000-\U0003ffff"
)
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0981-\u0dff])"  # `\w` lacks accents and vowel signs.
_ESCAPED_LETTER = r"\\{1,4}u0(?:0[c-fC-F]|[1-4][0-9a-fA-F])[0-9a-fA-F]|%(?:C[3-9A-F]|D[0-9])%[89AB][0-9A-F]"
_AT = r"(?:@|%40|%2540|＠|\\u0040|&#0?64;)"
_COMMON_TOP = _any_of("com org net edu gov mil int info biz name dev app")
_UNSPACED_TOP = _any_of("中国 中國 公司 网络 香港 台灣 台湾 日本 コム みんな 한국 ไทย 测试 テスト 广告")
_DOMAIN = re.compile(
    rf"{_AT}((?:(?:[A-Za-z0-9-]|{_LETTER}|{_ESCAPED_LETTER}){{1,63}}+\.){{1,8}}"
    rf"(?:xn--[a-z0-9-]{{2,59}}+|[a-z]{{2,24}}+|(?<!\.com\.)(?<!\.org\.)[A-Z][A-Za-z]{{1,23}}+"
    rf"|(?<![a-z]{{3}}\.)(?:(?![!-~]){_LETTER}){{2,24}}+|рф)"
    rf"|(?:[\w{_UNSPACED}-]{{1,20}}+\.){{1,3}}(?:{_UNSPACED_TOP}|(?:{_COMMON_TOP}|cn|jp|kr|tw|th)(?![a-z])))"
)
_IS_COMMON_TOP = re.compile(rf"{_COMMON_TOP}|{_UNSPACED_TOP}|[a-z]{{2}}").fullmatch
_NAME_BACKWARDS = re.compile(
    rf"(?:[A-Za-z0-9_.+%\\-]++|{_LETTER}|(?<=[A-Za-z])'(?=[oOdD](?:[nrt]\\|(?![A-Za-z0-9]))))++"
)
# Nothing shows where such a name starts in a sentence. Most have two or three characters.
_UNSPACED_NAME_BACKWARDS = re.compile(rf"[{_UNSPACED}]{{1,4}}(?![{_UNSPACED}])|[{_UNSPACED}]{{2}}")
_NAME_BREAK = re.compile(  # A name starts after an escape that is no letter, a backslash, or several dots.
    rf"(?P<letter>{_ESCAPED_LETTER}|%2[BbEe]|%5[Ff])|\\+u[0-9a-fA-F]{{4}}|\\[bf]|\\+[nrt]?"
    r"|%(?:25)?(?:[0-9A-Fa-f]{2})?|\.\.+"
)
_FILE_TYPES = "png jpg jpeg gif svg webp avif ico bmp css js mjs ts tsx jsx json html htm php txt rst xml yaml yml pdf"
_SYSTEMD_UNITS = "service socket timer target mount slice scope device path"
_ATTRIBUTES = "weight weights bias shape data grad real imag mat matrix value values"
_NO_TOP_DOMAINS = frozenset(f"{_FILE_TYPES} {_SYSTEMD_UNITS} {_ATTRIBUTES} conf dts dtsi log tar gz tgz".split())
# A factor of a matrix product, a version, or a path with an index.
_CODE_DOMAIN = re.compile(r"(?:self|j?np|torch|latest)\.|\d+\.\d+\.[\dx]|.*\.\d+\.[a-z]{4}")
_URL_USER = re.compile(r"(?<!mailto):(?://|\\/\\/)(?:[^\s/:,;]*:)?\Z")
_EMAIL_TRIGGER = rf"{_AT}(?:[A-Za-z0-9\x80-\xee-]|\\+u0[0-4]\w[1-9a-fA-F]|%[89A-D])+\."


def _find_email(text: _Text, start: int) -> _Found | None:
    domain = _DOMAIN.match(text.whole, start)
    if not domain or (top := domain[1].rpartition(".")[2].lower()) in _NO_TOP_DOMAINS:
        return None
    backwards = text.whole[max(text.done, start - 128) : start][::-1]
    found = _NAME_BACKWARDS.match(backwards) or (_IS_COMMON_TOP(top) and _UNSPACED_NAME_BACKWARDS.match(backwards))
    if not found:
        return None
    name = found[0][::-1]
    name = name[max((cut.end() for cut in _NAME_BREAK.finditer(name) if not cut["letter"]), default=0) :].lstrip(".+-")
    first, after = start - len(name), text.whole[domain.end() : domain.end() + 2]
    if name in ("", "git") or (text.whole[start] == "@" and _URL_USER.search(text.before(first))):
        return None
    if not re.fullmatch(_COMMON_TOP, top):
        is_call = after.startswith(("(", "[")) and (len(name) <= 2 or not _IS_COMMON_TOP(top))
        is_product = len(name) <= 2 and domain[1].index(".") <= 2 and not _IS_COMMON_TOP(top)
        if is_call or is_product or after == "()" or re.fullmatch(r"_\w", after) or _CODE_DOMAIN.match(domain[1]):
            return None
    return _Found(first, domain.end(), "<EMAIL>")


# IP addresses

_IPV4 = re.compile(r"\.".join([r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"] * 4) + r"(?!\.?[0-9])")
_IPV6_START = r"2(?:00[1-3]|[468acAC][0-3][0-9a-fA-F]):[0-9a-fA-F]{1,4}:"  # The blocks that registries give out.
_IPV6 = re.compile(rf"{_IPV6_START}(?:[0-9a-fA-F]{{0,4}}:){{0,5}}:?[0-9A-Za-z]{{0,5}}(?:(?:\.[0-9]{{1,3}}){{3}})?")
_IPV6_GROUP_BEFORE = re.compile(r"(?<![0-9A-Za-z])[0-9a-fA-F]{1,4}::?\Z")
_IP_TRIGGER = rf"{_START}(?:\d{{1,3}}\.\d{{1,3}}\.\d{{1,3}}\.\d+(?:\.\d+)*|{_IPV6_START})"
# Spelled out, since what `ipaddress` calls global changes with Python's version.
_NOT_PUBLIC = """0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24
    192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 2001::/23 2001:db8::/32"""
_NOT_PUBLIC_BORDERS = [
    border
    for network in map(ipaddress.ip_network, _NOT_PUBLIC.split())
    for border in (int(network[0]), int(network[-1]) + 1)
]
_RESOLVERS = ("8.8.8.8", "8.8.4.4", "1.1.1.1", "1.0.0.1", "9.9.9.9")
_THEN = r"""[\s\\"'_:=.(#>：]{0,8}(?:(?:is|to|of|number) )?\Z"""
_VERSION_BEFORE = re.compile(
    rf"(?:(?<![a-z])(?:v|ver|rv|chrome|firefox)|vers[iã][oóe]\w{{0,3}}|wersj\w|верси\w|版本号?|バージョン|버전){_THEN}"
    r"|[0-9]\.\Z",
    re.I,
)
_NUMBERED = _any_of(
    r"""rev revision release\w* build firmware fw kernel patch driver sdk (?:sub)?sections? sect? chapters? clauses?
    paragraphs? tables? figures? appendix annex articles?
    spec oid \w*identifier ec abschnitt kapitel secci[oó]n? раздел\w* §"""
)
_NUMBERED_BEFORE = re.compile(rf"(?<![a-z]){_NUMBERED}{_THEN}", re.IGNORECASE)
_PRODUCT_BEFORE = re.compile(r"(?<![\w./-])[A-Za-z][\w-]*/\Z|[\w\]][=~<>!]=\Z", re.ASCII)
_PACKAGE_BEFORE = re.compile(r"[A-Za-z][_-]\Z|[~^]\Z|[<>]= ?\Z")
_ADDRESS_WORDS = _any_of(
    r"""ips? ipv4 ip4 \w*addr\w* adresse host\w* dns \w*servers? resolver gateway ping proxy inet route via src dst
    subnet client peer remote connect\w* ssh telnet curl log(?:in|ged) requests? traffic blocked banned allow deny"""
)
_ADDRESS_BEFORE = re.compile(rf"(?<![a-z]){_ADDRESS_WORDS}(?![a-z])[^\n]{{0,24}}\Z|(?://|root@|admin@)\Z", re.I)
_ADDRESS_AFTER = re.compile(r":[0-9]{2}|/(?:8|[1-3][0-9])(?![0-9.])| port | - - ")
_VERSION_AFTER = re.compile(
    r"[A-Za-z]|[-+~._](?:rc|alpha|beta|dev|pre|post|git|dfsg|deb|ubuntu|final|release|snapshot|tar|tgz|zip|jar|exe)"
    r"(?![a-z])",
    re.IGNORECASE | re.ASCII,
)


def _is_public(address: int) -> bool:
    return bisect.bisect(_NOT_PUBLIC_BORDERS, address) % 2 == 0


def _find_ip(text: _Text, start: int) -> _Found | None:
    found = _IPV4.match(text.whole, start)
    if not found:
        return _find_ipv6(text, start)
    parts, stop = bytes(map(int, found.groups())), found.end()
    if not _is_public(int.from_bytes(parts)) or _VERSION_AFTER.match(text.whole, stop):
        return None
    before, starts_low = text.before(start), parts[0] < 40
    if _VERSION_BEFORE.search(before, len(before) - 26) or (starts_low and _NUMBERED_BEFORE.search(before)):
        return None
    # Four small numbers are far more often a version or a section. One in 4,000 addresses looks so, and needs a cue.
    is_small = starts_low and (max(parts[1:]) < 24 or (max(parts[:2]) < 12 and parts[2] == 0))
    is_doubtful = (
        (is_small and found[0] not in _RESOLVERS)
        or not any(parts[1:])
        or text.is_drawing(start, stop)
        or parts.startswith((b"\x01\x03", b"\x02\x05"))  # Object identifiers.
        or (before.endswith(("/", "=")) and _PRODUCT_BEFORE.search(before))
        or (starts_low and _PACKAGE_BEFORE.search(before, len(before) - 3))
        or (starts_low and text.whole.startswith(". ", stop) and before[-1:] in "\n")  # A heading.
    )
    if is_doubtful and not (_ADDRESS_BEFORE.search(before) or _ADDRESS_AFTER.match(text.whole, stop)):
        return None
    return _Found(start, stop, "<IP_ADDRESS>")


def _find_ipv6(text: _Text, start: int) -> _Found | None:
    found = _IPV6.match(text.whole, start)
    if not found or _IPV6_GROUP_BEFORE.search(text.before(start)[-6:]):
        return None
    for spelled in (found[0], found[0].rpartition(":")[0]):  # A colon may follow, with a port or a word.
        try:
            address = int(ipaddress.IPv6Address(spelled))
        except ValueError:
            continue
        return _Found(start, start + len(spelled), "<IP_ADDRESS>") if _is_public(address) else None
    return None


# Phone numbers

_COUNTRIES = {  # Calling codes, by the fewest and the most digits that follow them.
    (10, 10): "1(?=[2-9]|123) 7 52 57 58 90 91 92",
    (9, 9): "27 33 34 40 41 48 51 56 94 212 233 254 255 256 351 380 420 421 966",
    (8, 8): "45 47 65 216 852 853 965 968 973 974",
    (9, 10): "30 31 44 61 63 81 84 93 98 880",
    (10, 11): "54 55",
    (9, 11): "39 86",
    (8, 10): "20 32 36 46 53 60 64 66 82 95 234 353 886 971 972",
    (7, 12): "43 49 62 358",
    (7, 10): r"21[138] 2[2-69]\d 35\d 37[0-8] 38[1-9] 423 5[09]\d 6[78]\d 69[0-2] 800 85[056] 9[67][0-7] 99[2-8]",
}
_COUNTRY = re.compile("|".join(f"({_any_of(codes)})" for codes in _COUNTRIES.values()))
_LENGTHS = list(_COUNTRIES)
_SPACE = "(?: |\xa0|\u202f|%20)"
_DASH = "(?:-|‑|–)"
_GAP = rf"(?:{_SPACE}|{_DASH}|\.)"
_PLUS = r"(?:\+ ?|%2B|＋)"
_CUE_WORDS = _any_of(
    """tel tlf tél téléphone teléfono telefon[eo]? telefoon telefonnummer rufnummer (?:tele|cell|home|work|mobile)?phone
    (?:tele)?fax whatsapp hotline celular"""
)
# These often stand before other numbers.
_WEAK_CUE_WORDS = _any_of(r"call cell mobile? mob handy contact (?:text|reach)\s(?:me|us)")
_UNBOUNDED_CUE_WORDS = _any_of("[a-hj-z]Phone (?:Т|т)ел(?:ефон)? 電話 电话 手机 手機 携帯 传真 전화 โทร")
_AFTER_CUE = (
    r"(?:番号|号码|號碼|号|번호|[ _-]?(?i:number|no|nr)| me| us)?(?: is| at| on)?"
    rf"""(?:[\s\\"'.:=#>]|：|は|是|{_SPACE}){{0,6}}"""
)
_CUE = re.compile(
    rf"(?:(?i:{_CUE_WORDS})|{_UNBOUNDED_CUE_WORDS}|(?P<weak>(?i:{_WEAK_CUE_WORDS}))){_AFTER_CUE}(?=[(+%＋0-9])"
)
_SPACED_AMERICAN = r"[2-9]\d\d \d{3} \d{4}"
_NATIONAL_SHAPES = [
    rf"(?:1-)?(?:[2-9]\d\d|123){_DASH}\d{{3}}{_DASH}\d{{4}}|{_SPACED_AMERICAN}",  # North America
    r"(?:1\.)?[2-9]\d\d\.\d{3}\.\d{4}|1 8\d\d \d{3} \d{4}|1[ -]?\(\d{3}\) ?\d{3}[ -]\d{4}",
    rf"0[1-9](?:(?:{_SPACE}\d\d){{4}}|(?:\.\d\d){{4}}|(?:-\d\d){{4}})",  # France
    r"0[1-9]\d{0,3}(?:-\d{2,4}-\d{3,4}| \d{3,4} \d{3,4})",  # Japan, Britain, China, Australia
    r"0[1-9]\d{1,3}(?:[ /-]| [/-] )(?:\d{5,8}(?:-\d{1,3})?|\d{2,4}(?: \d{2,4}){1,3})",  # Germany, Britain, India
    r"1[3-9]\d(?:-\d{4}-| \d{4} )\d{4}",  # China's mobiles
    r"0?[6-9]\d{4}[ -]\d{5}",  # India's mobiles
    r"8 ?\(\d{3}\) ?\d{3}-\d\d-\d\d",  # Russia
]
_BRACKETED_SHAPES = [
    rf"\(\d{{3}}\){_GAP}?\d{{3}}{_GAP}\d{{4}}",  # North America
    r"\(0[1-9]\d{0,3}\) ?\d{2,8}(?:[ -]\d{2,4}){0,3}",
    r"\([1-9]\d\) ?9?\d{4}-\d{4}",  # Brazil
]
_FULL_WIDTH_SHAPE = "０[０-９]{1,3}(?:－|ー|−|‐)[０-９]{2,4}(?:－|ー|−|‐)[０-９]{3,4}"
_NATIONAL = re.compile(rf"(?:{'|'.join([*_NATIONAL_SHAPES, *_BRACKETED_SHAPES, _FULL_WIDTH_SHAPE])})(?!\d)")
_GROUPS = re.compile(rf"\(?{_PLUS}?\(?[0-9]{{1,15}}+(?:(?:\)?(?:{_GAP}|/)?\(?|\)? [/-] )[0-9]{{1,12}}+){{0,8}}")
_BRACKETED = re.compile(rf"\({_PLUS}?[0-9]{{1,5}}\)")
_DIGITS = re.compile(r"(?<!%)(?<!%2)\d+")
_YEAR = r"(?:1[89]|20)\d\d"
_DATE = re.compile(
    rf"[(+]?(?:{_YEAR}([./-])[01]?\d\1[0-3]?\d|[0-3]?\d([./-])[0-3]?\d\2{_YEAR}|{_YEAR} ?[–/-] ?{_YEAR})(?![.-]?\d)"
)
_DECIMAL = re.compile(r"\d+\.\d{4}|[^.]*\.[^.]*\Z")
_THOUSANDS = re.compile(rf"\d{{1,3}}(?:{_GAP}\d{{3}})+")
_NOT_A_PHONE_AFTER = re.compile(r"(?!x[0-9]|ext)[A-Za-z_]|[.-][0-9]|:[0-9]{2}| ?(?:%(?![0-9])|[€£¥]|EUR|USD)")
_NOT_A_PHONE_BEFORE = re.compile(
    r"(?:[0-9][.:]|[0-9A-Za-z]-|[$€£¥#+]|\b(?:is[bs]n(?:-1[03])?|doi|sku|id|version|invoice|serial"
    r"|(?:order|part|account|tracking|serial|invoice) (?:no|number))[ .:#]{0,3})\Z",
    re.IGNORECASE,
)
_IN_SENTENCE = re.compile(r"(?:\b[a-z]{2,}|>,?) \Z")
_NUMBER_BEFORE = re.compile(r"(?<![\w.:/-])(?:[0-9]+|[0-9a-fA-F]{2}|[0-9a-f]{4,}:)[ \t]+\Z")
_NUMBER_AFTER = re.compile(r"[ \t]+(?:[0-9]+|[0-9][a-fA-F]|[a-fA-F][0-9]|ff|FF)(?![\w/:-]| [^\W\d]{3})")
_PHONE_TRIGGER = "|".join(
    [
        rf"\(?{_PLUS}\(?[1-9](?:(?:{_GAP}|[()/]){{0,3}}\d){{7}}",
        rf"{_START}(?:{'|'.join(_NATIONAL_SHAPES)}|00[1-9]\d?\d?[ -]\d(?:[ -]?\d){{6}}\d*)(?:\b|x\d)",
        *_BRACKETED_SHAPES,
        _FULL_WIDTH_SHAPE,
        rf"(?:{_START}(?i:{_CUE_WORDS}|{_WEAK_CUE_WORDS})|{_UNBOUNDED_CUE_WORDS}){_AFTER_CUE}"
        rf"\(?{_PLUS}?\(?\d(?:(?:{_GAP}|[()/]){{0,3}}\d){{6}}",
    ]
)
# Every trigger holds seven digits that are close together. This takes a tenth of the time to compile.
_PHONE_HINT = rf"(?:{_START}|%2B|[A-Za-z]{{2}})\d(?:(?:{_GAP}|[()/]){{0,3}}\d){{6}}|０[０-９]"


def _find_phone(text: _Text, start: int) -> _Found | None:
    cue = _CUE.match(text.whole, start)
    start = cue.end() if cue else start
    if text.whole[start] == "(" and not _BRACKETED.match(text.whole, start):
        start += 1
    found = _GROUPS.match(text.whole, start)
    if _DATE.match(text.whole, start):
        return None
    groups = list(_DIGITS.finditer(text.whole, start, found.end())) if found else []
    if cue and not cue[0].startswith("PHONE>"):
        stop = _end_of_cued(text, start, groups, is_weak=bool(cue["weak"]))
        if stop and cue[0].rstrip().endswith('":') and re.fullmatch(r"[0-9.]+", text.whole[start:stop]):
            return _Found(start, stop, "null")  # A stand-in without quotes would not be valid JSON.
    elif text.whole.startswith(("+", "(+", "%2B", "(%2B", "＋", "00"), start):
        stop = _end_of_international(text.whole, groups)
        stop = stop if stop and not _is_quantity(text, start, stop) else None
    else:
        stop = _end_of_national(text, start)
    return _Found(start, stop, "<PHONE>") if stop else None


def _longest(text: str, groups: list[re.Match[str]], fewest: int, most: int) -> int | None:
    """Give the end of the last group at which a number has so many digits and can end."""
    counts = itertools.accumulate(len(group[0]) for group in groups)
    stops = (group.end() for group, count in zip(groups, counts, strict=True) if fewest <= count <= most)
    return max((stop for stop in stops if not _NOT_A_PHONE_AFTER.match(text, stop)), default=None)


def _end_of_international(text: str, groups: list[re.Match[str]]) -> int | None:
    digits = "".join(group[0] for group in groups)
    country = _COUNTRY.match(digits, 2 if digits.startswith("00") else 0)
    if not country or country.end() > len(groups[0][0]) or digits.startswith("00", country.end()):
        return None
    fewest, most = _LENGTHS[(country.lastindex or 0) - 1]
    # Some write the 0 that is dialed only within the country. Italy's numbers keep theirs.
    prefix = country.end() + (digits.startswith("0", country.end()) and country[0] != "39")
    return _longest(text, groups, prefix + fewest, prefix + most)


def _is_quantity(text: _Text, start: int, stop: int) -> bool:
    """Tell a signed number, a term of a sum or a row of a table from an international number."""
    spelled, before = text.whole[start:stop], text.before(start)
    number = spelled.lstrip("(+＋ ")
    if before[-1:].isascii() and before[-1:].isalnum():
        return True
    if spelled.startswith("00"):
        return bool(_NOT_A_PHONE_BEFORE.search(before) or _is_in_table(text, start, stop))
    if _THOUSANDS.fullmatch(number):
        country = _COUNTRY.match(number)
        return not country or number[country.end()].isdigit() or number.endswith("000") or "." in number
    return bool(_DECIMAL.match(number)) or (spelled.startswith("+ ") and number.isdigit())


def _is_in_table(text: _Text, start: int, stop: int) -> bool:
    if _NUMBER_BEFORE.search(text.before(start)[-20:]):
        return True
    return bool(_NUMBER_AFTER.match(text.whole, stop)) and not _NATIONAL.match(text.whole, stop + 1)


def _end_of_national(text: _Text, start: int) -> int | None:
    found = _NATIONAL.match(text.whole, start)
    if not found or _NOT_A_PHONE_AFTER.match(text.whole, found.end()):
        return None
    spelled, groups, before = found[0], _DIGITS.findall(found[0]), text.before(start)[-24:]
    if not 10 - ("(" in spelled) <= sum(map(len, groups)) <= 13 or _NOT_A_PHONE_BEFORE.search(before):
        return None
    if "(" in spelled:
        is_other = spelled[0] == "(" and before[-1:].isascii() and before[-1:].isalpha()  # A function's argument.
    elif "." in spelled:
        is_other = text.is_drawing(start, found.end())
    elif re.fullmatch(_SPACED_AMERICAN, spelled):  # Any three numbers look so, and sizes are round.
        is_round = all(int(group) % 8 == 0 for group in groups) or all(group.endswith("0") for group in groups)
        is_other = is_round or not _IN_SENTENCE.search(before) or _is_in_table(text, start, found.end())
    else:
        is_other = spelled.replace(" ", "").isdigit() and _is_in_table(text, start, found.end())
    return None if is_other or _is_other_series(groups) else found.end()


def _is_other_series(groups: list[str]) -> bool:
    """Tell a count, some bytes or bits, or a range from the groups of a phone number."""
    values = list(map(int, groups))
    if len(values) == 2:
        return len(groups[0]) == 5 and groups[0][0] != "0" and (values[0] <= values[1] or values[0] % 100 == 0)
    steps = {second - first for first, second in itertools.pairwise(values)}
    return (
        (len(steps) == 1 and max(steps) <= 16)
        or (len(values) == 5 and (values.count(0) > 1 or max(values) <= 12))
        or set("".join(groups)) <= {"0", "1"}
        or list(map(len, groups)) == [4, 4, 4]
    )


def _end_of_cued(text: _Text, start: int, groups: list[re.Match[str]], is_weak: bool) -> int | None:
    """After a cue any 7 to 15 digits are a phone number. A known shape says best where it ends."""
    whole = text.whole
    if not groups or _IPV4.match(whole, start):
        return None
    if whole.startswith(("+", "(+", "%2B", "＋", "00"), start) and (stop := _end_of_international(whole, groups)):
        return stop
    if (national := _NATIONAL.match(whole, start)) and not _NOT_A_PHONE_AFTER.match(whole, national.end()):
        return national.end()
    stop = _longest(whole, groups, 7, 15)
    spelled = whole[start:stop]
    if not stop or spelled.startswith("000") or spelled.endswith("000 000"):
        return None
    if is_weak and not re.fullmatch(r"\d{3}-\d{4}", spelled):
        count = sum(map(str.isdigit, spelled))
        is_time = spelled.startswith("1") and count == 10  # In seconds since 1970.
        return stop if 10 <= count <= 12 and len(groups) <= 6 and spelled.count(".") != 1 and not is_time else None
    return stop


# The batch


class _Kind(NamedTuple):
    hint: str  # Chooses the lines that are read at all. It is found in each trigger.
    trigger: str
    find: Callable[[_Text, int], _Found | None]  # Takes the place at which a trigger starts.


@functools.cache
def _for_bytes(pattern: str) -> str:
    """Spell a pattern's other characters as their UTF-8, since RE2 reads the texts as bytes."""
    pattern = pattern.replace("[０-９]", r"(?:\xef\xbc[\x90-\x99])")
    return "".join(chr(byte) if byte < 128 else f"\\x{byte:x}" for byte in pattern.encode())


_KINDS = {  # In the order of their replacement: a key may hold what looks like an email, and an email a phone number.
    "secret": _Kind(_SECRET_TRIGGER, _SECRET_TRIGGER, _find_secret),
    "email": _Kind(_EMAIL_TRIGGER, _EMAIL_TRIGGER, _find_email),
    "ip": _Kind(_IP_TRIGGER, _IP_TRIGGER, _find_ip),
    "phone": _Kind(_PHONE_HINT, _PHONE_TRIGGER, _find_phone),
}


def masked(texts: list[str], kinds: Sequence[str]) -> tuple[list[str], dict[str, list[int]]]:
    """Give the texts with stand-ins for these kinds, and for each kind the count of replacements in each text."""
    if unknown := sorted(set(kinds) - set(_KINDS)):
        raise ValueError(f"{unknown[0]!r} is none of {', '.join(_KINDS)}.")
    chosen = [kind for kind in _KINDS if kind in kinds]
    results, counts = list(texts), {kind: [0] * len(texts) for kind in kinds}
    if not chosen:
        return results, counts
    hint = "|".join(_KINDS[kind].hint for kind in chosen)
    cut = {number: _cut_at_lines(marked) for number, marked in _marked(texts, hint)}
    owners = [number for number, pieces in cut.items() for _ in pieces[1::2]]
    passages = [piece for pieces in cut.values() for piece in pieces[1::2]]
    changed = set()
    for (passage, kind), count in _mask_passages(passages, chosen).items():
        counts[kind][owners[passage]] += count
        changed.add(owners[passage])
    remaining = iter(passages)
    for number, pieces in cut.items():
        pieces[1::2] = itertools.islice(remaining, len(pieces) // 2)
        if number in changed:
            results[number] = "".join(pieces)
    return results, counts


def _marked(texts: list[str], trigger: str) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the UTF-8 of each text that has a trigger, with a mark before each trigger."""
    data = pa.array([text.encode("utf-8", "surrogatepass") for text in texts], pa.large_binary())
    marked = pc.replace_substring_regex(data, _for_bytes(trigger), _MARK + rb"\0")
    numbers = pc.indices_nonzero(pc.not_equal(pc.binary_length(marked), pc.binary_length(data)))
    return zip(numbers.to_pylist(), marked.take(numbers).to_pylist(), strict=True)


def _cut_at_lines(marked: bytes) -> list[str]:
    """Cut a text so that each second piece has the lines around some triggers. No other piece is read again."""
    borders, mark, margin = [0], marked.find(_MARK), 4 * _CONTEXT
    while mark >= 0:
        start = marked.rfind(b"\n", borders[-1], max(mark - margin, 0))
        stop = marked.find(b"\n", mark + margin)
        if stop < 0 or marked.find(_MARK + b"-----", mark, stop) >= 0:  # A private key has any number of lines.
            stop = len(marked)
        if start < 0 and len(borders) > 1:
            borders[-1] = stop
        else:
            borders += [max(start, 0), stop]
        mark = marked.find(_MARK, stop - margin + 1) if stop < len(marked) else -1
    pieces = (marked[start:stop] for start, stop in itertools.pairwise([*borders, len(marked)]))
    return [piece.replace(_MARK, b"").decode("utf-8", "surrogatepass") for piece in pieces]


def _mask_passages(passages: list[str], kinds: list[str]) -> Counter[tuple[int, str]]:
    """Mask in place until nothing changes, since a replacement may free what stood next to it."""
    counts: Counter[tuple[int, str]] = Counter()
    pending = {kind: set(range(len(passages))) for kind in kinds}
    refused: dict[str, set[int]] = {kind: set() for kind in kinds}  # The passages with a trigger that was left alone.
    for kind in kinds * _MOST_ROUNDS:
        numbers, pending[kind] = sorted(pending[kind]), set()
        for place, marked in _marked([passages[number] for number in numbers], _KINDS[kind].trigger) if numbers else ():
            number, text = numbers[place], _replaced(marked, _KINDS[kind])
            if len(text.pieces) < marked.count(_MARK):
                refused[kind].add(number)
            if text.pieces:
                passages[number] = "".join([*text.pieces, text.whole[text.done :]])
                counts[number, kind] += len(text.pieces)
                for other in kinds:
                    if text.may_have_new_triggers or number in refused[other]:
                        pending[other].add(number)
    return counts


def _replaced(marked: bytes, kind: _Kind) -> _Text:
    pieces = [piece.decode("utf-8", "surrogatepass") for piece in marked.split(_MARK)]
    text = _Text("".join(pieces))
    for start in itertools.accumulate(map(len, pieces[:-1])):
        if opening := _OPENING.match(text.whole, start):
            start = opening.end()
        if start >= text.done and (found := kind.find(text, start)):
            text.replace(found)
    return text
