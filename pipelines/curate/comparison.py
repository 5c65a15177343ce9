"""Test a field's value against a condition, in the value's own type. Text is read as the condition's type."""

import datetime
import math
import operator
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any

import numpy as np

from pipelines.read.arrow_rows import Cell, DecimalCommaText, NarrowFloat
from pipelines.read.records import BadRecord, describe
from schemas.conditions import Condition, Operand, operands_of, values_of
from schemas.errors import quote
from schemas.spellings import (
    Number,
    Timestamp,
    clock_in,
    clock_of,
    exact,
    numbers_in,
    timestamp_of,
    timestamps_in,
    timestamps_of_number,
)

_Test = Callable[[Any], bool]

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_TRUTHS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False, "1.0": True, "0.0": False}
# A list of texts, as JSON, Python or numpy writes one into a table's cell.
_ITEM = r""""([^"\\]*)"|'([^'\\]*)'"""
_LIST_IN_TEXT = re.compile(rf"\[\s*(?:(?:{_ITEM})[,\s]*)+\]")

_KIND_NAMES = {"text": "text", "number": "a number", "truth": "true or false", "date": "a date", "time": "a time"}
_AS_UNIT = (
    "end the condition with `as seconds`, `as milliseconds`, `as microseconds` or `as nanoseconds` for a count from "
    "1970, `as spreadsheet-days`, or `as year-first` for digits such as 2024030514"
)


class _UndecidedError(Exception):
    """A value can be read in ways that give different answers. The arguments are what it is, and the remedy."""


class _MismatchError(_UndecidedError):
    """A value cannot be read as the operand's type at all."""


class Comparison:
    """As in SQL, a null meets no condition but one that asks for null."""

    def __init__(self, condition: Condition) -> None:
        self.condition, self._operands = condition, operands_of(condition)
        self._compare = _ORDERINGS.get(condition.operator, operator.eq)
        self._is_negated = condition.operator in ("!=", "not in", "not contains")
        self._is_search = condition.operator.endswith("contains")
        self._has_null = None in values_of(condition)
        self._has_text = any(operand.kind == "text" for operand in self._operands)
        self._shortcuts = self._shortcuts_by_type()
        if str in self._shortcuts:
            self._shortcuts[Cell] = self._shortcuts[str]

    def holds(self, found: Any) -> bool:
        """Tell whether a value meets the condition. Raises `BadRecord` where that cannot be told."""
        try:
            return self._shortcuts.get(type(found), self._meets)(found)
        except _UndecidedError as error:
            what, remedy = error.args
            said = quote(found[:40]) if isinstance(found, str) else quote(str(found)[:40])
            raise BadRecord(
                f"its field {self.condition.field!r} is {what}{said}, so --where '{self.condition}' has no answer "
                f"({remedy})"
            ) from None

    def _shortcuts_by_type(self) -> dict[type, _Test]:
        """Give quick ways to `_meets` for the commonest cases: plain numbers, and the equality of texts."""
        kinds = {operand.kind for operand in self._operands}
        if self._is_search or self._has_null:
            return {}
        if kinds == {"text"} and self._compare is operator.eq:
            is_among = self._plain_test([operand.text for operand in self._operands])
            return {str: lambda text: self._meets(text) if text[:1] == "[" else is_among(text)}
        wanted: list[Any] = [operand.number for operand in self._operands]
        if kinds != {"number"} or any(abs(number) >= 2**53 or exact(float(number)) != number for number in wanted):
            return {}
        numbers = list(map(float, wanted))
        by_number = self._plain_test(numbers)

        def by_text(text: str) -> bool:
            try:
                return by_number(float(text))
            except ValueError:
                return self._meets(text)

        shortcuts: dict[type, _Test] = {int: by_number, float: by_number}
        for width in NarrowFloat.__subclasses__():
            shortcuts[width] = self._plain_test(list(map(width.rounded, numbers)))
        return shortcuts if self.condition.reading else shortcuts | {str: by_text}

    def _plain_test(self, wanted: list[Any]) -> _Test:
        compare, is_negated, members, first = self._compare, self._is_negated, set(wanted), wanted[0]
        if compare is operator.eq:
            return lambda found: (found in members) != is_negated
        return lambda found: compare(found, first)

    def _meets(self, found: Any) -> bool:
        if found is None:
            return self._has_null and not self._is_negated and not self._is_search
        if isinstance(found, list | np.ndarray):
            if self._is_search and not self.condition.items:
                return self._has_item(found) != self._is_negated
            if self._operands or self.condition.items:
                return self._items_meet(found)
        if self._is_search:
            return self._has_substring(found) != self._is_negated
        if isinstance(found, str):
            if self._has_null and not found:  # An empty cell of a table.
                return not self._is_negated
            if self._operands and not self._has_text and not found.strip():
                return False
            if _LIST_IN_TEXT.fullmatch(found) and self._is_read_as_list(found):
                return self._items_meet([double or single for double, single in re.findall(_ITEM, found)])
        return self._matches(found) != self._is_negated

    def _is_read_as_list(self, text: str) -> bool:
        is_named_whole = any(operand.text == text for operand in self._operands)
        return bool(self._operands) and self.condition.reading != "text" and not is_named_whole

    def _items_meet(self, found: Iterable[Any]) -> bool:
        """A denial is about all items. Otherwise they must agree, unless the condition says `any` or `all`."""
        items = [item for item in _flattened(found) if item is not None or self._has_null]
        needed = self.condition.items or ("all" if self._is_negated else None)
        if not items:
            return self._is_negated and needed == "all"
        answers, undecided = set(), None
        for item in items:
            try:
                answers.add(self._meets(item))
            except _UndecidedError as error:
                undecided = undecided or error
        if needed and (decisive := needed == "any") in answers:
            return decisive
        if undecided:
            raise _UndecidedError(f"a list with an item that is {undecided.args[0]}", undecided.args[1])
        return _one_of(answers, "a list of which only some items meet it", "begin the condition with `any` or `all`")

    def _has_substring(self, found: Any) -> bool:
        if not isinstance(found, str) and self.condition.reading != "text":
            raise _mismatch(found, "text or a list")
        return (self._operands[0].text if self._operands else "null") in _as_text(found)

    def _has_item(self, found: Iterable[Any]) -> bool:
        undecided = None
        for item in _flattened(found):
            try:
                if self._has_null if item is None else self._matches(item):
                    return True
            except _UndecidedError as error:
                if not (isinstance(item, str) and isinstance(error, _MismatchError)):  # Tags may be years and words.
                    undecided = undecided or error
        if undecided:
            raise _UndecidedError(f"a list with an item that is {undecided.args[0]}", undecided.args[1])
        return False

    def _matches(self, found: Any) -> bool:
        """Tell whether a value compares as asked with some operand. It need not have the type of them all."""
        errors = []
        for operand in self._operands:
            try:
                if self._compares(found, operand):
                    return True
            except _UndecidedError as error:
                errors.append(error)
        for ambiguity in errors:
            if not isinstance(ambiguity, _MismatchError):
                raise ambiguity
        if errors and len(errors) == len(self._operands):
            raise errors[0]
        return False

    def _compares(self, found: Any, operand: Operand) -> bool:
        compare: Callable[[Any, Any], bool] = self._compare
        if isinstance(found, str):
            return self._text_compares(found, operand)
        if self.condition.reading == "text":
            return compare(_as_text(found), operand.text)
        match found:
            case bool():
                if operand.truth is not None:
                    return compare(found, operand.truth)
            case int() | float() | Decimal() if operand.kind == "date":
                return self._number_as_date_compares(found, operand)
            case int() | float() | Decimal() if operand.number is not None:
                if operand.kind != "truth" or found in (0, 1):
                    return compare(found, _in_type_of(found, operand.number))
            case datetime.date() if operand.timestamp is not None:
                return self._timestamps_compare([timestamp_of(found)], operand.timestamp)
            case datetime.time() if operand.clock is not None:
                return compare(clock_of(found), operand.clock)
            case uuid.UUID():
                return compare(found.hex, operand.text.lower().replace("-", ""))
        raise _mismatch(found, _KIND_NAMES[operand.kind])

    def _text_compares(self, text: str, operand: Operand) -> bool:
        compare: Callable[[Any, Any], bool] = self._compare
        reading = self.condition.reading
        match operand.kind:
            case "text":
                return compare(text, operand.text)
            case "truth" if (truth := _TRUTHS.get(text.strip().lower())) is not None:
                return compare(truth, operand.truth)
            case "time" if (clock := clock_in(text)) is not None:
                return compare(clock, operand.clock)
            case "number" if operand.number is not None and (numbers := self._numbers_in(text)):
                return _one_of(
                    {compare(number, _in_type_of(number, operand.number)) for number in numbers},
                    "a number whose separator may mark thousands or decimals",
                    "end the condition with `as decimal-point` for 1,234.5 or `as decimal-comma` for 1.234,5",
                )
            case "number" if operand.truth is not None and (truth := _TRUTHS.get(text.strip().lower())) is not None:
                return compare(truth, operand.truth)
            case "date" if operand.timestamp is not None:
                if not text.strip().isdecimal() and (timestamps := timestamps_in(text, reading)):
                    return self._timestamps_compare(timestamps, operand.timestamp)
                if len(numbers := numbers_in(text) or numbers_in(text, "decimal-comma")) == 1:
                    return self._number_as_date_compares(numbers[0], operand)
        wanted = _KIND_NAMES[operand.kind] + (f" when read as {reading}" if reading else "")
        if operand.kind == "number" and timestamps_in(text):
            raise _MismatchError(f"a date, not {wanted}", "write the condition's value as a date, such as 2024-03-05")
        raise _MismatchError(
            f"text that is not {wanted}",
            "drop such records with another --where, such as 'FIELD != n/a as text', or compare text by ending this "
            "one with `as text`",
        )

    def _numbers_in(self, text: str) -> list[Number]:
        if isinstance(text, DecimalCommaText) and not self.condition.reading:
            return numbers_in(text) + numbers_in(text, "decimal-comma")
        return numbers_in(text, self.condition.reading)

    def _number_as_date_compares(self, number: Number, operand: Operand) -> bool:
        assert operand.timestamp is not None
        if not -1e300 < number < 1e300:  # NaN or an infinity.
            return bool(self._compare(number, 0))
        if not (timestamps := timestamps_of_number(number, self.condition.reading)):
            raise _MismatchError("a number whose unit of time is not known", _AS_UNIT)
        answers = {self._timestamps_compare([timestamp], operand.timestamp) for timestamp in timestamps}
        return _one_of(answers, "a number that can be more than one date", _AS_UNIT)

    def _timestamps_compare(self, timestamps: list[Timestamp], wanted: Timestamp) -> bool:
        """Where one side has no zone, it may be in UTC or in the other's."""
        answers = set()
        for local, offset in timestamps:
            answer = self._compare(local - (offset or 0), wanted.local - (wanted.offset or 0))
            if (offset is None) != (wanted.offset is None) and answer != self._compare(local, wanted.local):
                raise _UndecidedError(
                    "a time that meets the condition or not by its zone, which only one of the two has",
                    "write the condition's time in UTC, as in 2024-03-05T00:00Z, and times with no zone count as UTC",
                )
            answers.add(answer)
        return _one_of(
            answers,
            "an ambiguous date, whose day, month and year can be read in more than one way",
            "end the condition with `as day-first`, `as month-first` or `as year-first`",
        )


def _one_of(answers: set[bool], what: str, remedy: str) -> bool:
    if len(answers) > 1:
        raise _UndecidedError(what, remedy)
    return answers.pop()


def _in_type_of(found: Number, wanted: int | Decimal) -> Number:
    """Round a number as it would be if it were stored beside `found`."""
    if isinstance(found, NarrowFloat):
        return found.rounded(float(wanted))
    return float(wanted) if isinstance(found, float) else wanted


def _flattened(items: Iterable[Any]) -> Iterator[Any]:
    for item in items.tolist() if isinstance(items, np.ndarray) else items:
        if isinstance(item, list | np.ndarray):
            yield from _flattened(item)
        else:
            yield item


def _as_text(found: Any) -> str:
    match found:
        case bool():
            return str(found).lower()
        case NarrowFloat():
            return str(found.stored_type(found))
        case str() | int() | float() | Decimal() | uuid.UUID():
            return str(found)
        case datetime.date() | datetime.time():
            return found.isoformat()
    raise _mismatch(found, "text")


def _mismatch(found: Any, wanted: str) -> _MismatchError:
    as_text = "or compare text by ending the condition with `as text`"
    match found:
        case dict():
            what, remedy = "an object", "name one of its fields by a dotted path"
        case bool():
            what, remedy = "true or false", f"compare it with true or false, {as_text}"
        case float() if math.isnan(found):
            what, remedy = "NaN", f"write null for a missing value, {as_text}"
        case int() | float() | Decimal():
            what, remedy = "a number", f"compare it with a number, {as_text}"
        case datetime.date():
            what, remedy = "a date", f"compare it with a date such as 2024-03-05, {as_text}"
        case datetime.time():
            what, remedy = "a time of day", f"compare it with a time such as 14:30, {as_text}"
        case _:
            what, remedy = describe(found), "test the field in a --map function"
    return _MismatchError(f"{what}, not {wanted}", remedy)
