"""A condition of `--where`: FIELD OP VALUE. It is parsed, and never run as code."""

import re
from typing import Any

import msgspec

from schemas.errors import SettingsError
from schemas.stored import Frozen

ORDERINGS = ("<", "<=", ">", ">=")
_CONDITION = re.compile(
    r"""(?P<field>"[^"]+"|[^\s"'<>=!()]+)
    (?:\s*(?P<sign>==|!=|<=|>=|=|<|>)(?![<>=!])\s*|\s+(?P<word>(?:not\s+)?(?:in|contains))\s+)
    (?P<value>.+)""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
_SCALAR = r""""(?:[^"\\]|\\.)*"|'[^']*'|[^\s"'\[\](),]+"""
_SCALARS = re.compile(rf"(?:{_SCALAR})(?:\s*,\s*(?:{_SCALAR}))*")
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9]\d{0,30})(?:\.\d*)?|\.\d+)(?:e[-+]?\d{1,2})?", re.IGNORECASE)
_WORDS = {"true": True, "false": False, "null": None}


class Condition(Frozen, frozen=True, kw_only=True):
    """`value` is text, a number, true, false or null, and for `in` and `not in` a list of those."""

    field: str
    operator: str
    value: Any


def parse_condition(text: str) -> Condition:
    try:
        return _parsed(text.encode().decode().strip())  # The manifest can hold only UTF-8.
    except ValueError as error:
        raise SettingsError(
            f"--where cannot be {text!r}: {error}. Write FIELD OP VALUE, as in 'score >= 3' or 'lang in [en, de]'. "
            "OP is ==, !=, <, <=, >, >=, in, not in, contains or not contains. Repeat --where for several conditions."
        ) from None


def _parsed(text: str) -> Condition:
    match = _CONDITION.fullmatch(text)
    if match is None:
        raise ValueError("it is not a field, an operator and a value")
    operator = " ".join((match["sign"] or match["word"]).lower().split())
    value: Any
    if operator in ("in", "not in"):
        value = _listed(match["value"])
    elif re.fullmatch(_SCALAR, match["value"]):
        value = _scalar(match["value"])
    else:
        raise ValueError("its value is not one number or word, nor text in quotes")
    if operator in ORDERINGS and (value is None or isinstance(value, bool)):
        raise ValueError(f"{operator} needs a number or text")
    return Condition(field=match["field"].strip('"'), operator="==" if operator == "=" else operator, value=value)


def _listed(text: str) -> list[Any]:
    if text[0] + text[-1] in ("[]", "()"):
        text = text[1:-1].strip()
    if not _SCALARS.fullmatch(text):
        raise ValueError("its value is not a list")
    return [_scalar(item) for item in re.findall(_SCALAR, text)]


def _scalar(text: str) -> Any:
    if text.startswith('"'):
        return msgspec.json.decode(text)
    if text.startswith("'"):
        return text[1:-1]
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return _WORDS.get(text.lower(), text)
