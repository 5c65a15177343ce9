"""Replaces emails, public IP addresses, phone numbers and keys with fixed stand-ins.

Each kind has a trigger, which RE2 finds in a whole batch, and a function that looks at the text around one trigger
and says what to replace. RE2 is fast and linear, but cannot look at a match's surroundings; Python's `re` can.
Time stays linear since a function reads a bounded stretch of text, or else only what its trigger has passed over.
"""

import bisect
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
_MOST_ROUNDS = 8
_MARK = b"\xff"  # No UTF-8 has this byte.
# JSON's "\n" and a URL's "%20" end in a letter or a digit, and yet a word starts after them.
_ESCAPE = r"\\[nrt]|\\u[0-9a-fA-F]{4}|%[0-7][0-9A-F]"
_START = rf"(?:\b|{_ESCAPE})"
_LEADING_ESCAPE = re.compile(_ESCAPE)
_LAST_ESCAPE = re.compile(rf"(?:{_ESCAPE})\Z")


class _Found(NamedTuple):
    start: int
    stop: int
    stand_in: str


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


def _before(text: str, start: int, floor: int) -> str:
    """Give what stands before a place, back to the last replacement at most, with an escape at its end as a space."""
    before = text[max(floor, start - _CONTEXT) : start]
    if floor and start - floor < _CONTEXT:
        before = ">" + before
    if escape := _LAST_ESCAPE.search(before, len(before) - 6):
        return before[: escape.start()] + ("\n" if escape[0] == r"\n" else " ")
    return before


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
_URL_PASSWORD = r""":(?://|\\/\\/)[^\x00-\x20/:"<>\\]*:([^\x00-\x20/"<>\\@]+)@"""
_URL_LOGIN = re.compile(r""":(?://|\\/\\/)[^\x00-\x20/:"<>\\]*+:([^\x00-\x20/"<>\\]{1,512})@(?=[\w\[<${%])""")
_PLACEHOLDER = re.compile(r"\$\w+|.*[{\[].*[}\]]|\$\(.*|%(?:\(\w+\))?s|[*x.]+|pass(?:w(?:or)?d)?|\d+[,;?#'].*", re.I)
_PEM_HEAD = r"-----BEGIN (?:[A-Z0-9]{2,9} )?PRIVATE KEY(?: BLOCK)?-----"
# Between two lines of a key may be escapes, the quotes and plus signs of a program's strings, or a comment's marks.
_PEM_BREAK = r"""(?:[\s"',>#*]|\\{1,4}[nr"]|\\(?=\r?\n)|<br ?/?>|\+(?=[\s"'])){0,80}+"""
_PEM_FIELD = r"(?:Proc-Type|DEK-Info|Version|Comment): [\w ,./()-]{1,80}+"
_BASE64 = r"(?:[A-Za-z0-9+/=]|\\{1,3}/|\\u00(?:2[bB]|3[dD]))"
_PEM_START = re.compile(rf"{_PEM_HEAD}(?:{_PEM_BREAK}{_PEM_FIELD}){{0,4}}+")
_PEM_LINE = re.compile(rf"{_PEM_BREAK}((?:{_BASE64}|\.\.\.)++)")
_PEM_END = re.compile(rf"{_PEM_BREAK}{_PEM_HEAD.replace('BEGIN', 'END')}")
_SECRET_TRIGGER = "|".join(
    [rf"{_START}(?:{'|'.join(_TOKENS)})[\w-]{{8}}(?:\w|-\w)*", *_NAMED_KEYS, _URL_PASSWORD, _PEM_HEAD]
)


def _find_secret(text: str, start: int, floor: int) -> _Found | None:
    if token := _TOKEN.match(text, start):
        return _Found(start, token.end(), "<SECRET>")
    if named := _NAMED_KEY.match(text, start):
        return _Found(*named.span(named.lastindex or 0), "<SECRET>")
    if login := _URL_LOGIN.match(text, start):
        return None if _PLACEHOLDER.fullmatch(login[1]) else _Found(*login.span(1), "<SECRET>")
    if (head := _PEM_START.match(text, start)) and (stop := _end_of_private_key(text, head.end())):
        return _Found(start, stop, "<SECRET>")
    return None


def _end_of_private_key(text: str, position: int) -> int | None:
    """Find the end of a key's last line. Code that only names the first line, with no key after it, has none."""
    stop, short_lines = None, 0
    while short_lines <= 2 and (line := _PEM_LINE.match(text, position)):
        position = line.end()
        if len(line[1]) >= 16 and not short_lines:
            stop = position
        else:
            short_lines += 1
            if short_lines == 1 and line[0].startswith(("\n", "\r", "\\n")) and text[position : position + 1] in '"':
                stop = position  # The text, or a string in it, is cut short in this line.
        if (end := _PEM_END.match(text, position)) and (stop or line[1].isalnum()):
            return end.end()
    return stop


# Emails

# Scripts that put no space between a word and an address: Thai, Lao, Tibetan, Burmese, Khmer, Korean, Japanese, Chinese.
_UNSPACED = r"\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\uf900-\ufaff\uff10-\uffdc"
_UNSPACED += r"\U00020000-\U0003ffff"
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0981-\u0dff])"  # `\w` lacks accents and vowel signs.
_ESCAPED_LETTER = r"\\u0(?:0[c-fC-F]|[1-4][0-9a-fA-F])[0-9a-fA-F]|%[CD][0-9A-F]%[89AB][0-9A-F]"
_LABEL = rf"(?:[A-Za-z0-9-]++|{_LETTER}|{_ESCAPED_LETTER}){{1,63}}+"
_UNSPACED_TOP = _any_of("中国 中國 公司 网络 香港 台灣 台湾 日本 コム みんな 한국 ไทย 测试 テスト 广告")
_DOMAIN = re.compile(
    rf"(?:@|%40|＠|\\u0040)((?:{_LABEL}\.){{1,8}}"
    rf"(?:xn--[a-z0-9-]{{2,59}}+|[a-z]{{2,24}}+(?![0-9_])|[A-Za-z]{{2,24}}+(?![0-9_])|(?:(?![!-~]){_LETTER}){{2,24}}+)"
    rf"|(?:[\w{_UNSPACED}-]{{1,20}}+\.){{1,3}}(?:{_UNSPACED_TOP}|(?:com|net|org|cn|jp|kr|tw|th)(?![a-z])))"
)
_NAME_BACKWARDS = re.compile(rf"(?:[A-Za-z0-9_.+%\\-]++|{_LETTER}|'(?=[oOdD](?![A-Za-z0-9]))){{1,128}}+")
_UNSPACED_NAME_BACKWARDS = re.compile(rf"[{_UNSPACED}]{{1,8}}+")
# The last thing in such a name that cannot be part of one: an escape that is no letter, two dots, a lone backslash.
_NAME_BREAK = re.compile(
    rf"(?P<letter>{_ESCAPED_LETTER}|%2[BbEe]|%5[Ff])|\\u[0-9a-fA-F]{{4}}|\\[\\nrtbf]?|%(?:[0-9A-Fa-f]{{2}})?|\.\.+"
)
_FILE_TYPES = "png jpg jpeg gif svg webp avif ico bmp css js mjs ts tsx jsx json html htm php txt rst xml yaml yml pdf"
_SYSTEMD_UNITS = "service socket timer target mount slice scope device path"
_ATTRIBUTES = "weight weights bias shape transpose dot conj reshape view inv mat matrix values"
_NO_TOP_DOMAINS = frozenset(f"{_FILE_TYPES} {_SYSTEMD_UNITS} {_ATTRIBUTES} conf dts dtsi log tar gz tgz".split())
_NO_DOMAINS = ("self.", "np.", "torch.")
_URL_USER = re.compile(r"(?://|\\/\\/)(?:[^\s/:]*:)?\Z")
_EMAIL_TRIGGER = r"(?:@|%40|\xef\xbc\xa0|\\u0040)(?:[A-Za-z0-9\x80-\xee-]|\\u0[0-4]\w[1-9a-fA-F]|%[89A-D])+\."


def _find_email(text: str, start: int, floor: int) -> _Found | None:
    domain = _DOMAIN.match(text, start)
    if not domain or domain[1].rpartition(".")[2].lower() in _NO_TOP_DOMAINS or domain[1].startswith(_NO_DOMAINS):
        return None
    backwards = text[max(floor, start - 128) : start][::-1]
    if not (found := _NAME_BACKWARDS.match(backwards) or _UNSPACED_NAME_BACKWARDS.match(backwards)):
        return None
    name = found[0][::-1]
    name = name[max((cut.end() for cut in _NAME_BREAK.finditer(name) if not cut["letter"]), default=0) :]
    name = name.lstrip(".+-")
    first, after = start - len(name), text[domain.end() : domain.end() + 2]
    is_call = after in ("()", "[:") or (after[:1] in ("(", "[") and len(name) <= 2 and not name.isdigit())
    if not name or name == "git" or is_call or _URL_USER.search(_before(text, first, floor)):
        return None
    return _Found(first, domain.end(), "<EMAIL>")


# IP addresses

_IPV4 = re.compile(r"(?:(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(?:\.(?=[0-9])|(?![0-9]))){4}(?<!\.)", re.ASCII)
_IPV6_START = r"2(?:00[1-3]|[468acAC][0-3][0-9a-fA-F]):[0-9a-fA-F]{1,4}:"  # The blocks that registries give out.
_IPV6 = re.compile(rf"{_IPV6_START}(?:[0-9a-fA-F]{{0,4}}:){{0,6}}[0-9a-fA-F]{{0,4}}(?:(?:\.[0-9]{{1,3}}){{3}})?")
_IP_TRIGGER = rf"{_START}(?:\d{{1,3}}\.\d{{1,3}}\.\d{{1,3}}\.\d[\d.]*|{_IPV6_START})"
# Spelled out, since what `ipaddress` calls global changes with Python's version.
_NOT_PUBLIC = """0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24
    192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 2001::/23 2001:db8::/32"""
_NOT_PUBLIC_BORDERS = [
    border
    for network in map(ipaddress.ip_network, _NOT_PUBLIC.split())
    for border in (int(network[0]), int(network[-1]) + 1)
]
_NUMBERED = _any_of(
    """v ver vers version\\w* versi[oó]n versão versione versie wersj\\w верси\\w+ rev revision release\\w* build firmware fw
    kernel linux patch update upgraded? driver sdk sections? subsections? sect? chapters? ch clauses? paragraphs? para
    items? tables? figures? fig appendix annex articles? rule step requirement spec oid ec abschnitt kapitel secci[oó]n
    seção sezione paragrafo chapitre sectie seksjon avsnitt bagian secció раздел\\w* пункт\\w*"""
)
_NOT_AN_ADDRESS_BEFORE = re.compile(
    rf"""(?:(?<![a-z]){_NUMBERED}|[a-z]version|版本号?|バージョン|버전|§)[\s\\"'_:=.(#>：]{{0,8}}(?:(?:is|to|of|number) )?\Z"""
    r"|(?:\w[=~<>!]=|[(,][<>]= ?|[\w)]\.(?<=[0-9]\.)|[~^])\Z",
    re.IGNORECASE,
)
_PRODUCT = re.compile(r"(?<![\w./-])[A-Za-z][\w-]*[/-]\Z", re.ASCII)
_ADDRESS_CUE = re.compile(
    r"(?<![a-z])(?:ip|ipv4|addr\w*|adresse|host\w*|dns|\w*server|resolver|gateway|ping|proxy|inet|route|src|dst)"
    r"(?![a-z])[^\n]{0,24}\Z|(?://|@)\Z",
    re.IGNORECASE,
)
_NOT_AN_ADDRESS_AFTER = re.compile(
    r"[A-Za-z_]|[-+~.](?:rc|alpha|beta|dev|pre|post|git|dfsg|deb|ubuntu|final|release|snapshot|tar|tgz|zip|jar|exe|el\d)"
    r"|-[0-9]{1,2}(?![0-9.])|\.[0-9]",
    re.IGNORECASE,
)
_LINE_START = re.compile(r"(?:\A|\n)[\s#*=>|-]*\Z")
_TITLE = re.compile(r"\.?[ \t\xa0]+[^\s\d#:=/(-]|\.")


def _is_public(address: int) -> bool:
    return bisect.bisect(_NOT_PUBLIC_BORDERS, address) % 2 == 0


def _find_ip(text: str, start: int, floor: int) -> _Found | None:
    found = _IPV4.match(text, start)
    if not found:
        return _find_ipv6(text, start)
    parts, stop = bytes(map(int, found[0].split("."))), found.end()
    if len(parts) != 4 or not _is_public(int.from_bytes(parts)) or _NOT_AN_ADDRESS_AFTER.match(text, stop):
        return None
    before = _before(text, start, floor)
    if _NOT_AN_ADDRESS_BEFORE.search(before):
        return None
    is_heading = parts[0] < 40 and max(parts[1:]) < 30 and _LINE_START.search(before) and _TITLE.match(text, stop)
    is_doubtful = is_heading or _PRODUCT.search(before) or not any(parts[1:]) or parts[:2] == b"\x02\x05"
    if is_doubtful and not _ADDRESS_CUE.search(before):
        return None
    return _Found(start, stop, "<IP_ADDRESS>")


def _find_ipv6(text: str, start: int) -> _Found | None:
    found = _IPV6.match(text, start)
    if not found or ((after := text[found.end() : found.end() + 1]).isascii() and after.isalnum()):
        return None
    for spelled in (found[0], found[0].rpartition(":")[0]):  # A colon, or a colon and a port, may follow.
        try:
            address = int(ipaddress.IPv6Address(spelled))
        except ValueError:
            continue
        return _Found(start, start + len(spelled), "<IP_ADDRESS>") if _is_public(address) else None
    return None


# Phone numbers

_COUNTRIES = {  # Calling codes, by the fewest and the most digits that follow them.
    (10, 10): "1 7 52 57 58 90 91 92",
    (9, 9): "27 33 34 40 41 48 51 56 94 212 233 254 255 256 351 380 420 421 966",
    (8, 8): "45 47 65 216 852 853 965 968 973 974",
    (9, 10): "30 31 44 61 63 81 84 93 98 880",
    (10, 11): "54 55",
    (9, 11): "39 86",
    (8, 10): "20 32 36 46 53 60 64 66 82 95 234 353 886 971 972",
    (7, 12): "43 49 62 358",
    (7, 10): "21[138] 2[2-6][0-9] 29[0-9] 35[0-9] 37[0-8] 38[1-9] 423 50[0-9] 59[0-9] 6[78][0-9] 69[0-2] 800 85[056]"
    " 96[0-7] 97[0-7] 99[2-8]",
}
_COUNTRY = re.compile("|".join(f"({'|'.join(codes.split())})" for codes in _COUNTRIES.values()))
_LENGTHS = list(_COUNTRIES)
_PHONE_CUE = (
    r"(?:(?:\b|_|\\n)(?i:tel|tlf|telefoon|telefon[eo]?|telefonnummer|rufnummer|handy|fax|telefax|mobil|mobile|mob|cell"
    r"|whatsapp|call|hotline|tél|téléphone|teléfono|celular)|(?i:phone)|Тел|тел|ТЕЛ|電話|电话|手机|手機|携帯|传真|전화|โทร)"
    r"(?:ефон|番号|号码|號碼|号|번호|[ _-]?(?i:number|no|nr)| (?i:me|us))?(?: (?i:is|at|on))?"
    r"""(?:[\s\\"'.:=#>]|：|は|是|\xa0){0,6}"""
)
_GAP = r"(?:[ .-]|\xa0|‑|–)"
_NATIONAL_SHAPES = [
    rf"(?:1[ -]?)?\(\d{{3}}\){_GAP}?\d{{3}}{_GAP}\d{{4}}",  # North America
    r"(?:1-)?[2-9]\d\d-\d{3}-\d{4}|(?:1\.)?[2-9]\d\d\.\d{3}\.\d{4}|1 8\d\d \d{3} \d{4}",
    r"0[1-9](?: \d\d){4}|0[1-9](?:\.\d\d){4}|0[1-9](?:-\d\d){4}|0[1-9](?:\xa0\d\d){4}",  # France
    r"0[1-9]\d{0,3}-\d{2,4}-\d{3,4}|0[1-9]\d{0,3} \d{3,4} \d{3,4}",  # Japan, Britain, China, Australia
    r"0[1-9]\d{1,3}(?:[ /-]| [/-] )(?:\d{5,8}(?:-\d{1,3})?|\d{2,4}(?: \d{2,4}){1,3})",  # Germany, Britain, India
    r"\(0[1-9]\d{0,3}\) ?\d{2,8}(?:[ -]\d{2,4}){0,3}",
    r"1[3-9]\d-\d{4}-\d{4}|1[3-9]\d \d{4} \d{4}",  # China's mobiles
    r"0?[6-9]\d{4}[ -]\d{5}",  # India's mobiles
    r"8 ?\(\d{3}\) ?\d{3}-\d\d-\d\d|\(\d\d\) ?\d{4,5}-\d{4}",  # Russia, Brazil
]
_NATIONAL = re.compile(rf"(?:{'|'.join(_NATIONAL_SHAPES)})(?![0-9])", re.ASCII)
_CUE = re.compile(_PHONE_CUE, re.ASCII)
_GROUPS = re.compile(r"\(?(?:\+ ?|%2B|＋)?\(?[0-9]{1,15}+(?:(?:\)?[ \xa0\u202f.‑–/-]?\(?|\)? [/-] )[0-9]{1,12}+){0,8}")
_DIGITS = re.compile(r"[0-9]+")
_DATE = re.compile(r"(?:19|20)\d\d([./-])[01]?\d\1[0-3]?\d(?!\d)|[0-3]?\d([./-])[0-3]?\d\2(?:19|20)\d\d(?!\d)")
_NOT_A_PHONE_AFTER = re.compile(r"(?!x[0-9]|ext)[A-Za-z_]|[.,:][0-9]{1,2}(?![0-9])|[.-]\d| ?(?:[%€$£¥]|EUR|USD)")
_NOT_A_PHONE_BEFORE = re.compile(
    r"(?:[0-9][.,:]|[0-9A-Za-z]-|[$€£¥#+_]|(?:isbn|issn|doi|order|invoice|part|serial|sku|id|version)[\w .:#-]{0,8})\Z",
    re.IGNORECASE,
)
_NUMBER_BEFORE = re.compile(r"(?<![0-9A-Za-z])(?:[0-9]+|[0-9a-fA-F]{2}):? +\Z")
_NUMBER_AFTER = re.compile(r" +(?:[0-9]+|[0-9a-f]{2}|[0-9A-F]{2})(?![0-9A-Za-z/:-])(?! [a-z]{3})")
_PHONE_TRIGGER = "|".join(
    [
        r"\(?(?:\+ ?|%2B|＋)\(?[1-9](?:(?:[ ()./-]|\xa0|\u202f|‑|–){0,3}\d){7}",
        r"\(\d{2,5}\)(?:[ .-]|\xa0)?\d\d(?:[ .-]?\d){3}",
        rf"{_START}(?:{'|'.join(shape for shape in _NATIONAL_SHAPES if not shape.startswith(chr(92)))})\b",
        rf"{_PHONE_CUE}\(?\d(?:[ ()./-]{{0,3}}\d){{6}}",
    ]
)


def _find_phone(text: str, start: int, floor: int) -> _Found | None:
    cue = _CUE.match(text, start) or _CUE.match(text, max(start - 2, 0))
    if cue and cue.end() > start:
        return _find_cued_phone(text, cue)
    if text.startswith(("+", "(+", "%2B", "(%2B", "＋"), start) or text[start - 3 : start] == "%2B":
        return _find_international_phone(text, start - 3 if text[start].isdigit() else start, floor)
    found = _NATIONAL.match(text, start)
    if not found or _NOT_A_PHONE_AFTER.match(text, found.end()) or _DATE.match(text, start):
        return None
    groups, before = _DIGITS.findall(found[0]), _before(text, start, floor)
    if not (9 if text[start] == "(" else 10) <= sum(map(len, groups)) <= 13 or _NOT_A_PHONE_BEFORE.search(before):
        return None
    if "(" not in found[0]:
        values = list(map(int, groups))
        steps = {second - first for first, second in itertools.pairwise(values)}
        is_spaced = "-" not in found[0] and "." not in found[0] and "/" not in found[0]
        is_in_table = is_spaced and (_NUMBER_BEFORE.search(before) or _NUMBER_AFTER.match(text, found.end()))
        if is_in_table and not _NATIONAL.match(text, found.end() + 1) and not before.endswith("> "):
            return None
        if steps <= {0, 1} or (len(groups) == 2 and text[start] != "0" and any(value % 100 == 0 for value in values)):
            return None
    return _Found(start, found.end(), "<PHONE>")


def _find_international_phone(text: str, start: int, floor: int) -> _Found | None:
    found = _GROUPS.match(text, start)
    if not found or start < floor:
        return None
    if text[start] == "(" and ")" not in found[0]:
        start += 1
    groups = list(_DIGITS.finditer(text, start + 3 * (text[start] == "%"), found.end()))
    digits = "".join(group[0] for group in groups)
    country = _COUNTRY.match(digits)
    if not country or _DATE.match(text, groups[0].start()) or len(groups[0][0]) < len(country[0]):
        return None
    fewest, most = _LENGTHS[(country.lastindex or 1) - 1]
    national = digits[country.end() :]
    count = -country.end() - (national[:1] == "0" and country[0] != "39")  # Some write the 0 of a call from within.
    stop = None
    for group in groups:
        count += len(group[0])
        if fewest <= count <= most and not _NOT_A_PHONE_AFTER.match(text, group.end()):
            stop = group.end()
    if stop is None or national.startswith("00") or text[start:stop].endswith("000 000"):
        return None
    spelled, before = text[start:stop], _before(text, start, floor)
    is_decimal = spelled.count(".") == 1 and not (country[0] == "1" and spelled[2] == ".")
    is_sum = spelled[1] == " " and spelled[2:].isdigit()
    is_glued = before[-1:].isascii() and before[-1:].isalnum()
    if (is_decimal or is_sum or is_glued) and not any(cue.end() == len(before) for cue in _CUE.finditer(before)):
        return None
    return _Found(start, stop, "<PHONE>")


def _find_cued_phone(text: str, cue: re.Match[str]) -> _Found | None:
    start = cue.end()
    found = _GROUPS.match(text, start)
    if not found or _DATE.match(text, start) or (_IPV4.match(text, start) and not _NATIONAL.match(text, start)):
        return None
    if text[start] == "(" and ")" not in found[0]:
        start += 1
    count, stop = 0, None
    for group in _DIGITS.finditer(text, start, found.end()):
        count += len(group[0])
        if 7 <= count <= 15 and not _NOT_A_PHONE_AFTER.match(text, group.end()):
            stop = group.end()
            if count >= 10 and not text.startswith("00", start) and not _DIGITS.match(text, stop + 1):
                break
    if stop is None:
        return None
    is_json_number = cue[0].rstrip().endswith('":') and text[start:stop].isdigit()
    return _Found(start, stop, "null" if is_json_number else "<PHONE>")


# The batch


class _Kind(NamedTuple):
    trigger: str
    find: Callable[[str, int, int], _Found | None]  # Takes a text, a trigger's start, and the last replacement's end.


def _for_bytes(pattern: str) -> str:
    """Spell a pattern's other characters as their UTF-8, since RE2 reads the texts as bytes."""
    pattern = pattern.replace(r"\xa0|", "\xa0|").replace(r"\xa0)", "\xa0)").replace(r"\xa0\d", "\xa0\\d")
    pattern = pattern.replace(r"\u202f", "\u202f")
    return "".join(chr(byte) if byte < 128 else f"\\x{byte:x}" for byte in pattern.encode())


_KINDS = {  # In the order of their replacement: a key may hold what looks like an email, and an email a phone number.
    "secret": _Kind(_SECRET_TRIGGER, _find_secret),
    "email": _Kind(_EMAIL_TRIGGER, _find_email),
    "ip": _Kind(_IP_TRIGGER, _find_ip),
    "phone": _Kind(_for_bytes(_PHONE_TRIGGER), _find_phone),
}


def masked(texts: list[str], kinds: Sequence[str]) -> tuple[list[str], dict[str, list[int]]]:
    """Give the texts with stand-ins for these kinds, and for each kind the count of replacements in each text."""
    if unknown := sorted(set(kinds) - set(_KINDS)):
        raise ValueError(f"{unknown[0]!r} is none of {', '.join(_KINDS)}.")
    chosen = [kind for kind in _KINDS if kind in kinds]
    results, counts = list(texts), {kind: [0] * len(texts) for kind in kinds}
    if not chosen:
        return results, counts
    trigger = "|".join(_KINDS[kind].trigger for kind in chosen)
    cut = {number: _cut_at_lines(marked) for number, marked in _marked(texts, trigger)}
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
    marked = pc.replace_substring_regex(data, trigger, _MARK + rb"\0")
    numbers = pc.indices_nonzero(pc.not_equal(pc.binary_length(marked), pc.binary_length(data)))
    return zip(numbers.to_pylist(), marked.take(numbers).to_pylist(), strict=True)


def _cut_at_lines(marked: bytes) -> list[str]:
    """Cut a text so that each second piece has the lines around some triggers. No other piece is read again."""
    borders = [0]
    while (mark := marked.find(_MARK, borders[-1])) >= 0:
        start = marked.rfind(b"\n", borders[-1], max(mark - 4 * _CONTEXT, 0))
        stop = -1 if marked.startswith(b"-----", mark + 1) else marked.find(b"\n", mark + 4 * _CONTEXT)
        while stop >= 0 and (mark := marked.rfind(_MARK, mark + 1, stop)) >= 0:
            has_key = marked.find(_MARK + b"-----", max(start, borders[-1], stop - 65536), stop) >= 0
            stop = -1 if has_key else marked.find(b"\n", max(stop, mark + 4 * _CONTEXT))
        stop = len(marked) if stop < 0 else stop
        if start < 0 and len(borders) > 1:
            borders[-1] = stop
        else:
            borders += [max(start, 0), stop]
    pieces = (marked[start:stop] for start, stop in itertools.pairwise([*borders, len(marked)]))
    return [piece.replace(_MARK, b"").decode("utf-8", "surrogatepass") for piece in pieces]


def _mask_passages(passages: list[str], kinds: list[str]) -> Counter[tuple[int, str]]:
    """Mask in place until nothing changes, since a replacement may free what stood next to it."""
    counts: Counter[tuple[int, str]] = Counter()
    pending = list(range(len(passages)))
    for _ in range(_MOST_ROUNDS):
        changed = set()
        for kind in kinds if pending else ():
            for place, marked in _marked([passages[number] for number in pending], _KINDS[kind].trigger):
                number = pending[place]
                passages[number], count = _replaced(marked, _KINDS[kind])
                if count:
                    counts[number, kind] += count
                    changed.add(number)
        pending = sorted(changed)
    return counts


def _replaced(marked: bytes, kind: _Kind) -> tuple[str, int]:
    pieces = [piece.decode("utf-8", "surrogatepass") for piece in marked.split(_MARK)]
    text, kept, floor = "".join(pieces), [], 0
    for start in itertools.accumulate(map(len, pieces[:-1])):
        if kind.find is not _find_email and (escape := _LEADING_ESCAPE.match(text, start)):
            start = escape.end()
        if start >= floor and (found := kind.find(text, start, floor)):
            kept += text[floor : found.start], found.stand_in
            floor = found.stop
    return "".join([*kept, text[floor:]]), len(kept) // 2
