"""Tables with no quoting, and with Spark's."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.read import delimited
from schemas.errors import InputError
from tests.support.files import put
from tests.support.readers import all_values

CELLS = st.text('ab,"\\\n\t é', min_size=1).filter(str.strip)


def unquoted(texts, separator="\t"):
    return "".join(f"{n or 'id'}{separator}{text}\n" for n, text in enumerate(["text", *texts])).encode()


def as_spark_writes(text):
    if not set(text) & set(',"\n'):
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize(
    "texts",
    [
        ['"Come early," she said.', '"Yes"', "Last."],
        ['"An opening that never closes', "Second.", "Third."],
        ['A 5" disk', '"Come early,', 'and stay."', '"Quoted whole"'],
        ['"Bonjour", dit-il.', 'printf("a\\"b\\n");', "C:\\"],
    ],
    ids=range(4),
)
def test_unquoted_text_keeps_its_quotes(tmp_path, texts, separator):
    assert all_values(put(tmp_path / "a.tsv", unquoted(texts, separator))) == texts


@given(st.lists(st.text('ab,"\\ é', min_size=1).filter(lambda text: text.strip() == text), max_size=6))
def test_any_unquoted_text_comes_back_with_the_flag(tmp_path_factory, texts):
    assert all_values(put(tmp_path_factory.mktemp("any") / "a.tsv", unquoted(texts)), quoting="none") == texts


@given(st.lists(CELLS, max_size=6))
def test_any_text_that_spark_writes_comes_back(tmp_path_factory, texts):
    path = put(tmp_path_factory.mktemp("any") / "a.csv", unquoted(map(as_spark_writes, texts), ","))
    assert all_values(path, quoting="backslash") == texts


@pytest.mark.parametrize("separator", ",\t")
def test_sparks_quoting_needs_no_flag(tmp_path, separator):
    texts = ['She said "come early", so we did.', "C:\\dir\\\\share", 'two\nlines, "a" \\', '"']
    assert all_values(put(tmp_path / "a.csv", unquoted(map(as_spark_writes, texts), separator))) == texts


@pytest.mark.parametrize(
    ("data", "texts"),
    [
        (b'id,text\n1,"{""a"": ""x\\""y""}"\n2,"C:\\"\n', ['{"a": "x\\"y"}', "C:\\"]),
        (b'"id"\t"text"\n1\t"a"\n', ["a"]),
        (b'id\ttext\n1\t"a"\n2\t"b"\n', ["a", "b"]),
        (b'id\ttext\n1\t"a, b"\n2\tc\n', ["a, b", "c"]),
        (b'id\ttext\n1\t"a"\n2\t"say ""b"""\n3\tc\n', ["a", 'say "b"', "c"]),
        (b'id\ttext\n1\t"if a:\n\tb"\n2\tc\n', ["if a:\n\tb", "c"]),
    ],
    ids=range(6),
)
def test_what_a_quoting_writer_made_is_unquoted(tmp_path, data, texts):
    assert all_values(put(tmp_path / "a.csv", data)) == texts


def test_the_quoting_is_told_where_it_first_shows(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_QUOTING_BYTES", 100)
    texts = ["plain"] * 200 + ['"Come early," she said.']
    assert all_values(put(tmp_path / "a.tsv", unquoted(texts))) == texts
    texts = ["a, b"] * 200 + ['say "a"']
    assert all_values(put(tmp_path / "a.csv", unquoted(map(as_spark_writes, texts), ","))) == texts


@pytest.mark.parametrize("looked_at", [0, 1 << 20])
@pytest.mark.parametrize(
    "texts", [['"Come early.', "They never wait.", 'Bring a coat."'], ['"Yes"', '"No"']], ids=range(2)
)
def test_a_row_that_reads_two_ways_is_refused_wherever_it_is(tmp_path, monkeypatch, texts, looked_at):
    monkeypatch.setattr(delimited, "_QUOTING_BYTES", looked_at)
    with pytest.raises(InputError, match="line 42 can be read two ways"):
        all_values(put(tmp_path / "a.tsv", unquoted(["plain"] * 40 + texts)))


def test_one_broken_row_does_not_make_a_quoted_table_an_unquoted_one(tmp_path):
    with pytest.raises(InputError, match="line 3: its quotes are wrong"):
        all_values(put(tmp_path / "a.tsv", b'id\ttext\n1\t"say ""a"""\n2\t"b" c\n'))
