"""What a condition of `--where` makes of each type of value, and of each spelling."""

import datetime as dt
import operator
import random
import re
import uuid
from decimal import Decimal

import numpy as np
import pyarrow
import pyarrow.compute
import pytest

from pipelines.curate.selector import Selector
from pipelines.read.arrow_rows import DecimalCommaText, parse_rows
from pipelines.read.records import BadRecord, Dropped
from schemas.conditions import parse_condition
from schemas.errors import SettingsError
from tests.support.curation import texts_of
from tests.support.files import put
from tests.support.without_beam import pack

NAN = float("nan")
KERNELS = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal", "==": "equal", "!=": "not_equal"}


class Whole:
    paths = ("text",)

    def parse(self, record):
        return record


def selector(*conditions, functions=()):
    return Selector(Whole(), list(map(parse_condition, conditions)), functions)


def holds(condition, value):
    return not isinstance(selector(condition).parse({"a": value}), Dropped)


def kept_rows(condition, column, functions=()):
    batch = parse_rows(pyarrow.record_batch({"a": column}), 0, selector(condition, functions=functions), ["a"])
    assert batch.rejects == []
    return batch.lines


@pytest.mark.parametrize(
    ("condition", "meeting", "failing"),
    [
        (
            "a>=3",
            [3, 10.5, "10", " 3.0 ", "3,5", "1,234.5", "1.234,5", "1\u00a0234", "３"],
            [2.9, None, "", NAN, "2,9"],
        ),
        ("a < -1e-2", [-1, "\u22121", "-0,5"], [0]),
        ("a > 0,7", [0.71, "1,234", "12,34,567"], [0.7, "0,7", "0,123"]),
        ("a >= 1,234.5", [1234.5], [1234]),
        ("a >= 03", ["9", 3], ["2", "02"]),
        ('a > "5"', ["10", 10], ["4"]),
        ("a >= 1.000 as decimal-comma", ["1.000", "1.234,5", 1000], ["999", "1,234", 1.5]),
        ("a >= 1000 as decimal-point", ["1,000", 1000], ["1.234"]),
        ("a > 9007199254740992", [2**53 + 1, "9007199254740993", Decimal(2**53 + 1)], [2**53, str(2**53)]),
        ("a == 1e23", [10**23, 1e23], [int(1e23)]),
        ("a > 0.1", [Decimal("0.10000000000000000001")], [Decimal("0.1"), 0.1, "0.1"]),
        ("a >= 0.10000000000000000001", [Decimal("0.10000000000000000001")], [Decimal("0.1")]),
        ("a != 3", [4, NAN], [3, "3,0", "", None]),
        ("a = en", ["en", ["en"], '["en"]'], ["EN", None, [], ["de"], "[en]"]),
        ("a != 'new york'", ["york", ""], ["new york", None]),
        ('a == "5"', ["5", 5], ["5.0", 6]),
        ("a == 1", [1, 1.0, "1", True, "true"], [False, 2]),
        ("a == 007", ["007", 7], ["7"]),
        ("a == True", [True, "TRUE", 1, "yes"], [0, False, "0", ""]),
        ("a == null", [None, ""], [0, "null", [], {}]),
        ("a != null", [0, False, "x", [None], {}], [None, ""]),
        ("a in [en, 'a, b', 3]", ["en", "a, b", 3, "3.0"], ["a", None, 4]),
        ("a in [1,2]", [1, "2"], [1.2]),
        ("a NOT IN en,de", ["fr"], ["de", None]),
        ("a not in [GPL-3.0]", [["MIT"], []], [["GPL-3.0"], ["MIT", "GPL-3.0"], [["GPL-3.0"]], "['MIT' 'GPL-3.0']"]),
        ("a != 3", [np.array([1, 2]), [None]], [np.array([1, 3]), [3, "x"]]),
        ("a > 3", [[4, 5, None]], [[1, 2], []]),
        ("any a in [MIT]", [["MIT", "GPL"], "MIT"], [["GPL"], []]),
        ("all a in [MIT]", [["MIT"]], [["MIT", "GPL"], []]),
        ("any a contains .edu", [["a.com", "mit.edu"]], [["a.com"]]),
        ("a.b == x", [{"b": "x"}, [{"b": "x"}, {"c": 1}]], [{"b": "y"}, [{"b": "y"}], "x"]),
        ("a contains .edu", ["mit.edu/x", [".edu"]], ["edu", ["mit.edu"], None]),
        ("a not contains 3", [[1, 2], ["x", "4"]], [[3], "a3", ["x", "3"], None]),
        ("a contains 3.50", ["$3.50", [3.5]], ["3.51"]),
        ("a contains 03/05/2024", ["on 03/05/2024"], ["2024-03-05"]),
        ("a == 1.10.12", ["1.10.12"], ["1.10", "01.10.2012"]),
        ("a < 8f as text", ["7f", "100", 12], ["9"]),
        ("a < m", ["abc"], ["z"]),
        ("a == 00000000-0000-0000-0000-00000000000A", [uuid.UUID(int=10)], [uuid.UUID(int=11)]),
        ("a > 2024-06-30", ["2024-07-01T00:00", dt.date(2025, 1, 1), "2024-06-30 00:01"], ["2024-06-30T00:00", ""]),
        ("a >= 2024-06", ["2024-06-01", "June 2024", "03/05/2025"], ["2024-05-31", "2024-05", "03/05/2024"]),
        ("a == 5 Mar 2024", ["2024/3/5", "March 5th, 2024", "2024年3月5日", 20240305, "20240305"], ["3 May 2024"]),
        ("a in [2024-03-05, 2024-03-25]", ["25.03.2024", "3/25/2024", dt.datetime(2024, 3, 5)], ["2024-03-06"]),
        ("a == 05/03/2024 as day-first", ["5.3.24", "05-Mar-24", "2024-03-05", "Mar 5 2024"], ["03/05/2024"]),
        ("a >= 2024-03-05 12:00", [1709640000, "1709640000000", 1709640000 * 10**9], [1709639999.5, NAN]),
        ("a == 2024-03-05T12:00 as spreadsheet-days", ["45356.5", 45356.5, "45356,5"], [45356]),
        ("a < 1970-01-02 as seconds", [0, -5, "86399"], [86400]),
        (
            "a == 2024-03-05T12:00Z",
            ["2024-03-05T17:30+0530", "Tue, 05 Mar 2024 07:00:00 -0500", "20240305T120000Z", "5 Mar 2024 12:00 PM"],
            ["2024-03-05T12:00:00.000000001Z", "2024-03-05T12:00+01:00", "5 Mar 2024 12:00 AM GMT"],
        ),
        ("a >= 2024-03-05", ["2024-03-05T00:00:00Z", "2024-03-05T12:00-05:00"], ["2024-03-04T23:59:59Z"]),
        ("a >= 9:30", ["10:00", dt.time(9, 30), "1:00 pm"], ["09:29:59.9", dt.time(9)]),
    ],
)
def test_a_condition(condition, meeting, failing):
    assert [holds(condition, value) for value in meeting + failing] == [True] * len(meeting) + [False] * len(failing)


@pytest.mark.parametrize(
    ("condition", "value", "cause", "remedies"),
    [
        ("a >= 2024-04-01", "03/05/2024", "ambiguous date", {"as day-first": True, "as month-first": False}),
        ("a >= 2024-04-01", "24/05/03", "ambiguous date", {"as day-first": False, "as year-first": True}),
        ("a > 2", "1,234", "thousands or decimals", {"as decimal-point": True, "as decimal-comma": False}),
        ("a > 2", DecimalCommaText("1.234"), "thousands", {"as decimal-point": False, "as decimal-comma": True}),
        ("a > 2024-01-01", "45356", "unit of time", {"as spreadsheet-days": True, "as seconds": False}),
        ("a > 2000-01-01", 202403051200, "more than one date", {"as year-first": True, "as milliseconds": False}),
        ("a in [MIT]", ["MIT", "GPL"], "only some items", {"any": True, "all": False}),
        ("a > 3", [1, 5], "only some items", {"any": True, "all": False}),
        ("a != 3", "n/a", "not a number", {"as text": True}),
        ("a == 2024-03-05", "5 März 2024", "not a date", {"as text": False}),
        ("a == true", "perhaps", "not true or false", {"as text": False}),
        ("a != en", 5, "a number, not text", {"as text": True}),
        ("a not in [en]", [True], "item that is true or false", {"as text": True}),
        ("a contains 24", 2024, "not text or a list", {"as text": True}),
        ("a > 2024", dt.date(2025, 1, 1), "a date, not a number", {"as text": True}),
        ("a > 2024", "2025-01-01", "a date, not a number", {}),
        ("a == 2024-03", dt.date(2024, 3, 5), "a date, not text", {}),
        ("a > 12:00", dt.datetime(2024, 1, 1), "not a time", {}),
        ("a != en", {"b": "en"}, "dotted path", {}),
        ("a not contains en", [{"b": "en"}], "dotted path", {}),
        ("a != 3", dt.timedelta(seconds=3), "--map", {}),
        ("a > 2024-01-01 as day-first", "12/25/2024", "not a date when read as day-first", {}),
    ],
)
def test_what_has_no_answer_is_a_bad_record_whose_remedies_work(condition, value, cause, remedies):
    with pytest.raises(BadRecord, match=cause) as caught:
        holds(condition, value)
    for remedy, answer in remedies.items():
        assert f"`{remedy}`" in str(caught.value)
        assert holds(f"{condition} {remedy}" if remedy.startswith("as") else f"{remedy} {condition}", value) == answer


@pytest.mark.parametrize(
    ("condition", "value"),
    [("a >= 2024-03-05T00:00", "2024-03-04T23:00-05:00"), ("a >= 2024-03-05T00:00-05:00", "2024-03-05T01:00")],
)
def test_a_missing_zone_that_decides_is_a_bad_record(condition, value):
    with pytest.raises(BadRecord, match="zone.*as in 2024-03-05T00:00Z"):
        holds(condition, value)
    assert holds("a >= 2024-03-05T00:00Z", value)


@pytest.mark.parametrize("conditions", [("a > 3", "a != n/a as text"), ("a != n/a as text", "a > 3")])
def test_a_record_that_fails_one_condition_needs_no_answer_to_another(conditions):
    parsed = [selector(*conditions).parse({"a": value}) for value in ("n/a", 4)]
    assert parsed == [Dropped("where"), {"a": 4}]


@pytest.mark.parametrize(
    ("condition", "told"),
    [
        ("a > 03/05/2024", "as day-first"),
        ('a in ["03/05/24"]', "YYYY-MM-DD"),
        ("a == 1,000", "1000 or 1."),
        ('a > "1,500"', "1500 or 1.5"),
        ("a in [1,000, 2,000]", "comma between digits"),
        ("a > 10k", "as text"),
        ("a > 2024-02-30", "no number, date or time"),
        ('a > "March 5"', "no number, date or time"),
        ("a > 3 as day-first", "needs a date"),
        ("a > 3 as roman", "decimal-comma"),
    ],
)
def test_a_condition_whose_own_value_is_unclear_is_refused(condition, told):
    with pytest.raises(SettingsError, match=re.escape(told)):
        parse_condition(condition)


@pytest.mark.parametrize("condition", ['any in ["a"]', 'all not in ["a"]', 'all "a b" < "2024-03-05" as seconds'])
def test_a_condition_is_shown_as_it_can_be_written(condition):
    assert str(parse_condition(condition)) == condition


def as_arrow_keeps(column, sign, wanted):
    return np.flatnonzero(pyarrow.compute.call_function(KERNELS[sign], [column, wanted]).fill_null(False)).tolist()


@pytest.mark.parametrize("sign", KERNELS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floats_compare_as_numpy_does_in_their_own_width(dtype, sign):
    generator = random.Random(0)
    written = [round(generator.uniform(-2, 2), generator.randint(1, 12)) for _ in range(30)] + [0.7, 0.0]
    values = np.array([*written, NAN], dtype)
    column = pyarrow.array(values)
    compare = getattr(operator, {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}[sign])
    shapes = {
        "a": column,
        "a.b": pyarrow.StructArray.from_arrays([column], ["b"]),
        "any a": pyarrow.ListArray.from_arrays(range(len(values) + 1), column),
        "all a": pyarrow.DictionaryArray.from_arrays(range(len(values)), column),
    }
    for wanted in written:
        expected = np.flatnonzero(compare(values, values.dtype.type(wanted))).tolist()
        for field, shaped in shapes.items():
            assert kept_rows(f"{field} {sign} {wanted}", shaped) == expected
        assert kept_rows(f"a {sign} {wanted}", column, functions=[dict]) == expected


@pytest.mark.parametrize("sign", KERNELS)
@pytest.mark.parametrize(
    "column",
    [
        pyarrow.array([2**63 + step for step in range(4)] + [None], pyarrow.uint64()),
        pyarrow.array([Decimal("0.7") + Decimal(step) / 10**20 for step in range(-2, 3)]),
        *(
            pyarrow.array([1709640000 * scale + step for step in (-scale, -1, 0, 1, 1001)] + [None], column_type)
            for unit, scale in (("s", 1), ("us", 10**6), ("ns", 10**9))
            for column_type in (pyarrow.timestamp(unit), pyarrow.timestamp(unit, "Asia/Kolkata"))
        ),
        pyarrow.array([-1, 0, 19787], pyarrow.date32()),
        pyarrow.array([0, 999, 1000, 1001, 10**13], pyarrow.time64("ns")),
    ],
    ids=lambda column: str(column.type),
)
def test_typed_columns_and_their_text_compare_as_in_arrow(column, sign):
    texts = column.cast("string")
    nested = pyarrow.ListArray.from_arrays(range(len(column) + 1), pyarrow.StructArray.from_arrays([column], ["b"]))
    for wanted, text in zip(column.drop_null(), texts.drop_null().to_pylist(), strict=True):
        expected = as_arrow_keeps(column, sign, wanted)
        assert kept_rows(f"a {sign} {text}", column) == expected
        assert kept_rows(f"a {sign} {text}", column.dictionary_encode()) == expected
        assert kept_rows(f"any a.b {sign} {text}", nested) == expected
        if not pyarrow.types.is_decimal(column.type):  # A text's decimals count as far as a float's.
            assert kept_rows(f"a {sign} {text}", texts) == expected


def test_a_date_past_the_year_9999_is_later_than_any():
    assert kept_rows("a > 2024-03-05", pyarrow.array([2**62, 0, -(2**62)], pyarrow.timestamp("us"))) == [0]


@pytest.mark.parametrize(
    ("pattern", "reading"),
    [
        ("%d/%m/%Y %H:%M", "day-first"),
        ("%d.%m.%y %H:%M", "day-first"),
        ("%m/%d/%Y %I:%M:%S %p", "month-first"),
        ("%Y/%m/%d %H:%M", "year-first"),
        ("%A, %B %d, %Y at %I:%M%p", "month-first"),
        ("%a %b %d %H:%M:%S +0000 %Y", "day-first"),
        ("%Y%m%d%H%M%S", "year-first"),
    ],
)
def test_a_spelled_date_gives_the_right_answer_or_none(pattern, reading):
    generator = random.Random(0)
    for _ in range(200):
        found, wanted = (dt.datetime(2023, 1, 1) + dt.timedelta(minutes=generator.randrange(10**6)) for _ in range(2))
        text = found.strftime(pattern)
        assert holds(f"a == {found} as {reading}", text)
        try:
            assert holds(f"a >= {wanted}", text) == (found >= wanted)
        except BadRecord:
            assert "%y" in pattern or (pattern.startswith(("%d", "%m")) and found.day <= 12)


def test_a_point_in_a_table_with_semicolons_may_mark_thousands(tmp_path):
    path = put(tmp_path / "a.csv", b"text;views\na;1.250\nb;0,5\n")
    pack(path, tmp_path / "out", "--where", "views > 2").refused("line 2", "as decimal-comma")
    assert pack(path, tmp_path / "out", "--where", "views > 2 as decimal-comma").ok
    assert texts_of(tmp_path / "out") == ["a"]
