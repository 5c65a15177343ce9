"""Test a field's value against a condition."""

import contextlib
import datetime
import decimal
import operator
from typing import Any

import numpy as np

from pipelines.read.records import BadRecord, describe
from schemas.conditions import Condition

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_BOOLEANS = {"true": True, "false": False}


def holds(condition: Condition, found: Any) -> bool:
    """Tell whether a value meets a condition. As in SQL, a null meets none but one that asks for null."""
    name, wanted = condition.operator, condition.value
    if found is None:
        return (name == "==" and wanted is None) or (name == "in" and None in wanted)
    if name in _ORDERINGS:
        return _is_in_order(condition, found)
    if name in ("==", "!="):
        is_met = _equals(found, wanted)
    elif name in ("in", "not in"):
        is_met = any(_equals(found, item) for item in wanted)
    else:
        is_met = _contains(condition, found)
    return is_met != name.startswith(("!", "not"))


def _equals(found: Any, wanted: Any) -> bool:
    if wanted is None:
        return isinstance(found, str) and not found  # An empty cell of a table.
    comparable = _like(wanted, found)
    return comparable is not None and bool(comparable == wanted)


def _is_in_order(condition: Condition, found: Any) -> bool:
    comparable = _like(condition.value, found)
    if comparable is not None:
        return bool(_ORDERINGS[condition.operator](comparable, condition.value))
    if isinstance(found, str) and not found.strip():
        return False
    raise _incomparable(condition, found)


def _contains(condition: Condition, found: Any) -> bool:
    if isinstance(found, np.ndarray):
        found = found.tolist()
    if isinstance(found, list):
        return any(_equals(item, condition.value) for item in found)
    if isinstance(found, str):
        return str(condition.value) in found
    raise _incomparable(condition, found)


def _like(wanted: Any, found: Any) -> Any:
    """Give a value as one of the wanted value's type, or None if it is none. A CSV file has only text."""
    if isinstance(wanted, str):
        if isinstance(found, datetime.date | datetime.time):
            return found.isoformat()
        return found if isinstance(found, str) else None
    if isinstance(wanted, bool):
        if isinstance(found, str):
            return _BOOLEANS.get(found.strip().lower())
        return found if isinstance(found, bool) else None
    if isinstance(found, str):
        for number_type in (int, float):
            with contextlib.suppress(ValueError):
                return number_type(found)
    if isinstance(found, decimal.Decimal):
        return float(found)
    return found if isinstance(found, int | float) and not isinstance(found, bool) else None


def _incomparable(condition: Condition, found: Any) -> BadRecord:
    what = f"the text {found[:40]!r}" if isinstance(found, str) else describe(found)
    return BadRecord(
        f"its field {condition.field!r} is {what}, which --where cannot test with "
        f"{condition.operator} {condition.value!r}"
    )
