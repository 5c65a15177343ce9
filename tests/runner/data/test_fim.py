"""Fill in the middle: each document comes back when its parts are put in order again."""

import numpy as np
import pytest

import tokenmill
from runner.train.pretrained import open_pretrained
from schemas.errors import SettingsError
from tests.support.commands import losses, runner
from tests.support.files import TOKENIZER, numbered, put, random_lengths, stories, write_dataset
from tests.support.runs import same_bits, train, train_on
from tokenmill import Loader, open_dataset

MARKERS = (2**20, 2**20 + 1, 2**20 + 2)


def texts_of(loader, epoch=0):
    """Each segment's tokens, with its last target."""
    for step in range(epoch * len(loader), (epoch + 1) * len(loader)):
        batch = loader[step]
        for inputs, targets, segments in zip(batch.inputs, batch.targets, batch.segments, strict=True):
            for number in range(1, segments.max() + 1):
                inside = segments == number
                assert np.array_equal(inputs[inside][1:], targets[inside][:-1])
                yield [*inputs[inside].tolist(), targets[inside][-1].item()]


def restored(tokens, markers, eos=0):
    """Undo the paper's two orders. Give the text, and the order, or None where it is not rearranged."""
    if markers[0] not in tokens:
        return tokens, None
    prefix_at, suffix_at, middle_at = map(tokens.index, markers)
    end = len(tokens) - (tokens[-1] == eos)
    prefix, suffix = tokens[prefix_at + 1 : suffix_at], tokens[suffix_at + 1 : middle_at]
    text = tokens[:prefix_at] + prefix + tokens[middle_at + 1 : end] + suffix + tokens[end:]
    return text, "prefix first" if prefix else "suffix first"


@pytest.mark.parametrize("rate", [0, 0.5, 0.9])
def test_whole_documents_come_back_at_the_rate_and_in_both_orders(story_data, rate):
    data = open_dataset(story_data)
    loader = Loader(story_data, 512, 8, objective="fim", packing="whole", fim_rate=rate, framework="numpy")
    markers = range(data.vocab_size, loader.vocab_size)
    texts, orders = zip(*(restored(tokens, markers) for tokens in texts_of(loader)), strict=True)
    assert sorted(texts) == sorted(ids.tolist() for ids in data)
    for order in ("prefix first", "suffix first"):
        assert orders.count(order) / len(orders) == pytest.approx(rate / 2, abs=0.05)
    assert (sorted(texts_of(loader)) == sorted(texts_of(loader, epoch=1))) == (rate == 0)


@pytest.mark.parametrize("packing", ["concat", "whole"])
@pytest.mark.parametrize("seq_len", [8, 9, 23, 200])
@pytest.mark.parametrize("longest", [3, 40])
def test_no_token_makes_way_for_a_marker(tmp_path, packing, seq_len, longest):
    shards = numbered(random_lengths(seq_len, 5, documents=30, longest=longest))
    options = {"objective": "fim", "packing": packing, "fim_rate": 1, "framework": "numpy"}
    texts = list(texts_of(Loader(write_dataset(tmp_path, shards), seq_len, 3, **options)))
    whole = [ids for shard in shards for ids in shard.split() if len(ids) > 1]
    expected = np.concatenate(whole if packing == "whole" else [shard.tokens for shard in shards])
    assert {token for text in texts for token in text} - {*MARKERS} == set(expected.tolist())
    for text in texts:
        stored = sorted(token for token in text if token not in MARKERS)
        assert stored == list(range(stored[0], stored[-1] + 1))


def test_each_document_of_a_concat_row_is_rearranged_within_itself(story_data):
    data, options = open_dataset(story_data), {"objective": "fim", "fim_rate": 1, "framework": "numpy"}
    documents = {tuple(ids.tolist()) for ids in data}
    loader, masked = (Loader(story_data, 600, 4, document_mask=mask, **options) for mask in (False, True))
    markers, inner = range(data.vocab_size, loader.vocab_size), 0
    for row in texts_of(loader):
        for part in np.split(row, np.flatnonzero(np.equal(row, 0)) + 1)[1:-1]:
            text, order = restored(part.tolist(), markers)
            assert tuple(text) in documents
            assert order
            inner += 1
    assert inner > len(data) * 0.8
    assert np.array_equal(masked[0].targets, loader[0].targets)
    assert (masked[0].inputs[masked[0].positions == 0] == markers[0]).sum() > 4


@pytest.mark.parametrize("spelling", ["<fim_{}>", "<|fim_{}|>"])
def test_a_tokenizers_own_markers_are_used_and_its_bos_stays_first(tmp_path, spelling):
    names = [spelling.format(part) for part in ("middle", "prefix", "suffix")]
    source = put(tmp_path / "a.jsonl", stories(20))
    data = tokenmill.pack(source, output=tmp_path / "data", tokenizer=TOKENIZER, add_token=[*names, "<b>"], bos="<b>")
    loader = Loader(data.url, 512, 4, objective="fim", packing="whole", fim_rate=1, framework="numpy")
    assert loader.vocab_size == data.vocab_size
    for tokens in texts_of(loader):
        text = open_dataset(data.url).decode(tokens)
        assert text.startswith(f"<b>{names[1]}")
        assert text.index(names[2]) < text.index(names[0])


def test_a_run_resumes_exports_its_markers_and_finds_them_again(story_data, tmp_path):
    flags = ("--objective", "fim", "--steps", 6, "--eval-tokens", 200)
    assert train(story_data, tmp_path / "unbroken", *flags).ok
    assert train(story_data, tmp_path / "run", *flags, "--stop-after", 3).ok
    train(story_data, tmp_path / "run", *flags, "--fim-rate", 0.9).refused("fim_rate")
    assert train(story_data, tmp_path / "run", *flags).ok
    assert same_bits(tmp_path / "run", tmp_path / "unbroken")
    shown = runner("batch", tmp_path / "run", "--step", 1).ok.out
    assert "<|fim_middle|>" in shown

    assert runner("export", tmp_path / "run", "--output", tmp_path / "model").ok
    assert train(story_data, tmp_path / "again", *flags, "--init-from", tmp_path / "model").ok
    assert runner("batch", tmp_path / "again", "--step", 1).ok.out == shown
    assert open_pretrained(str(tmp_path / "again")).vocab_size == open_dataset(story_data).vocab_size + 3


@pytest.mark.slow
def test_two_ranks_have_the_losses_of_one(story_data, tmp_path):
    for ranks in (1, 2):
        assert train_on(
            ranks, story_data, tmp_path / str(ranks), "--objective", "fim", "--steps", 6, "--eval-tokens", 200
        ).ok
    assert losses(tmp_path / "2") == pytest.approx(losses(tmp_path / "1"), rel=1e-4)


def test_what_it_cannot_serve_is_refused(story_data, pair_data, trained):
    with pytest.raises(SettingsError, match="holds examples"):
        Loader(pair_data, 32, 2, objective="fim")
    with pytest.raises(SettingsError, match="8 or more"):
        Loader(story_data, 7, 2, objective="fim")
    runner("eval", trained, story_data, "--objective", "fim").refused("lacks the sentinels for fim")
