"""Packing and objectives, in numpy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from formats.documents import Documents
from runner.data.objectives import Seeds, SpanCorruption, to_rows
from runner.data.packing import assign_rows
from schemas.errors import SettingsError
from schemas.train import RowConfig
from tests.support.files import numbered, random_lengths, write_dataset
from tests.support.runs import slow
from tokenmill import Loader, open_dataset

VOCAB = 2**20


def segments_of(loader):
    """Each segment of an epoch: its inputs, targets and prefix flags. Positions must restart in each."""
    for batch in loader:
        assert (batch.targets[batch.segments == 0] == -100).all()
        for row, numbers in enumerate(batch.segments):
            for number in range(1, int(numbers.max()) + 1):
                inside = numbers == number
                assert batch.positions[row, inside].tolist() == list(range(int(inside.sum())))
                yield tuple(field[row, inside].tolist() for field in (batch.inputs, batch.targets, batch.prefix))


def greedy_rows(sizes, capacity):
    rows, room = 0, 0
    for size in sizes:
        rows, room = (rows, room - size) if size <= room else (rows + 1, capacity - size)
    return rows


@given(st.lists(st.integers(1, 20), min_size=1, max_size=60))
def test_best_fit_overfills_no_row_and_takes_no_more_than_greedy(sizes):
    filled = np.bincount(assign_rows(np.array(sizes), 20), sizes)
    assert 0 < filled.min() <= filled.max() <= 20
    assert len(filled) <= greedy_rows(sizes, 20)


def test_where_the_files_own_order_is_the_better_packing_it_is_kept():
    assert assign_rows(np.array([5, 3, 2, 4, 3, 3]), 10).max() + 1 == 2


def test_short_examples_leave_little_padding():
    sizes = np.random.default_rng(0).lognormal(5, 0.7, 50_000).astype(np.int64).clip(1, 2048)
    assert sizes.sum() / (assign_rows(sizes, 2048).max() + 1) / 2048 > 0.998


def test_whole_packing_cuts_only_overlong_text_and_keeps_each_target(tmp_path):
    shards = numbered(random_lengths(0, 6, longest=60))
    documents = [ids.tolist() for shard in shards for ids in shard.split()]
    found = list(segments_of(Loader(write_dataset(tmp_path, shards), 24, 3, packing="whole")))
    pieces = [ids[at : at + 25] for ids in documents for at in range(0, len(ids) - 1, 24)]
    assert sorted((inputs, targets) for inputs, targets, _ in found) == [(ids[:-1], ids[1:]) for ids in pieces]


@pytest.mark.parametrize("objective", ["causal", "prefix"])
@pytest.mark.parametrize("overlong", ["drop", "truncate"])
def test_pairs_take_loss_on_the_target_and_its_eos_alone(pair_data, objective, overlong):
    data, expected = open_dataset(pair_data), []
    for pair in map(data.document, range(len(data))):
        if len(pair.tokens) <= 21 or overlong == "truncate":
            targets = np.where(pair.targets, pair.tokens.astype(int), -100)[1:21].tolist()
            expected.append(
                (
                    pair.tokens[: len(targets)].tolist(),
                    targets,
                    (pair.prefix & (objective == "prefix"))[: len(targets)].tolist(),
                )
            )
    assert 0 < len(expected) < len(data) or overlong == "truncate"
    assert sorted(segments_of(Loader(pair_data, 20, 4, objective=objective, overlong=overlong))) == sorted(expected)


def test_pairs_keep_their_mask_under_concat(pair_data):
    (pairs,) = open_dataset(pair_data).batches()
    seen = [target for _, targets, _ in segments_of(Loader(pair_data, 32, 4, packing="concat")) for target in targets]
    assert sorted(target for target in seen if target != -100) == sorted(pairs.tokens[pairs.targets].tolist())
    with pytest.raises(SettingsError, match="longer than a row.*--seq-len"):
        Loader(pair_data, 4, 4)


@pytest.mark.parametrize("packing", ["concat", "whole"])
def test_the_prefix_of_text_is_a_seeded_split_whose_last_token_predicts_the_first_target(tmp_path, packing):
    url = write_dataset(tmp_path, numbered(random_lengths(1, 8)))
    found = [
        list(segments_of(Loader(url, 32, 3, seed=seed, objective="prefix", packing=packing))) for seed in (0, 0, 1)
    ]
    assert found[0] == found[1]
    assert sorted(found[0]) != sorted(found[2])
    for inputs, targets, prefix in found[0]:
        size = sum(prefix)
        assert size >= 1
        assert prefix == [True] * size + [False] * (len(inputs) - size)
        assert targets[: size - 1] == [-100] * (size - 1)
        assert targets[size - 1 : -1] == inputs[size:]
        assert targets[-1] in (-100, inputs[-1] + 1)


def spliced(inputs, targets, separator=VOCAB):
    """The original tokens of a span segment, its noise and its spans."""
    tokens = np.append(inputs, targets[-1])
    cut, last = np.flatnonzero(tokens == separator)
    assert last == len(tokens) - 1
    assert np.array_equal(targets, np.concatenate([np.full(cut, -100), tokens[cut + 1 :]]))
    kept, hidden = tokens[:cut], tokens[cut + 1 : -1]
    sentinels = hidden[hidden > separator].tolist()
    assert sentinels == list(range(separator + 1, separator + 1 + len(sentinels))) == kept[kept > separator].tolist()
    run_starts = np.flatnonzero(hidden > separator)
    assert run_starts[0] == 0
    assert np.diff(run_starts, append=len(hidden)).min() > 1
    # Kept run k, then hidden run k, then kept run k + 1, and so on.
    runs = np.concatenate([2 * np.cumsum(kept > separator), 2 * np.cumsum(hidden > separator) - 1])
    merged = np.concatenate([kept, hidden])[np.argsort(runs, kind="stable")]
    return merged[merged < separator].tolist(), len(hidden) - len(sentinels), len(sentinels)


@pytest.mark.parametrize("lengths", [range(16, 300), slow(range(300, 4097))], ids=str)
def test_a_span_row_splices_back_at_every_length(lengths):
    for seq_len in lengths:
        corrupt = SpanCorruption(RowConfig(seq_len=seq_len, noise_density=0.15, mean_span=3.0), VOCAB, None)
        raw = corrupt.geometry().stride
        one = np.array([1])
        seeds = Seeds.of(np.array([seq_len], np.uint64), one)
        (row,) = to_rows(corrupt(Documents.of([np.arange(raw)]), seeds), one, joined=False)
        tokens, noise, spans = spliced(row.inputs, row.targets)
        assert tokens == list(range(raw))
        assert (noise, spans) == (round(raw * 0.15), max(round(noise / 3), 1))
        assert seq_len - 2 <= len(row.inputs) <= seq_len
        assert row.prefix.sum() == row.prefix.argmin() == np.argmax(row.inputs == VOCAB) + 1


@pytest.mark.parametrize(("packing", "density", "mean"), [("concat", 0.15, 3), ("whole", 0.15, 3), ("concat", 0.9, 1)])
def test_span_rows_cover_the_dataset_once_on_any_ranks(tmp_path, packing, density, mean):
    shards = numbered([[1], [2], *random_lengths(2, 6, longest=99)])
    options = {"objective": "span", "packing": packing, "noise_density": density, "mean_span": mean}
    url = write_dataset(tmp_path, shards)
    found = list(segments_of(loader := Loader(url, 80, 4, **options)))
    assert sorted(token for inputs, targets, _ in found for token in spliced(inputs, targets)[0]) == list(
        range(1, shards[-1].tokens[-1] + 1)
    )
    assert max(max(inputs) for inputs, _, _ in found) == loader.vocab_size - 1
    assert sorted(found) == sorted(
        segment for rank in range(3) for segment in segments_of(Loader(url, 80, 4, 0, rank, 3, **options))
    )
    assert sorted(found) != sorted(segments_of(loader[step] for step in range(len(loader), 2 * len(loader))))
