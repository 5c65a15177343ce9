"""Email addresses, in any script and also as URLs and JSON escape them."""

import re

from pipelines.curate.personal_data.masked_text import Found, MaskedText, any_of

# Scripts with no space between a word and an address: Thai, Lao, Tibetan, Burmese, Khmer, Korean, Japanese, Chinese.
_UNSPACED = (
    r"\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u3005-\u3007\u3040-\u30fa\u30fc-\u9fff\uac00-\ud7af\uf900-\ufaff"
    r"\uff10-\uff19\uff21-\uff3a\uff41-\uff5a\uff66-\uffdc\U00020000-\U0003ffff"
)
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0981-\u0dff])"  # `\w` lacks accents and vowel signs.
_ESCAPED_LETTER = r"\\{1,4}u0(?:0[c-fC-F]|[1-4][0-9a-fA-F])[0-9a-fA-F]|%(?:C[3-9A-F]|D[0-9])%[89AB][0-9A-F]"
_AT = r"(?:@|%40|%2540|＠|\\u0040|&#0?64;)"
_COMMON_TOP = any_of("com org net edu gov mil int info biz name dev app")
_UNSPACED_TOP = any_of("中国 中國 公司 网络 香港 台灣 台湾 日本 コム みんな 한국 ไทย 测试 テスト 广告")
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
EMAIL_TRIGGER = rf"{_AT}(?:[A-Za-z0-9\x80-\xee-]|\\+u0[0-4]\w[1-9a-fA-F]|%[89A-D])+\."


def find_email(text: MaskedText, start: int) -> Found | None:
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
    return Found(first, domain.end(), "<EMAIL>")
