"""CSV and TSV as spreadsheets save them. Python's writer makes the files."""

import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from schemas.errors import InputError
from tests.support.files import CHATML_FLAGS, TOKENIZER, archive, documents_of, put, stories
from tests.support.readers import read, read_with_rejects, values_in
from tests.support.without_beam import pack, tokenmill
from tokenmill import open_dataset

TEXTS = [*stories(2), 'a, "b"; c\td|e', "two\nlines\r\nor three", " 007 ", "NA", "😀 你好\x08\x00"]
ROWS = [["id", "text", "note"], *([number, text, ""] for number, text in enumerate(TEXTS))]


def table(rows=ROWS, **options):
    file = io.StringIO(newline="")
    csv.writer(file, **options).writerows(rows)
    return file.getvalue().encode()


CLEAN = table()
SAME = {
    "clean.csv": CLEAN,
    "UPPER.CSV": CLEAN,
    "bom.csv": b"\xef\xbb\xbf" + table([[row[1], row[0]] for row in ROWS], quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(delimiter=";"),
    "pipes.csv": table(delimiter="|"),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "declared.csv": b"sep=:\r\n" + table(delimiter=":"),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace(b'","', b'", "'),
    "mac.csv": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "unicode.csv": CLEAN.decode().encode("utf-16"),
    "unicode-text.txt": table(delimiter="\t").decode().encode("utf-16"),
    "tabs.txt": table(delimiter="\t"),
    "unended.csv": CLEAN[:-2],
    "compressed.csv.gz": gzip.compress(CLEAN),
    "case.csv": table([["ID", " Text ", "Note\n(optional)"], *ROWS[1:]]),
    "title.csv": table([["Stories", "", ""], ["Exported, in May"], *ROWS]),
    "wide-title.csv": b"Stories, fables, tales, and more\r\n\r\n" + CLEAN,
    "empty-rows.csv": table([[], *(line for row in ROWS for line in (row, [], ["", "", ""]))]),
    "empty-columns.csv": table([["", *row, "", ""] for row in ROWS]),
    "joined.csv": table(ROWS[:3]) + b"\xef\xbb\xbf" + table([ROWS[0], *ROWS[3:]]),
    "one-column.csv": table([row[1:2] for row in ROWS]),
    "latin-elsewhere.csv": CLEAN.replace(b",\r\n", b",caf\xe9\r\n"),
}


@pytest.mark.parametrize("task_size", [300, 10**9])
@pytest.mark.parametrize("name", SAME)
def test_same(tmp_path, name, task_size):
    assert values_in(put(tmp_path / name, SAME[name]), task_size) == TEXTS


@given(
    st.lists(st.text('ab,;\t|"\n é', min_size=1).filter(str.strip), max_size=8),
    st.sampled_from(",;\t|"),
    st.integers(1, 50),
)
def test_any_cells_come_back_with_the_line_that_they_start_in(tmp_path_factory, texts, separator, batch_bytes):
    data = table([["n", "text"], *enumerate(texts)], delimiter=separator)
    lines = [2 + number + "".join(texts[:number]).count("\n") for number in range(len(texts))]
    path = put(tmp_path_factory.mktemp("any") / "a.csv", data)
    assert read(path, batch_bytes=batch_bytes) == list(zip(lines, texts, strict=True))


def test_one_column_needs_no_quotes_around_a_comma(tmp_path):
    assert values_in(put(tmp_path / "a.csv", b"text\nYes, and no.\ntext\n")) == ["Yes, and no.", "text"]


def test_a_long_cell_is_read_and_the_programs_own_limit_stays(tmp_path):
    limit = csv.field_size_limit()
    assert values_in(put(tmp_path / "a.csv", table([["text"], ["a" * 2 * limit]]))) == ["a" * 2 * limit]
    assert csv.field_size_limit() == limit


def test_a_bad_row_is_one_reject(tmp_path):
    data = b'id,text\n1,a\n2,b,c\n3\n4,"d" e\n5,caf\xe9\n6,f,\n'
    found, rejects = read_with_rejects(put(tmp_path / "a.csv", data))
    assert found == [(2, "a"), (7, "f")]
    causes = ["3 cells, and the header has 2", "1 cell,", "quotes are wrong", "not valid UTF-8 (byte 0xe9"]
    assert [line for (line, reason), cause in zip(rejects, causes, strict=True) if cause in reason] == [3, 4, 5, 6]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'id,text\n1,"a\n2,b\n3,c\n', "line 2: a quote opens a cell"),
        (b'id,text\n1,"a\n2,"b"\n', "line 2: a quote opens a cell"),
        (b'id,text\n1,"a\n' + b"2,b\n" * 9000, "line 2: the record is over"),
        (b"text,id,text\na,1,b\n", "columns 1 and 3 are both named"),
        (CLEAN.decode().encode("utf-16-le"), "--encoding utf-16-le"),
        (archive({"[Content_Types].xml": b"<Types/>"}), "Save a workbook as CSV"),
        (b"<!DOCTYPE html>\n<html>403</html>\n", "HTML"),
        (gzip.compress(CLEAN)[:-4], "cut short"),
    ],
    ids=range(8),
)
def test_what_cannot_be_skipped_is_named(tmp_path, data, cause):
    with pytest.raises(InputError, match=f"a.csv.*{cause}"):
        read(put(tmp_path / "a.csv", data), max_record=20_000)


def test_a_missing_column_is_answered_with_the_header(tmp_path):
    path = put(tmp_path / "a.csv", b"id;body\n1;text\n2;b\n")
    pack(path, tmp_path / "out").refused("a.csv, line 2", "fields found: id, body", "--text-field")
    assert tokenmill("check", path, "--tokenizer", TOKENIZER, "--text-field", "Body", "--json").json["fields"] == [
        "id",
        "body",
    ]


def test_chats_in_a_table_are_those_in_jsonl(tmp_path):
    turns = [{"role": "user", "content": "Add.\n1, 2"}, {"role": "assistant", "content": "3"}]
    put(tmp_path / "a.jsonl", [{"messages": turns}])
    put(tmp_path / "b.csv", table([["Instruction", "Input", "Output"], [], ["Add.", "1, 2", "3"]], delimiter=";"))
    put(tmp_path / "c.tsv", table([["messages"], [json.dumps(turns)]], delimiter="\t"))
    assert pack(sorted(tmp_path.iterdir()), tmp_path / "out", "--kind", "chat", *CHATML_FLAGS).ok
    first, second, third = documents_of(tmp_path / "out")
    assert first == second == third
    assert open_dataset(tmp_path / "out").origin(1) == ("b.csv", 3)
