"""One code for each language, however a user, a model or a file's name spells it."""

import functools
import re

UNKNOWN = "und"

_TAG = re.compile(
    r"(?P<language>[a-z]{2,3})(?:-(?P<member>[a-z]{3}))?(?:-(?P<script>[a-z]{4}))?"
    r"(?:-(?:[a-z]{2}|[0-9]{3})(?:-[a-z0-9]{4,8})?)?"
)
_NO_LANGUAGE = re.compile(r"und|mul|mis|zxx|q[a-t][a-z]")
# Where the Unicode locale data would merge two languages that models tell apart, or prefers a longer code.
_EXCEPTIONS = {
    **dict.fromkeys(["no", "nor", "nb", "nob"], "no"),
    **dict.fromkeys(["tl", "tgl", "fil"], "tl"),
    **dict.fromkeys(["sh", "hbs"], "sh"),
    **dict.fromkeys(["tw", "twi"], "tw"),
    **dict.fromkeys(["bh", "bih"], "bho"),  # Wikipedia's "Bihari" is Bhojpuri.
    "eml": "egl",  # Wikipedia still has the code that ISO has retired.
    "cnr": "cnr",
    "fat": "fat",
    "prs": "prs",
    "swc": "swc",
    "tok": "tok",  # Toki Pona is newer than the list of valid codes.
}


@functools.lru_cache(maxsize=8192)
def language_code(name: str) -> str | None:
    """Give a language's ISO 639-1 code, or its ISO 639-3 code where it has none, or None if `name` is no language.

    Script and region are ignored. The standard form of a macrolanguage has that one's code: `cmn` is `zh`.
    """
    from langcodes import data_dicts as known

    spelled = name.strip().lower().removeprefix("__label__").replace("_", "-")
    tag = _TAG.fullmatch(spelled)
    if not tag or (tag["script"] and tag["script"].title() not in known.ALL_SCRIPTS):
        return None
    code = tag["language"]
    if tag["member"]:
        if known.MACROLANGUAGES.get(tag["member"]) != code:
            return None
        code = tag["member"]
    if code not in _EXCEPTIONS:
        code = known.LANGUAGE_REPLACEMENTS.get(code, code).partition("-")[0]
    if code in _EXCEPTIONS:
        return _EXCEPTIONS[code]
    if _NO_LANGUAGE.fullmatch(code) or not known.VALIDITY.fullmatch(code):
        return None
    macrolanguage = known.NORMALIZED_MACROLANGUAGES.get(code, code)
    return macrolanguage if len(macrolanguage) == 2 else code
