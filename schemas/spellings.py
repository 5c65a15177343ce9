"""Numbers, dates and times as people spell them.

Each function lists all that a text can mean: nothing, one value, or several where it is ambiguous. None guesses, as
general parsers of dates do, which also lose nanoseconds. A `reading` is the user's word on how to read.
"""

import contextlib
import re
from collections.abc import Iterator
from datetime import date, datetime, time
from decimal import Decimal
from typing import NamedTuple

Number = int | float | Decimal

SECOND = 10**9
DAY = 86_400 * SECOND
EPOCH_UNITS = {"seconds": SECOND, "milliseconds": 10**6, "microseconds": 1000, "nanoseconds": 1}
DATE_ORDERS = {"day-first": "dmy", "month-first": "mdy", "year-first": "ymd"}
DATE_READINGS = (*DATE_ORDERS, *EPOCH_UNITS, "spreadsheet-days")
NUMBER_READINGS = ("decimal-point", "decimal-comma")

_SPACERS = " '\u2019\u00a0\u2009\u202f"
_WITH_POINT = re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:(?:[,{_SPACERS}]\d{{3}})+|(?:,\d\d)+,\d{{3}})(?:\.\d+)?")
_WITH_COMMA = re.compile(rf"[-+]?(?:\d+|[1-9]\d{{0,2}}(?:[.{_SPACERS}]\d{{3}})+)(?:,\d+)?(?:[eE][-+]?\d+)?")
_FROM_POINT = str.maketrans("", "", f",{_SPACERS}")
_FROM_COMMA = str.maketrans(",", ".", f".{_SPACERS}")

_MONTH_NAMES = "january february march april may june july august september october november december"
MONTHS = {name[:end]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for end in (3, None)} | {"sept": 9}
_CLOCK = r"(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d{1,9}))?)?\s*(?:([ap])\.?m\.?)?"
_ZONE = r"(?:(z|utc|gmt)\b)?\s*(?:([-+])(\d\d?):?([0-5]\d)?(?!\d))?"
_TIME_IN_DATE = re.compile(rf"(?:(?<=\d)t|(?<![\d:+-])){_CLOCK}\s*{_ZONE}")
_FILLERS = re.compile(
    r"\b(?:(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?|of|at)\b"
    r"|(?<=\d)(?:st|nd|rd|th)\b|[-/.,年月日년월일]"
)
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(?:Z|[-+]\d\d:\d\d)?)?", re.ASCII)
_COMPACT = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)(?:t?(\d\d)(\d\d)?(\d\d)?(z|[-+]\d{4})?)?")
_LONGEST_DATE = 80  # Characters.
_EPOCH_DAY, _SPREADSHEET_EPOCH_DAY = date(1970, 1, 1).toordinal(), 25_569
_LIKELY_SECONDS = 10**8, 42 * 10**8  # From 1973 to 2103. No number is within these years in two units.


class Timestamp(NamedTuple):
    """Nanoseconds from 1970 by the local clock, and how many that clock is ahead of UTC, where the zone is known."""

    local: int
    offset: int | None = None


def numbers_in(text: str, reading: str | None = None) -> list[Number]:
    """Read a number. What programs write, such as 1.234, has one meaning."""
    if reading != "decimal-comma":
        try:
            return [_plain_number(text)]
        except ValueError:
            pass
    text = text.strip().replace("\u2212", "-")
    if reading != "decimal-comma":
        with contextlib.suppress(ValueError):
            return [_plain_number(text)]
    found = []
    if reading != "decimal-comma" and _WITH_POINT.fullmatch(text):
        found.append(_plain_number(text.translate(_FROM_POINT)))
    if reading != "decimal-point" and _WITH_COMMA.fullmatch(text):
        found.append(_plain_number(text.translate(_FROM_COMMA)))
    return list(dict.fromkeys(found))


def _plain_number(text: str) -> Number:
    number = float(text)
    return Decimal(text) if 2**53 <= abs(number) < 1e300 else number  # From there on, a float skips whole numbers.


def exact(number: Number) -> int | Decimal:
    """Give a float as the decimal number that it was written as."""
    return Decimal(repr(number)) if isinstance(number, float) else number


def clock_in(text: str) -> int | None:
    """Read a time of day, as nanoseconds from midnight."""
    match = re.fullmatch(_CLOCK, text.strip().lower())
    with contextlib.suppress(ValueError):
        return match and _clock(*match.groups())
    return None


def _clock(hour: str, minute: str, second: str | None, fraction: str | None, half: str | None) -> int:
    if half and not 1 <= int(hour) <= 12:
        raise ValueError("no such hour")
    hours = int(hour) % 12 + 12 * (half == "p") if half else int(hour)
    return clock_of(time(hours, int(minute), int(second or 0))) + int((fraction or "").ljust(9, "0"))


def clock_of(value: time | datetime) -> int:
    seconds = (value.hour * 60 + value.minute) * 60 + value.second
    return seconds * SECOND + value.microsecond * 1000 + getattr(value, "nanosecond", 0)


def timestamp_of(value: date) -> Timestamp:
    """A date stands for its midnight."""
    midnight = (value.toordinal() - _EPOCH_DAY) * DAY
    if not isinstance(value, datetime):
        return Timestamp(midnight)
    offset = value.utcoffset()
    return Timestamp(midnight + clock_of(value), None if offset is None else int(offset.total_seconds()) * SECOND)


def timestamps_in(text: str, reading: str | None = None) -> list[Timestamp]:
    """Read a date, with its time and zone if it has them. A month stands for its first day."""
    try:
        if _ISO.fullmatch(text):
            return [timestamp_of(datetime.fromisoformat(text))]
        text = text.strip().lower()
        if len(text) > _LONGEST_DATE:
            return []
        if compact := _COMPACT.fullmatch(text):
            text = "{}-{}-{} {}:{}:{}".format(*compact.groups("00")[:6]) + (compact[7] or "")
        clock, offset = 0, None
        if match := _TIME_IN_DATE.search(text):
            text, clock = f"{text[: match.start()]} {text[match.end() :]}", _clock(*match.groups()[:5])
            utc, sign, hours, minutes = match.groups()[5:]
            if sign:
                offset = _clock(hours, minutes or "0", None, None, None) * int(f"{sign}1")
            elif utc:
                offset = 0
    except ValueError:
        return []
    return [Timestamp(timestamp_of(day).local + clock, offset) for day in sorted(set(_days_in(text, reading)))]


def _days_in(text: str, reading: str | None) -> Iterator[date]:
    parts = _FILLERS.sub(" ", text).split()
    if len(parts) == 2 and not re.fullmatch(r"[\d.,\s]+", text):
        month, year = sorted(parts, key=lambda part: part.isdecimal() and len(part) == 4)
        parts = [year, month, "1"] if len(year) == 4 else []
    if len(parts) != 3:
        return
    orders = [order for order in DATE_ORDERS.values() if all(map(_can_be, order, parts))]
    if reading in DATE_ORDERS and DATE_ORDERS[reading] in orders:
        orders = [DATE_ORDERS[reading]]
    for order in orders:
        year, month, day = (parts[order.index(letter)] for letter in "ymd")
        years = [int(year)] if len(year) == 4 else [1900 + int(year), 2000 + int(year)]
        if len(year) == 2 and reading in DATE_ORDERS:
            years = [years[int(year) < 69]]  # As POSIX has it.
        for whole_year in years:
            with contextlib.suppress(ValueError):
                yield date(whole_year, MONTHS.get(month) or int(month), int(day))


def _can_be(letter: str, part: str) -> bool:
    if not part.isdecimal():
        return letter == "m" and part in MONTHS
    return len(part) in ((2, 4) if letter == "y" else (1, 2))


def timestamps_of_number(number: Number, reading: str | None = None) -> list[Timestamp]:
    """Read a finite number as a count from 1970, as a spreadsheet's days, or as digits such as 20240305."""
    count = exact(number)
    if reading == "spreadsheet-days":  # They hold a time of day only to about a millisecond.
        return [Timestamp(round((count - _SPREADSHEET_EPOCH_DAY) * 86_400_000) * 10**6)]
    if reading in EPOCH_UNITS:
        return [Timestamp(round(count * EPOCH_UNITS[reading]), 0)]
    digits = timestamps_in(str(int(count))) if count == int(count) else []
    if digits and reading == "year-first":
        return digits
    least, most = (seconds * SECOND for seconds in _LIKELY_SECONDS)
    return digits + [Timestamp(round(count * unit), 0) for unit in EPOCH_UNITS.values() if least <= count * unit < most]
