"""A condition of `--where`: [any|all] FIELD OP VALUE [as READING]. It is parsed, and never run as code."""

import json
import re
from decimal import Decimal
from typing import Any, Literal, NamedTuple

import msgspec

from schemas.errors import SettingsError
from schemas.spellings import (
    DATE_READINGS,
    MONTHS,
    NUMBER_READINGS,
    Timestamp,
    clock_in,
    exact,
    numbers_in,
    timestamps_in,
)
from schemas.stored import Frozen

ORDERINGS = ("<", "<=", ">", ">=")
READINGS = ("text", *NUMBER_READINGS, *DATE_READINGS)
_FIELD = r"""[^\s"'<>=!()]+"""
_CONDITION = re.compile(
    rf"""(?:(?P<items>any|all)\s+)??(?P<field>"[^"]+"|{_FIELD})
    (?:\s*(?P<sign>==|!=|<=|>=|=|<|>)(?![<>=!])\s*|\s+(?P<word>(?:not\s+)?(?:in|contains))\s+)
    (?P<value>.+?)(?:\s+as\s+(?P<reading>[\w-]+))?""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
_QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'"""
_SCALAR = rf"""{_QUOTED}|[^\s"'\[\](),]+"""
_SCALARS = re.compile(rf"(?:{_SCALAR})(?:\s*,\s*(?:{_SCALAR}))*")
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9]\d{0,30})(?:\.\d*)?|\.\d+)(?:e[-+]?\d{1,2})?", re.IGNORECASE)
_WORDS = {"true": True, "false": False, "null": None}
# As likely a version or a label as a date: 1.10.12, 2023-06, 20240305.
_MAYBE_NO_DATE = re.compile(r"\d\d?([.-])\d\d?\1\d\d|\d{4}[-/]\d\d?|\d+")
_LIKE_A_NUMBER_OR_DATE = re.compile(rf"\W*(?:(?:{'|'.join(MONTHS)})\W*)?\d", re.IGNORECASE)


class Condition(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """`value` is text, a number, true, false or null, and for `in` and `not in` a list of those.

    `items` says how many of a list's must meet it, and `reading` how to read what is ambiguous.
    """

    field: str
    operator: str
    value: Any
    items: str | None = None
    reading: str | None = None

    def __str__(self) -> str:
        field = self.field if re.fullmatch(_FIELD, self.field) else f'"{self.field}"'
        value = json.dumps(self.value, ensure_ascii=False)
        return " ".join(filter(None, (self.items, field, self.operator, value, self.reading and f"as {self.reading}")))


class Operand(NamedTuple):
    """One value of a condition, as each type that it can have. A field's text is read as its `kind`."""

    kind: Literal["text", "number", "truth", "date", "time"]
    text: str
    number: int | Decimal | None = None
    truth: bool | None = None
    timestamp: Timestamp | None = None
    clock: int | None = None


class _UnclearValueError(ValueError):
    """A condition has the right form, and its value no one meaning. The message has the remedy."""


def parse_condition(text: str) -> Condition:
    try:
        condition = _parsed(text.encode().decode().strip())  # The manifest can hold only UTF-8.
        _check_reading(condition)
    except _UnclearValueError as error:
        raise SettingsError(f"--where cannot be {text!r}: {error}.") from None
    except ValueError as error:
        raise SettingsError(
            f"--where cannot be {text!r}: {error}. Write FIELD OP VALUE, as in 'score >= 3' or 'lang in [en, de]'. "
            "OP is ==, !=, <, <=, >, >=, in, not in, contains or not contains. Repeat --where for several conditions."
        ) from None
    return condition


def values_of(condition: Condition) -> list[Any]:
    return condition.value if isinstance(condition.value, list) else [condition.value]


def operands_of(condition: Condition) -> list[Operand]:
    """Give a condition's values, apart from null."""
    return [_operand(value, condition) for value in values_of(condition) if value is not None]


def _parsed(text: str) -> Condition:
    match = _CONDITION.fullmatch(text)
    if match is None:
        raise ValueError("it is not a field, an operator and a value")
    operator = " ".join((match["sign"] or match["word"]).lower().split())
    written, reading = match["value"], match["reading"] and match["reading"].lower()
    if reading not in (None, *READINGS):
        raise ValueError(f"`as` takes one of {', '.join(READINGS)}")
    value: Any
    if operator in ("in", "not in"):
        value = [_scalar(item, reading) for item in _listed(written)]
    elif not (re.fullmatch(_SCALAR, written) or numbers_in(written) or timestamps_in(written) or clock_in(written)):
        raise ValueError("its value is not one number, date or word, nor text in quotes")
    else:
        value = _scalar(written, reading)
        if operator.endswith("contains") and isinstance(value, int | float) and str(value) != written:
            value = written  # A text is searched for 3.50, and not for 3.5.
    if operator in ORDERINGS and (value is None or isinstance(value, bool)):
        raise ValueError(f"{operator} needs a number, a date or text")
    return Condition(
        field=match["field"].strip('"'),
        operator="==" if operator == "=" else operator,
        value=value,
        items=match["items"] and match["items"].lower(),
        reading=reading,
    )


def _listed(text: str) -> list[str]:
    if text[0] + text[-1] in ("[]", "()"):
        text = text[1:-1].strip()
    if not _SCALARS.fullmatch(text):
        raise ValueError("its value is not a list of numbers, words and texts in quotes")
    bare = re.sub(_QUOTED, "", text)
    if re.search(r"\d,\d", bare) and re.search(r",\s|\d,0\d\d\b", bare):
        raise _UnclearValueError(
            "a comma between digits may part two values or belong to one. "
            "Put a space after each comma that parts two, and write numbers as 1000 or 0.5"
        )
    return re.findall(_SCALAR, text)


def _scalar(text: str, reading: str | None) -> Any:
    if text.startswith('"'):
        return msgspec.json.decode(text)
    if text.startswith("'"):
        return text[1:-1]
    if text.lower() == "null" or (text.lower() in _WORDS and reading != "text"):
        return _WORDS[text.lower()]
    if reading == "text" or not re.search(r"^\W*\d", text):
        return text
    if _NUMBER.fullmatch(text) and not (reading == "decimal-comma" and numbers_in(text, reading)):
        if text.lstrip("+-").isdigit():
            return int(text)
        return float(text) if exact(float(text)) == Decimal(text) else text
    is_spelled_number = reading in NUMBER_READINGS or re.search(r"[,\s\u2212]|^.+'", text)
    if is_spelled_number and (number := _one_number(text, reading)) is not None:
        return int(number) if number == int(number) else float(number)
    return text


def _one_number(text: str, reading: str | None) -> int | Decimal | None:
    if _NUMBER.fullmatch(text) and reading != "decimal-comma":
        return Decimal(text)
    numbers = [Decimal(exact(number)) for number in numbers_in(text, reading) or numbers_in(text)]
    if len(numbers) > 1:
        first, second = (f"{number.normalize():f}" for number in numbers)
        raise _UnclearValueError(f"{text} can be {first} or {second}. Write one of those")
    return numbers[0] if numbers and numbers[0].is_finite() else None


def _operand(value: Any, condition: Condition) -> Operand:
    if isinstance(value, bool):
        return Operand("truth", json.dumps(value), number=int(value), truth=value)
    if not isinstance(value, str):
        return Operand("number", str(value), number=exact(value), truth=bool(value) if value in (0, 1) else None)
    reading, is_ordering = condition.reading, condition.operator in ORDERINGS
    if reading == "text":
        return Operand("text", value)
    timestamps = timestamps_in(value, reading)
    is_date = not value.isdecimal() if is_ordering else not _MAYBE_NO_DATE.fullmatch(value)
    is_search = condition.operator.endswith("contains")
    if timestamps and (reading in DATE_READINGS or (is_date and not is_search)):
        if len(timestamps) > 1:
            raise _UnclearValueError(
                f"{value} can be more than one date. Write it as YYYY-MM-DD, "
                "or end the condition with `as day-first` or `as month-first`"
            )
        return Operand("date", value, timestamp=timestamps[0])
    if (clock := clock_in(value)) is not None:
        return Operand("time", value, clock=clock)
    number = _one_number(value, reading) if is_ordering or len(numbers_in(value, reading)) == 1 else None
    if is_ordering and number is None and _LIKE_A_NUMBER_OR_DATE.match(value):
        raise _UnclearValueError(
            f"{value} is no number, date or time. Write one as 1234.5, 2024-03-05 or 14:30, "
            "or end the condition with `as text` to compare by the order of characters"
        )
    day = timestamps[0] if timestamps and value.isdecimal() else None
    kind: Literal["number", "text"] = "number" if is_ordering and number is not None else "text"
    return Operand(kind, value, number, _WORDS.get(value.lower()), day)


def _check_reading(condition: Condition) -> None:
    kinds = {operand.kind for operand in operands_of(condition)}
    for kind, readings in (("date", DATE_READINGS), ("number", NUMBER_READINGS)):
        if condition.reading in readings and kind not in kinds:
            raise _UnclearValueError(f"`as {condition.reading}` needs a {kind} as the value. Give one, or leave it out")
