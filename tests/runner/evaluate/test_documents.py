"""`runner eval`'s bits per byte and its losses by document, against a plain pass over each document."""

import json
import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import tokenmill
from runner.train.pretrained import open_pretrained
from tests.support.commands import pack, runner
from tests.support.files import SENTENCEPIECE, TOKENIZER, numbered, put, stories, write_dataset
from tests.support.forks import fork
from tests.support.runs import slow, train
from tokenmill import open_dataset


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("ranks", [1, slow(3)])
def test_each_document_has_the_loss_of_a_pass_over_it_alone(trained, story_data, pair_data, tmp_path, ranks):
    flags = ("eval", trained, story_data, pair_data, "--packing", "whole", "--seq-len", 256, "--device", "cpu")
    arguments = (*flags, "--per-document", tmp_path / "losses.jsonl", "--json")
    total = (runner(*arguments) if ranks == 1 else fork("runner", *arguments, ranks=ranks).finish()).json
    model, expected = open_pretrained(str(trained)).model().network, []
    for url in (story_data, pair_data):
        data = open_dataset(url, "val")
        for number in range(len(data)):
            document = data.document(number)
            ids, counted = torch.tensor(document.tokens.tolist()), document.target_flags()[1:].tolist()
            logits = model(ids[None, :-1], torch.arange(len(ids) - 1)[None], None)[0]
            loss = pytest.approx(F.cross_entropy(logits[counted], ids[1:][counted]).item(), rel=1e-4)
            place = {"url": str(url), "split": "val", "document": number, **data.origin(number)._asdict()}
            expected.append(place | {"tokens": sum(counted), "loss": loss})
    assert lines_of(tmp_path / "losses.jsonl") == expected
    assert total["loss"] == pytest.approx(runner(*flags, "--json").json["loss"], rel=1e-5)


@pytest.mark.parametrize("packing", ["concat", "whole"])
@pytest.mark.parametrize("objective", ["causal", "prefix", "span", "fim"])
def test_the_documents_add_up_to_the_whole_under_each_objective(story_data, tmp_path, objective, packing):
    flags = ("--objective", objective, "--packing", packing, "--steps", 1, "--eval-tokens", 32)
    model = ("--model", "examples.own_model:build") if objective == "prefix" else ()
    assert train(story_data, tmp_path, *flags, *model).ok
    total = runner("eval", tmp_path, story_data, "--per-document", tmp_path / "losses.jsonl", "--json").json
    lines, data = lines_of(tmp_path / "losses.jsonl"), open_dataset(story_data, "val")
    assert sum(line["tokens"] for line in lines) == total["tokens"]
    assert sum(line["tokens"] * line["loss"] for line in lines) == pytest.approx(total["tokens"] * total["loss"])
    assert [line["document"] for line in lines] == list(range(len(data)))
    shortfalls = Counter(len(data[line["document"]]) - line["tokens"] for line in lines)
    if objective == "causal":
        assert shortfalls.most_common(1)[0][0] == (packing == "whole")
        assert shortfalls.keys() <= {0, 1}
    if objective == "fim":  # Three markers, and a token that links two rows, for each of a document's pieces.
        assert -20 <= min(shortfalls) < 0 <= max(shortfalls) <= 1


@pytest.mark.parametrize("tokenizer", [TOKENIZER, SENTENCEPIECE])
def test_bits_per_byte_count_the_bytes_of_the_raw_text(tmp_path, tokenizer):
    texts = stories(30) + (["naïve 你好 😀"] if tokenizer == TOKENIZER else [])
    flags = ("--add-token", "<b>", "--bos", "<b>")
    assert pack(put(tmp_path / "a.jsonl", texts), tmp_path / "data", *flags, tokenizer=tokenizer).ok
    assert train(tmp_path / "data", tmp_path / "run", "--steps", 1).ok
    found = runner("eval", tmp_path / "run", tmp_path / "data", "--split", "train", "--json").json
    bits = found["loss"] * found["tokens"] / math.log(2)
    assert found["bits_per_byte"] == pytest.approx(bits / sum(len(text.encode()) for text in texts), rel=1e-9)
    assert found["datasets"][0]["bits_per_byte"] == found["bits_per_byte"]


def test_tokens_without_a_tokenizer_have_no_bytes_and_a_bad_file_is_refused(tmp_path):
    data = write_dataset(tmp_path / "data", numbered([[50]]), val=numbered([[20]]), vocab_size=99)
    assert train(data, tmp_path / "run", "--steps", 1).ok
    assert runner("eval", tmp_path / "run", data, "--json").json["bits_per_byte"] is None
    assert " - " in runner("eval", tmp_path / "run", data).ok.out
    runner("eval", tmp_path / "run", data, "--per-document", data / "manifest.json/x.jsonl").refused("Cannot")
    runner("eval", tmp_path / "run", data, "--per-document", data).refused(data)


def test_the_losses_become_a_column_to_cut_on(trained, story_data, tmp_path):
    data, losses = tmp_path / "data", tmp_path / "losses.jsonl"
    assert pack(put(tmp_path / "stories.jsonl", stories(30)), data, "--val-fraction", 0.5).ok
    lines = []
    for split in ("train", "val"):
        flags = ("--split", split, "--per-document", tmp_path / f"{split}.jsonl", "--eval-tokens", 8000)
        assert runner("eval", trained, data, story_data, *flags, "--device", "cpu").ok
        lines += (tmp_path / f"{split}.jsonl").read_text().splitlines()
    expected = {row["line"]: row["loss"] for row in map(json.loads, lines) if row["url"] == str(data)}
    result = tokenmill.annotate(data, join=[tmp_path / "train.jsonl", tmp_path / "val.jsonl"])
    assert (result.columns, result.warnings) == ({"loss": "double"}, [])
    assert {row["line"]: row["loss"] for row in tokenmill.query(data, "SELECT * FROM documents")} == expected
    tokenmill.curate(data, output=tmp_path / "easy", top="-loss=0.5")
    assert tokenmill.query(tmp_path / "easy", "SELECT min(loss) AS loss FROM documents")[0]["loss"] == min(
        expected.values()
    )

    losses.write_text("\n".join(lines))
    moved = data.rename(tmp_path / "moved")
    with pytest.raises(tokenmill.TokenmillError, match="several datasets"):
        tokenmill.annotate(moved, join=losses)
    losses.write_text("\n".join(line for line in lines if str(data) in line))
    with pytest.raises(tokenmill.TokenmillError, match="cannot be opened here.*file, line and loss"):
        tokenmill.annotate(moved, join=losses)
    rows = list(map(json.loads, losses.read_text().splitlines()))
    bare = put(tmp_path / "bare.jsonl", [{key: row[key] for key in ("file", "line", "loss")} for row in rows])
    assert tokenmill.annotate(moved, join=bare).warnings == []
    assert pack(tmp_path / "stories.jsonl", data).ok
    table = [[key.upper() for key in sorted(rows[0])], *([str(row[key]) for key in sorted(row)] for row in rows)]
    resaved = tokenmill.annotate(moved, join=put(tmp_path / "a.csv", "\n".join(map(";".join, table)).encode()))
    assert (resaved.columns, resaved.warnings) == ({"loss": "double"}, [])
    assert pack(put(tmp_path / "stories.jsonl", stories(60)[30:]), data, "--overwrite").ok
    with pytest.raises(tokenmill.TokenmillError, match="another file of that name"):
        tokenmill.annotate(moved, join=losses)
