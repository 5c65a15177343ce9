"""Phone numbers, told from dates, amounts and rows of tables."""

import itertools
import re

from pipelines.curate.personal_data.addresses import IPV4
from pipelines.curate.personal_data.masked_text import WORD_START, Found, MaskedText, any_of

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
_COUNTRY = re.compile("|".join(f"({any_of(codes)})" for codes in _COUNTRIES.values()))
_LENGTHS = list(_COUNTRIES)
_SPACE = "(?: |\xa0|\u202f|%20)"
_DASH = "(?:-|‑|–)"
_GAP = rf"(?:{_SPACE}|{_DASH}|\.)"
_PLUS = r"(?:\+ ?|%2B|＋)"
_CUE_WORDS = any_of(
    """tel tlf tél téléphone teléfono telefon[eo]? telefoon telefonnummer rufnummer (?:tele|cell|home|work|mobile)?phone
    (?:tele)?fax whatsapp hotline celular"""
)
# These often stand before other numbers.
_WEAK_CUE_WORDS = any_of(r"call cell mobile? mob handy contact (?:text|reach)\s(?:me|us)")
_UNBOUNDED_CUE_WORDS = any_of("[a-hj-z]Phone (?:Т|т)ел(?:ефон)? 電話 电话 手机 手機 携帯 传真 전화 โทร")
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
PHONE_TRIGGER = "|".join(
    [
        rf"\(?{_PLUS}\(?[1-9](?:(?:{_GAP}|[()/]){{0,3}}\d){{7}}",
        rf"{WORD_START}(?:{'|'.join(_NATIONAL_SHAPES)}|00[1-9]\d?\d?[ -]\d(?:[ -]?\d){{6}}\d*)(?:\b|x\d)",
        *_BRACKETED_SHAPES,
        _FULL_WIDTH_SHAPE,
        rf"(?:{WORD_START}(?i:{_CUE_WORDS}|{_WEAK_CUE_WORDS})|{_UNBOUNDED_CUE_WORDS}){_AFTER_CUE}"
        rf"\(?{_PLUS}?\(?\d(?:(?:{_GAP}|[()/]){{0,3}}\d){{6}}",
    ]
)
# Every trigger holds seven digits that are close together. This takes a tenth of the time to compile.
PHONE_HINT = rf"(?:{WORD_START}|%2B|[A-Za-z]{{2}})\d(?:(?:{_GAP}|[()/]){{0,3}}\d){{6}}|０[０-９]"


def find_phone(text: MaskedText, start: int) -> Found | None:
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
            return Found(start, stop, "null")  # A stand-in without quotes would not be valid JSON.
    elif text.whole.startswith(("+", "(+", "%2B", "(%2B", "＋", "00"), start):
        stop = _end_of_international(text.whole, groups)
        stop = stop if stop and not _is_quantity(text, start, stop) else None
    else:
        stop = _end_of_national(text, start)
    return Found(start, stop, "<PHONE>") if stop else None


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


def _is_quantity(text: MaskedText, start: int, stop: int) -> bool:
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


def _is_in_table(text: MaskedText, start: int, stop: int) -> bool:
    if _NUMBER_BEFORE.search(text.before(start)[-20:]):
        return True
    return bool(_NUMBER_AFTER.match(text.whole, stop)) and not _NATIONAL.match(text.whole, stop + 1)


def _end_of_national(text: MaskedText, start: int) -> int | None:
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


def _end_of_cued(text: MaskedText, start: int, groups: list[re.Match[str]], is_weak: bool) -> int | None:
    """After a cue any 7 to 15 digits are a phone number. A known shape says best where it ends."""
    whole = text.whole
    if not groups or IPV4.match(whole, start):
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
