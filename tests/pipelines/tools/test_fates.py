"""What `drops`, `why`, `inspect` and `check` tell of curation."""

import pytest

from tests.support.commands import pack, tokenmill
from tests.support.curation import made_up
from tests.support.files import STORIES, TOKENIZER, jsonl, put

TEXT = "\x1b[31m[bold] " + made_up(1, 40)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fates")
    put(folder / "in/x/part.jsonl", jsonl([TEXT, TEXT.upper(), "short", ""]) + b"\n")
    put(folder / "in/y/part.jsonl", [TEXT, made_up(2), "ha " * 50])
    bench = put(folder / "quiz.jsonl", [{"question": made_up(2, 14)}])
    flags = ("--dedup", "near", "--min-tokens", 9, "--decontaminate", bench, "--filter", "repetition")
    assert pack(folder / "in", folder / "data", *flags).ok
    return folder / "data"


def rows(result):
    return [" ".join(line.split()) for line in result.ok.out.splitlines()]


def test_drops_lists_all_or_those_of_a_reason_or_a_filter(data):
    listed = [
        "x/part.jsonl:2 near-duplicate of x/part.jsonl:1 (1)",
        "x/part.jsonl:3 length",
        "y/part.jsonl:1 exact-duplicate of x/part.jsonl:1",
        "y/part.jsonl:2 contaminated by quiz.jsonl:1",
        f"y/part.jsonl:3 repetition:max-top-2-gram ({49 * 5 / 150:g})",
    ]
    assert rows(tokenmill("drops", data)) == listed
    assert rows(tokenmill("drops", data, "--reason", "length")) == listed[1:2]
    assert rows(tokenmill("drops", data, "--reason", "Repetition")) == listed[4:]
    nothing = tokenmill("drops", data, "--reason", "sample", "--json").ok
    assert (nothing.out, nothing.err) == ("", "No record was dropped for that reason.\n")
    tokenmill("drops", data, "--reason", "dupes").refused("exact-duplicate")


def test_why_shows_the_twin_or_the_item_beside_the_record_as_text(data):
    near = rows(tokenmill("why", data, "x/part.jsonl:2"))
    assert near[:2] == ["record x/part.jsonl:2", "fate dropped: near-duplicate"]
    assert near[-3].startswith("text \\x1b[31M[BOLD] ")
    assert near[-2] == "twin x/part.jsonl:1"
    assert near[-1].startswith("its text \\x1b[31m[bold] ")
    assert rows(tokenmill("why", data, "y/part.jsonl:2"))[-2:] == ["item quiz.jsonl:1", f"its text {made_up(2, 14)}"]
    assert rows(tokenmill("why", data, "./in/x/part.jsonl:1"))[1] == "fate kept, as train document 0"
    assert [tokenmill("why", data, f"x/part.jsonl:{line}", "--json").json["fate"] for line in (4, 5)] == ["empty"] * 2


@pytest.mark.parametrize(
    ("record", "told"),
    [
        ("x/part.jsonl", "FILE:LINE"),
        ("part.jsonl:1", "Several sources"),
        ("art.jsonl:1", "x/part.jsonl, y/part.jsonl"),
        ("x/part.jsonl:0", "count from 1"),
        ("x/part.jsonl:6", "It has 5 lines"),
    ],
)
def test_why_refuses_what_names_no_record(data, record, told):
    tokenmill("why", data, record).refused(told)


def test_both_serve_a_dataset_that_was_not_curated(story_data):
    assert tokenmill("drops", story_data).ok.out == ""
    assert tokenmill("why", story_data, "stories.jsonl:1000", "--json").json["fate"] == "kept"


def test_inspect_draws_the_funnel(data):
    found, shown = tokenmill("inspect", data, "--json").json, rows(tokenmill("inspect", data))
    funnel = [row.split() for row in shown[shown.index("Funnel") + 2 : shown.index("Splits") - 1]]
    assert [(row[0], row[-2]) for row in funnel] == list(
        zip(["read", "empty", *found["dropped_by"], "kept"], "76543211", strict=True)
    )
    assert [int(row[3]) for row in funnel[2:]] == [
        *(-count for count in found["dropped_tokens"].values()),
        found["tokens"],
    ]
    assert len(funnel[0][-1]) > len(funnel[3][-1]) > len(funnel[-1][-1])


def test_check_projects_each_rules_share_as_the_job_finds_it(tmp_path):
    flags = ("--where", "text not contains otter", "--min-tokens", 60, "--filter", "gopher", "--dedup", "near")
    checked = tokenmill("check", STORIES, "--tokenizer", TOKENIZER, *flags, "--json").json
    packed = pack(STORIES, tmp_path, *flags[:-2]).json
    assert len(packed["dropped_by"]) >= 3
    assert checked["dropped_by"] == pytest.approx(packed["dropped_by"], abs=2)
    projected = checked["projected"]
    assert (projected["documents"], projected["tokens"]) == pytest.approx(
        (packed["documents"], packed["tokens"]), rel=0.03
    )
    assert any("duplicates" in warning for warning in checked["warnings"])
    shown = tokenmill("check", STORIES, "--tokenizer", TOKENIZER, "--sample", 0.2).ok.out
    assert "drops by sample" in shown
    assert "Most of the input goes" in shown
