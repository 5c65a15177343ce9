"""Other tools' own readers on our exports. `make test-peers` installs them and runs this."""

import json
import os
import subprocess

import pytest

from tests.formats.tokenizer.test_tiktoken import ranks_file, ranks_of
from tests.support.chats import BARE, FULL, MARKERS
from tests.support.commands import pack, tokenmill
from tests.support.files import (
    ROOT,
    SAMPLE,
    SENTENCEPIECE,
    TOKENIZER,
    documents_of,
    numbered,
    put,
    stories,
    write_dataset,
)

TEXTS = [*stories(20), "ÜBER Привет 你好 สวัสดี", "def f(x):\n\treturn  x  # 12345"]


def read_by(reader, folder, arguments):
    command = [ROOT / ".venv-peers/bin/python", ROOT / "tests/peers/read_export.py", reader, folder]
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    return json.loads(subprocess.check_output(command, input=json.dumps(arguments).encode(), env=env).splitlines()[-1])


@pytest.mark.parametrize("tool", ["megatron", "modalities", "datatrove", "parquet"])
@pytest.mark.parametrize("name", ["story_data", "pair_data", "wide"])
def test_the_tool_reads_each_splits_documents(tool, name, request, tmp_path):
    data = (
        write_dataset(tmp_path / "wide", numbered([[70_000, 3], [5]]), val=numbered([[4]]))
        if name == "wide"
        else request.getfixturevalue(name)
    )
    folder = tmp_path / "files"
    assert tokenmill("export", data, "--to", tool, "--output", folder, *["--drop-masks"] * (tool == "modalities")).ok
    assert read_by(tool, folder, ["train", "val"]) == [documents_of(data), documents_of(data, "val")]


@pytest.mark.parametrize("kind", ["json", "sentencepiece", "tiktoken"])
def test_the_tokenizer_loads_and_gives_the_datasets_ids(kind, tmp_path):
    tokenizer, *flags = {
        "json": (TOKENIZER, "--lowercase", "--add-token", "<b>", "--bos", "<b>"),
        "sentencepiece": (SENTENCEPIECE,),
        "tiktoken": (
            put(tmp_path / "ranks.tiktoken", ranks_file(ranks_of(TOKENIZER))),
            *("--split-pattern", "cl100k_base", "--add-token", "<e>", "--eos", "<e>"),
        ),
    }[kind]
    assert pack(put(tmp_path / "a.jsonl", TEXTS), tmp_path / "data", *flags, tokenizer=tokenizer).ok
    assert tokenmill("export", tmp_path / "data", "--to", "datatrove", "--output", tmp_path / "files").ok
    assert read_by("tokenizer", tmp_path / "files", [TEXTS])[0]["ids"] == documents_of(tmp_path / "data")


def test_both_chat_templates_come_along(tmp_path):
    model, templates = tmp_path / "model", {"default": BARE, "tool_use": FULL}
    put(model / "tokenizer.json", TOKENIZER.read_bytes())
    put(model / "chat_template.jinja", BARE.encode())
    put(model / "additional_chat_templates/tool_use.jinja", FULL.encode())
    flags = ["--kind", "chat", "--on-dropped-content", "warn", *(f"--add-token={marker}" for marker in MARKERS)]
    assert pack(SAMPLE / "chats.jsonl", tmp_path / "data", *flags, tokenizer=model).ok
    assert tokenmill("export", tmp_path / "data", "--to", "datatrove", "--output", tmp_path / "files").ok
    assert read_by("tokenizer", tmp_path / "files", [["a"]])[0]["template"] == templates
