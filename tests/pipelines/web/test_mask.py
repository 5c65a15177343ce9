"""`--mask` in a pack: what it replaces is in no file and in no message."""

import json

import pytest

import tokenmill
from tests.support.crawls import fetched, prose, response
from tests.support.curation import texts_of
from tests.support.files import CHATML_FLAGS, TOKENIZER, parquet_of, put
from tests.support.pages import column, rows, stored_text
from tests.support.without_beam import pack
from tests.support.without_beam import tokenmill as command

EMAIL, ADDRESS = "harbour.master@ferry-office.org", "93.184.216.34"
MASKS = ("--mask", "email", "--mask", "ip")


def assert_is_masked(text):
    assert "harbour.master" not in text
    assert ADDRESS not in text
    assert "<EMAIL>" in text


def test_no_document_drop_column_or_reject_of_a_crawl_has_what_is_masked(tmp_path):
    url = f"https://{ADDRESS}/leave?who={EMAIL.replace('@', '%40')}"
    records = [
        *fetched(url, f"Write to {EMAIL} or {EMAIL} about version 1.2.3.4 on {ADDRESS}.\n{prose('en')}"),
        *fetched(f"{url}&short", f"{EMAIL} is the address of the office."),
        *fetched(f"{url}&german", f"{EMAIL}\n{prose('de')}"),
        response(f"{url}&moved", b"", status="302 Found"),
        response(f"{url}&deep", "<div>" * 100_000),
    ]
    source, out = put(tmp_path / "a.warc", b"".join(records)), tmp_path / "out"
    flags = (*MASKS, "--language", "en", "--filter", "gopher")
    assert_is_masked(pack(source, out, *flags).refused("response 5").err)
    assert_is_masked(command("check", source, "--tokenizer", TOKENIZER, *flags, "--json").ok.out)
    assert pack(source, out, *flags, "--on-error", "skip", "--max-rejected", 0.5).json["records"]["dropped"] == 3
    assert_is_masked(stored_text(out))
    assert texts_of(out)[0].startswith("Write to <EMAIL> or <EMAIL> about version 1.2.3.4 on <IP_ADDRESS>.")
    assert rows(out, "SELECT masked_email, masked_ip FROM documents") == [(2, 1)]
    assert tokenmill.why(out, f"{url}&german").reason == "language"


def test_kept_fields_are_masked_at_any_depth_and_keep_their_types(tmp_path):
    authors = [{"mail": [EMAIL], "age": 40}, None]
    source = put(tmp_path / "a.parquet", parquet_of(text=["One", "Two"], author=authors, score=[0.5, 1.5]))
    assert pack(source, tmp_path / "out", *MASKS, "--keep-field", "*").ok
    assert column(tmp_path / "out", "author") == [{"mail": ["<EMAIL>"], "age": 40}, None]
    table = put(tmp_path / "a.csv", f"text,from,stars\nOne,{EMAIL},4\nTwo,,5\n".encode())
    assert pack(table, tmp_path / "table", *MASKS, "--keep-field", "*").ok
    assert rows(tmp_path / "table", 'SELECT "from", stars FROM documents') == [("<EMAIL>", 4), (None, 5)]


@pytest.mark.parametrize("kind", ["chat", "pairs"])
def test_chats_with_their_calls_and_pairs_are_masked(tmp_path, kind):
    call = {"type": "function", "function": {"name": "send", "arguments": json.dumps({"to": {EMAIL: ADDRESS}})}}
    turns = [
        {"role": "user", "content": f"Tell {EMAIL}"},
        {"role": "assistant", "content": "Yes", "tool_calls": [call]},
    ]
    record = {"messages": turns} if kind == "chat" else {"inputs": f"Tell {EMAIL}", "targets": f" Done, {EMAIL}"}
    flags = ("--kind", kind, *MASKS, *((*CHATML_FLAGS, "--chat-template", "chatml") if kind == "chat" else ()))
    source = put(tmp_path / "a.jsonl", [record])
    assert pack(source, tmp_path / "out", *flags).ok
    assert_is_masked(stored_text(tmp_path / "out"))
    assert column(tmp_path / "out", "masked_email") == [2]
    assert_is_masked(command("check", source, "--tokenizer", TOKENIZER, *flags).ok.out)


def test_masking_a_packed_dataset_reuses_no_tokens_and_says_where_the_old_text_is(tmp_path):
    source, out = put(tmp_path / "a.jsonl", [f"Write to {EMAIL}."]), tmp_path / "out"
    assert pack(source, out).ok
    pack(source, out, *MASKS).refused("--overwrite")
    assert "any text that --mask now removes" in pack(source, out, *MASKS, "--overwrite").ok.err
    assert texts_of(out) == ["Write to <EMAIL>."]
    assert command("gc", out, "--keep", 1).ok
    assert_is_masked(stored_text(out))
