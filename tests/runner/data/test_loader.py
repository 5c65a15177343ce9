"""A `Loader` gives the right rows or an error, at a bounded cost, however it is used and whatever its files do."""

import os
import random
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch

from formats.shard.reader import Shard
from runner.data import rows, shards
from schemas.errors import DamagedError, TokenizerError
from tests.support.commands import pack, runner
from tests.support.files import SENTENCEPIECE, flip, numbered, put, random_lengths, stories, write_dataset
from tests.support.forks import Forked
from tests.support.runs import train
from tokenmill import Loader, open_dataset

needs_proc = pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="the maps of a process are not listed")


def maps_below(folder):
    return Path("/proc/self/maps").read_text().count(str(folder))


@pytest.fixture(scope="module")
def many_shards(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("many"), numbered([[9, 9, 9]] * 300))


def test_threads_get_the_rows_of_their_own_steps(tmp_path):
    write_dataset(tmp_path, numbered([[50_000]] * 4))
    loader = Loader(tmp_path, 4, 8)
    steps = [random.Random(seed).randrange(len(loader)) for seed in range(400)]
    expected, interval = [loader[step].inputs for step in steps], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as threads:
            batches = list(threads.map(loader.__getitem__, steps))
    finally:
        sys.setswitchinterval(interval)
    assert all(torch.equal(batch.inputs, inputs) for batch, inputs in zip(batches, expected, strict=True))


@pytest.mark.parametrize("rank", [0, 2])
def test_steps_that_are_read_ahead_equal_those_read_alone_and_need_fewer_looks(tmp_path, monkeypatch, rank):
    write_dataset(tmp_path, numbered([[700, 33, 500]] * 3))
    loader, has_changed, looks = Loader(tmp_path, 8, 7, 0, rank, 3, document_mask=True), Shard.has_changed, []
    monkeypatch.setattr(Shard, "has_changed", lambda shard: looks.append(1) or has_changed(shard))
    steps = range(3 * len(loader))
    alone = {step: loader[step] for step in reversed(steps)}
    looks_alone = len(looks)
    for step in steps:
        batch = loader[step]
        for field in ("inputs", "targets", "segments", "positions"):
            assert torch.equal(getattr(batch, field), getattr(alone[step], field))
    assert len(looks) - looks_alone < looks_alone / 3


@pytest.mark.parametrize("seed", range(4))
def test_masked_rows_of_a_mixture_have_a_segment_for_each_document(tmp_path, seed):
    """Tokens count up, so each one tells which document it is in."""
    lengths = random_lengths(seed, shards=9)
    url = write_dataset(tmp_path, numbered(lengths))
    document_ends = np.cumsum(np.concatenate(lengths))
    loader = Loader([url, url], 7 + 9 * seed, 5, seed, document_mask=True, framework="numpy")
    for batch in map(loader.__getitem__, range(3 * len(loader))):
        for inputs, targets, segments, positions in zip(
            batch.inputs, batch.targets, batch.segments, batch.positions, strict=True
        ):
            documents = document_ends.searchsorted(inputs[targets != -100]).tolist()
            sizes = [len(list(run)) for _, run in groupby(documents)]
            padding = [0] * (len(inputs) - len(documents))
            assert segments.tolist() == [number for number, size in enumerate(sizes, 1) for _ in range(size)] + padding
            assert positions.tolist() == [place for size in sizes for place in range(size)] + padding


@pytest.mark.parametrize("objective", ["prefix", "span", "fim"])
@pytest.mark.parametrize("packing", ["concat", "whole"])
def test_rows_that_are_made_together_equal_those_made_alone(story_data, monkeypatch, objective, packing):
    loader = Loader([story_data] * 2, 200, 24, objective=objective, packing=packing, framework="numpy")
    together = loader[1]
    monkeypatch.setattr("runner.data.batch._TOKENS_AT_ONCE", 1)
    for field in ("inputs", "targets", "segments", "positions", "prefix"):
        assert np.array_equal(getattr(together, field), getattr(loader[1], field))


def test_reading_ahead_meets_damage_only_at_its_own_step(tmp_path):
    write_dataset(tmp_path, numbered([[2000]] * 4))
    loader = Loader(tmp_path, 8, 2, shuffle_window=1)
    in_second_shard = int(loader[130].inputs[0, 0])
    (path,) = (path for path in tmp_path.glob("shards/*") if in_second_shard in Shard(str(path)).tokens(0, 2000))
    flip(path, 4100)
    for step in range(125):
        loader[step]
    with pytest.raises(DamagedError, match=path.name):
        loader[125]


def read_a_mixture_with_few_descriptors(url):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    loader = Loader([url] * 8, 26, 100)
    assert sum(int(batch.segments.count_nonzero()) for batch in loader) == 8 * 300 * 26
    assert maps_below(url) == 8 * 300
    assert len(os.listdir("/proc/self/fd")) < 100
    loader.close()
    assert maps_below(url) == 0


@needs_proc
def test_a_mixture_of_many_shards_holds_no_descriptor_and_close_unmaps_all(many_shards):
    assert Forked(read_a_mixture_with_few_descriptors, many_shards).finish().ok


@needs_proc
def test_the_maps_of_a_mixture_have_one_bound(tmp_path, monkeypatch):
    write_dataset(tmp_path, numbered([[20]] * 12))
    unbounded = Loader([tmp_path] * 3, 8, 4)
    expected = [batch.inputs for batch in unbounded]
    unbounded.close()
    monkeypatch.setattr(shards, "_MOST_MAPS", 10)
    for batch, inputs in zip(Loader([tmp_path] * 3, 8, 4), expected, strict=True):
        assert torch.equal(batch.inputs, inputs)
        assert 0 < maps_below(tmp_path) <= 10


def test_whole_packing_packs_each_shard_of_a_window_once(many_shards, monkeypatch):
    pack_whole, packed = rows.pack_whole, []
    monkeypatch.setattr(rows, "pack_whole", lambda *arguments: packed.append(1) or pack_whole(*arguments))
    assert sum(len(batch.inputs) for batch in Loader(many_shards, 8, 100, packing="whole")) == 900
    assert len(packed) == 300


def read_after_a_change(url, change):
    loader, whole, data = Loader(url, 8, 4), Loader(url, 8, 4, packing="whole"), open_dataset(url)
    batches = data.batches(1)
    readers = [lambda: loader[0], lambda: whole[0], lambda: data[1].sum(), lambda: next(batches).tokens.sum()]
    for read in readers:
        read()
    (path,) = url.glob("shards/*")
    before = path.stat()
    if change == "cut":
        os.truncate(path, 4096)
    else:
        flip(path, 4100)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for read in readers:
        with pytest.raises(DamagedError, match=path.name):
            read()


@pytest.mark.parametrize("change", ["cut", "overwritten, with its old time"])
def test_a_shard_that_changes_after_its_first_use_is_an_error(tmp_path, change):
    write_dataset(tmp_path, numbered([[3000, 3000]]))
    assert Forked(read_after_a_change, tmp_path, change).finish().ok


def test_a_shard_that_is_overwritten_during_a_read_is_an_error(tmp_path, monkeypatch):
    write_dataset(tmp_path, numbered([[100]]))
    (path,) = tmp_path.glob("shards/*")
    os.utime(path, (0, 0))
    loader, gather, flips = Loader(tmp_path, 8, 4), Shard.gather, [4100]
    loader[0]

    def flip_and_gather(*arguments):
        while flips:
            flip(path, flips.pop())
        return gather(*arguments)

    monkeypatch.setattr(Shard, "gather", flip_and_gather)
    with pytest.raises(DamagedError, match=path.name):
        loader[0]


def test_a_shard_that_is_touched_or_deleted_in_use_is_still_read(tmp_path):
    write_dataset(tmp_path, numbered([[100]]))
    loader, (path,) = Loader(tmp_path, 8, 4), tmp_path.glob("shards/*")
    expected = loader[0].inputs
    os.utime(path, (0, 0))
    assert torch.equal(loader[0].inputs, expected)
    path.unlink()
    assert torch.equal(loader[0].inputs, expected)


def test_two_versions_of_one_location_must_agree_in_their_tokenizers(trained, tmp_path):
    source, url = put(tmp_path / "a.jsonl", stories(20)), tmp_path / "data"
    other = pack(source, url, tokenizer=SENTENCEPIECE).json["id"]
    same = pack(source, url, "--overwrite").json["id"]
    versions = [f"{url}#{other}", f"{url}#{same}"]
    with pytest.raises(TokenizerError, match=f"{other} and .*{same} disagree"):
        Loader(versions, 8, 4)
    train(versions, tmp_path / "run").refused("disagree", other)
    train(versions[0], tmp_path / "run", "--val-data", versions[1]).refused("disagree")
    runner("eval", trained, *versions, "--split", "train").refused("disagree")
