"""Which rows make up a step."""

import pickle
import random
from collections import Counter
from fractions import Fraction

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from formats.dataset import Snapshot, tables
from formats.dataset.manifest import with_id, write_manifest
from formats.documents import spread
from runner.data.order import Mixture, Order, keyed, permuted, unpermuted
from schemas.errors import DamagedError, SettingsError, TokenizerError
from tests.support.files import flip, numbered, random_lengths, write_dataset
from tests.support.runs import slow
from tokenmill import Loader


def targets_of(batches):
    return [target for batch in batches for target in batch.targets.flatten().tolist() if target != -100]


@pytest.mark.parametrize(("shards", "ranks", "batch_size"), [(146, 8, 16), (1, 3, 4), (5, 4, 3)])
def test_every_rank_takes_the_same_steps_and_each_target_is_seen_once_an_epoch(tmp_path, shards, ranks, batch_size):
    documents = numbered(random_lengths(shards, shards))
    url = write_dataset(tmp_path, documents)
    loaders = [Loader(url, 8, batch_size, rank=rank, world_size=ranks, shuffle_window=50_000) for rank in range(ranks)]
    alone = Loader(url, 8, batch_size, shuffle_window=50_000)
    assert {len(loader) for loader in loaders} == {len(alone)} == {len(list(alone))}
    epochs = [range(epoch * len(alone), (epoch + 1) * len(alone)) for epoch in range(2)]
    seen = [targets_of(loader[step] for step in steps for loader in loaders) for steps in epochs]
    assert sorted(seen[0]) == sorted(seen[1]) == [token for shard in documents for token in shard.tokens[1:].tolist()]
    assert seen[0] != seen[1]
    for step in epochs[1]:
        assert torch.equal(torch.cat([loader[step].inputs for loader in loaders]), alone[step].inputs)


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.integers(1, 20), st.booleans())
def test_a_concat_row_against_a_plain_reference(tmp_path_factory, seed, seq_len, document_mask):
    (shard,) = numbered([[2, *random_lengths(seed, 1, longest=9)[0]]])
    owner = dict(zip(shard.tokens.tolist(), np.repeat(range(len(shard)), shard.lengths).tolist(), strict=True))
    loader = Loader(
        write_dataset(tmp_path_factory.mktemp("row"), [shard]), seq_len, 1, seed=seed, document_mask=document_mask
    )
    for batch in loader:
        first = int(batch.inputs[0, 0])
        tokens = list(range(first, min(first + seq_len, len(shard.tokens))))
        segments = [1 + (owner[token] - owner[first]) * document_mask for token in tokens]
        padding = [0] * (seq_len - len(tokens))
        assert first % seq_len == 1 % seq_len
        assert batch.inputs[0].tolist() == tokens + padding
        assert batch.targets[0].tolist() == [token + 1 for token in tokens] + [-100] * len(padding)
        assert batch.segments[0].tolist() == segments + padding
        assert (
            batch.positions[0].tolist()
            == [at - segments.index(segment) for at, segment in enumerate(segments)] + padding
        )
        assert (batch.prefix.dtype, batch.prefix.any(), batch.positions.dtype) == (torch.bool, False, torch.int64)


def test_version_1_of_the_order_never_changes():
    assert keyed(0, np.arange(2)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]  # SplitMix64's published start.
    shards, rows = Order(np.array([3, 0, 5, 2]), np.array([4, 1, 4, 4]), 8, key=7).locate(np.arange(8, 16))
    assert (shards.tolist(), rows.tolist()) == ([3, 3, 2, 2, 3, 2, 2, 3], [1, 0, 0, 2, 0, 1, 4, 1])


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_the_shuffle_is_a_permutation(size, key):
    assert sorted(permuted(np.arange(size), np.full(size, size), np.full(size, key, np.uint64))) == list(range(size))


def test_the_shuffle_is_even_and_stays_within_windows():
    count = 20_000
    firsts = permuted(np.zeros(count, np.int64), np.full(count, 10), keyed(1, np.arange(count)))
    assert np.abs(np.bincount(firsts) / count - 0.1).max() < 0.01
    order = Order(np.full(12, 100), np.full(12, 10), 30, key=0)
    shards, rows = order.locate(np.arange(1200))
    assert [sorted(set(part)) for part in np.split(shards, 4)] == [
        sorted(order.window(at)[0]) for at in range(0, 1200, 300)
    ]
    assert len(set(shards[:20])) == 3
    assert abs(np.corrcoef(rows[:299], rows[1:300])[0, 1]) < 0.2


def test_positions_over_2_to_the_31_in_ten_trillion_tokens(tmp_path):
    snapshot, count = Snapshot.open(write_dataset(tmp_path, numbered([[5000]]))), 100_000
    real = snapshot.shards("train")
    columns = {"size": [10**8] * count, "documents": [1] * count, "tokens": [10**8] * count, "first_line": [0] * count}
    name = snapshot.layout.put_table(tables.encode({"hash": bytes(real.hash[0]) * count, **columns}))
    split = msgspec.structs.replace(
        snapshot.manifest.splits["train"], documents=count, tokens=10**13, shards=count, table=name
    )
    write_manifest(snapshot.layout, with_id(msgspec.structs.replace(snapshot.manifest, splits={"train": split})))
    loader = Loader(tmp_path, 1000, 4)
    assert len(loader) == 10**10 // 4
    last_window = [
        pick for step in range(len(loader) - 1000, len(loader)) for pick in loader._steps.picks(step, range(4))
    ]
    assert last_window[-1][4] == 10**10 - 1
    assert len({pick[1:3] for pick in last_window}) == 4000
    assert len({pick[1] for pick in last_window}) == 40
    assert max(pick[2] for pick in last_window) < 10**5


@given(st.lists(st.integers(0, 9), min_size=2, max_size=5).filter(any), st.integers(0, 9000))
def test_a_mixture_against_a_plain_replay(weights, position):
    due = sorted((Fraction(2 * row + 1, weight), at, row) for at, weight in enumerate(weights) for row in range(weight))
    cycles, within = divmod(position, len(due))
    start, sources, positions = Mixture(weights).block(position)
    _, source, row = due[within]
    assert (sources[position - start], positions[position - start]) == (source, row + cycles * weights[source])
    assert Mixture(weights).taken(position) == [
        cycles * weight + Counter(at for _, at, _ in due[:within])[at] for at, weight in enumerate(weights)
    ]


def test_after_new_weights_each_source_goes_on_from_where_it_was():
    mixture = Mixture([0.7, 0.3])
    mixture.change(1001, [0.1, 0.9])
    sources, positions = (np.concatenate([mixture.block(0)[at], mixture.block(1001)[at]]) for at in (1, 2))
    for source in (0, 1):
        assert positions[sources == source].tolist() == list(range((sources == source).sum()))
    for part, share in ((sources[:1001], 0.3), (sources[1001:], 0.9)):
        assert np.abs(np.convolve(part, np.ones(50), "valid") - 50 * share).max() <= 1


def test_several_datasets(tmp_path):
    first, second = numbered([[81], [241]])
    urls = [write_dataset(tmp_path / "a", [first]), write_dataset(tmp_path / "b", [second])]
    assert sorted(targets_of(Loader(urls, 8, 7))) == [*range(2, 82), *range(83, 323)]
    weighted = Loader(urls, 8, 8, weights=[3, 1])
    assert {int((weighted[step].inputs[:, 0] <= 81).sum()) for step in (0, 1, 2, 10**9)} == {6}
    with pytest.raises(SettingsError, match="one for each"):
        Loader(urls, 8, 8, weights=[1])
    with pytest.raises(TokenizerError, match="disagree"):
        Loader([urls[0], write_dataset(tmp_path / "c", [first], vocab_size=99)], 8, 8)


def test_a_loader_survives_a_trip_to_another_process_and_checks_its_arguments(story_data):
    loader = Loader(story_data, seq_len=16, batch_size=4, seed=3, split="val")
    assert torch.equal(pickle.loads(pickle.dumps(loader))[5].inputs, loader[np.int64(5)].inputs)
    for wrong in ({"seq_len": 0}, {"rank": 1}, {"objective": "masked"}, {"shuffle_window": "big"}):
        with pytest.raises(SettingsError):
            Loader(story_data, **{"seq_len": 16, "batch_size": 4} | wrong)


def test_no_flipped_bit_reaches_a_batch(tmp_path):
    url = write_dataset(tmp_path, numbered([[1000]]), block_size=64)
    flip(path := next(url.glob("shards/*")), 4096 + 2001)
    with pytest.raises(DamagedError, match=path.name):
        list(Loader(url, 8, 4))


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_the_permutation_has_an_inverse(size, key):
    indices, sizes, keys = np.arange(size), np.full(size, size), np.full(size, key, np.uint64)
    assert np.array_equal(unpermuted(permuted(indices, sizes, keys), sizes, keys), indices)


@pytest.mark.parametrize("seed", [*range(3), *map(slow, range(3, 12))])
def test_the_order_has_an_inverse_under_stages_skips_and_joining_datasets(tmp_path, seed, monkeypatch):
    monkeypatch.setattr("runner.data.order._BLOCK", 16)
    rng = random.Random(seed)
    urls = [write_dataset(tmp_path / str(number), numbered(random_lengths(seed + number, 4))) for number in range(3)]
    steps = Loader(urls, 6, rng.randint(1, 9), seed, shuffle_window=rng.choice([1, 9000, 10**9]))._steps
    for first in sorted(rng.sample(range(150), 3)):
        steps.schedule.skip(range(first, first + rng.randint(1, 30)))
    for step, datasets in zip([0, *sorted(rng.sample(range(1, 150), 3))], (1, 2, 2, 3), strict=True):
        weights = [rng.choice([0, 0.01, 1, 7]) for _ in range(datasets - 1)]
        steps.reweight(step, rng.choice([(), [*weights, 1]]), datasets)
    replayed = [(step, pick) for step in range(200) for pick in steps.picks(step, range(9))]
    for dataset, row_set in enumerate(steps.row_sets):
        expected = [(step, pick[1], pick[2], pick[4]) for step, pick in replayed if pick[0] is row_set]
        shards, rows = spread(row_set.counts)
        found = [
            entry
            for taken in steps.occurrences(dataset, shards, rows, 200)
            for entry in zip(taken.steps, shards[taken.rows], rows[taken.rows], taken.positions, strict=True)
        ]
        assert found == expected
        assert steps.taken(200)[dataset] == len(expected) > 0
