"""Both error rates of deduplication and of decontamination, for each kind of text. docs/curation.md states them."""

import pytest

import tokenmill
from tests.support import look_alikes
from tests.support.files import CHATML_FLAGS, put
from tests.support.without_beam import pack

COUNT = 200


def dropped_lines(url):
    lines = {}
    for drop in tokenmill.drops(url):
        lines.setdefault(drop.file, set()).add(drop.line)
    return lines


def assert_rates(url, kinds, record_property):
    lines = dropped_lines(url)
    missed = {kind: COUNT - len(lines.get(f"{kind}-planted.jsonl", ())) for kind in kinds}
    wrong = {kind: sum(len(lines.get(f"{kind}-{role}.jsonl", ())) for role in ("first", "innocent")) for kind in kinds}
    record_property("missed", missed)
    record_property("wrongly dropped", wrong)
    assert max(*missed.values(), *wrong.values()) <= COUNT / 100, (missed, wrong)


def test_near_copies_go_and_look_alikes_stay(tmp_path, record_property):
    for kind in look_alikes.KINDS:
        for role, texts in zip(("first", "planted", "innocent"), look_alikes.for_duplicates(kind, COUNT), strict=True):
            put(tmp_path / f"in/{kind}-{role}.jsonl", texts)
    assert pack(tmp_path / "in", tmp_path / "out", "--dedup", "near").ok
    assert_rates(tmp_path / "out", look_alikes.KINDS, record_property)


def test_quotes_go_and_look_alikes_stay(tmp_path, record_property):
    for kind in look_alikes.KINDS:
        items, planted, innocent = look_alikes.for_benchmarks(kind, COUNT)
        put(tmp_path / f"bench/{kind}.jsonl", items)
        put(tmp_path / f"in/{kind}-planted.jsonl", planted)
        put(tmp_path / f"in/{kind}-innocent.jsonl", innocent)
    assert pack(tmp_path / "in", tmp_path / "out", "--decontaminate", tmp_path / "bench").ok
    assert_rates(tmp_path / "out", look_alikes.KINDS, record_property)


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_chats_are_compared_by_what_is_said(tmp_path, record_property, train_on):
    for role, chats in zip(("first", "planted", "innocent"), look_alikes.chats(COUNT), strict=True):
        put(tmp_path / f"in/chats-{role}.jsonl", [{"messages": messages} for messages in chats])
    flags = ("--kind", "chat", *CHATML_FLAGS, "--train-on", train_on, "--dedup", "near")
    assert pack(tmp_path / "in", tmp_path / "out", *flags).ok
    assert_rates(tmp_path / "out", ["chats"], record_property)


def test_chats_that_quote_go_and_those_that_share_an_instruction_stay(tmp_path, record_property):
    items, planted, innocent = look_alikes.for_benchmarks("Thai", COUNT)
    for role, texts in (("planted", planted), ("innocent", innocent)):
        put(tmp_path / f"in/chats-{role}.jsonl", [{"prompt": text, "completion": "OK"} for text in texts])
    flags = ("--kind", "chat", *CHATML_FLAGS, "--decontaminate", put(tmp_path / "bench.jsonl", items))
    assert pack(tmp_path / "in", tmp_path / "out", *flags).ok
    assert_rates(tmp_path / "out", ["chats"], record_property)
