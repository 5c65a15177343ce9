"""What other loops use: numpy batches, devices, `cu_seqlens`, stages, and the stream under a `DataLoader`."""

import copy
import gc
import json
import multiprocessing
import os
import subprocess
import sys
import weakref
from itertools import islice, pairwise

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from formats import storage
from formats.documents import Documents
from formats.storage.object_store import filesystem
from schemas.errors import SettingsError
from tests.support.commands import pack
from tests.support.files import ROOT, numbered, put, random_lengths, stories, write_dataset
from tests.support.forks import Forked
from tests.support.runs import slow
from tokenmill import Loader

FIELDS = ("inputs", "targets", "positions", "segments", "prefix", "cu_seqlens")
WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "safetensors", "apache_beam", "jinja2", "pyarrow", "google"]))
import tokenmill
for objective in ("causal", "prefix", "span", "fim"):
    batch = tokenmill.Loader([sys.argv[1]] * 2, 32, 4, objective=objective, framework="numpy")[3]
    print(batch.inputs.sum(), batch.positions.sum(), batch.cu_seqlens[-1])
tokenmill.Loader(sys.argv[1], 32, 4)
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("any"), numbered(random_lengths(0, 4)))


def rows(batches):
    return [batch.inputs.tolist() for batch in batches]


def steps(loader, start, stop):
    return rows(map(loader.__getitem__, range(start, stop)))


def test_numpy_batches_have_torchs_values_and_need_no_torch(story_data):
    ours, theirs = (Loader(story_data, 32, 4, objective="prefix", framework=name)[3] for name in ("numpy", "torch"))
    for field in FIELDS:
        assert type(getattr(ours, field)) is np.ndarray
        np.testing.assert_array_equal(getattr(ours, field), getattr(theirs, field).numpy(), strict=True)
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, story_data], capture_output=True, text=True, cwd=ROOT)
    first = Loader([story_data] * 2, 32, 4)[3]
    assert done.stdout.splitlines()[::4] == [f"{first.inputs.sum()} {first.positions.sum()} 128"], done.stderr
    assert len(done.stdout.splitlines()) == 4
    assert 'framework="numpy"' in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("options", [{}, {"document_mask": True}, {"packing": "whole"}])
def test_cu_seqlens_are_the_edges_of_segments_and_padding(data, options):
    for batch in Loader(data, 16, 7, **options):
        flat = [(row, number) for row, numbers in enumerate(batch.segments.tolist()) for number in numbers]
        edges = [0, *(place for place in range(1, len(flat)) if flat[place] != flat[place - 1]), len(flat)]
        assert (batch.cu_seqlens.tolist(), batch.cu_seqlens.dtype) == (edges, torch.int32)
        assert batch.max_seqlen == max(stop - start for start, stop in pairwise(edges))
    assert Loader(data, 16, 1, rank=1, world_size=2, **options)[0].cu_seqlens.tolist() == [0]


def test_to_moves_every_field_and_leaves_the_batch(data):
    batch = Loader(data, 16, 3)[0]
    moved = batch.to("meta")
    assert {getattr(moved, field).device.type for field in FIELDS} == {"meta"}
    assert {getattr(batch, field).device.type for field in FIELDS} == {"cpu"}


def test_stages_change_the_mixture_and_each_dataset_goes_on(data, tmp_path):
    other = write_dataset(tmp_path, [Documents(np.arange(10_001, 10_901), np.array([900]))])
    loader = Loader([data, other], 4, 8, weights=[3, 1], stages={9: [0, 1], 5: np.array([1, 3])})
    of_other = [[row for row in step if row[0] > 10_000] for step in steps(loader, 0, 11)]
    assert list(map(len, of_other)) == [2] * 5 + [6] * 4 + [8] * 2
    alone = steps(Loader([data, other], 4, 50, weights=[0, 1]), 0, 1)[0]
    assert [row for step in of_other for row in step] == alone


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda url: Loader(url, 8, 2, stages={-1: [1]}), "step from 0"),
        (lambda url: Loader(url, 8, 2, stages={3: [1, 2]}), r"stages\[3\] cannot be"),
        (lambda url: Loader(url, 8, 2, framework="jax"), "torch, numpy"),
        (lambda url: Loader(url, 8, 2, framework="numpy").stream(), r"loader\[step\]"),
        (lambda url: Loader(url, 8, 2, framework="numpy")[0].to("cuda"), "device_put"),
        (lambda url: Loader(url, 8, 2).stream(style="hf"), "tokenmill, transformers"),
        (lambda url: Loader(url, 8, 2, objective="prefix").stream(style="transformers"), "attends both ways"),
        (lambda url: Loader(url, 8, 2).stream().set_epoch(-1), "from 0"),
        (lambda url: Loader(url, 8, 2).stream().load_state_dict(Loader(url, 8, 2, 1).stream().state_dict()), "seed"),
    ],
)
def test_a_mistake_is_named(data, call, message):
    with pytest.raises(SettingsError, match=message):
        call(data)


def test_a_stream_gives_its_epochs_steps_and_resumes_on_other_ranks(data):
    loader = Loader(data, 8, 4)
    stream, count = loader.stream(), len(loader)
    assert isinstance(stream, IterableDataset)
    assert (len(stream), rows(stream)) == (count, steps(loader, 0, count))
    stream.set_epoch(2)
    assert rows(islice(stream, 3)) == steps(loader, 2 * count, 2 * count + 3)

    second_rank = Loader(data, 8, 4, rank=1, world_size=2)
    resumed = second_rank.stream()
    resumed.load_state_dict(json.loads(json.dumps(stream.state_dict())))
    resumed.set_epoch(2)
    assert rows(copy.deepcopy(resumed)) == rows(resumed) == steps(second_rank, 2 * count + 3, 3 * count)
    assert rows(resumed) == steps(second_rank, 3 * count, 4 * count)

    window = loader.stream(start=5, steps=3)
    window.set_epoch(1)
    assert (len(window), rows(window)) == (3, steps(loader, 8, 11))


def test_transformers_style_has_each_target_where_a_causal_model_looks_for_it(pair_data):
    loader = Loader(pair_data, 96, 4)
    batch, given = loader[0], next(iter(loader.stream(style="transformers")))
    assert torch.equal(given["input_ids"], batch.inputs)
    assert torch.equal(given["position_ids"], batch.positions)
    assert torch.equal(given["labels"][:, 1:], batch.targets[:, :-1])
    assert torch.equal(given["shift_labels"], batch.targets)
    assert given["use_cache"] is False
    for side in "qk":
        assert torch.equal(given[f"cu_seq_lens_{side}"], batch.cu_seqlens)
        assert given[f"max_length_{side}"] == batch.max_seqlen


def read_in_workers(url, options, cache):
    multiprocessing.current_process().daemon = False  # Or it may have no children.
    loader = Loader(url, 8, 4, cache_dir=cache)
    stream, count = loader.stream(), len(loader)
    expected = [steps(loader, epoch * count, (epoch + 1) * count) for epoch in range(3)]
    plain = DataLoader(stream, batch_size=None, **options)
    for epoch in (1, 1, 0):
        stream.set_epoch(epoch)
        assert rows(plain) == expected[epoch]
    assert rows(plain) == expected[1]
    with pytest.raises(SettingsError, match="data_loader"):
        stream.state_dict()

    counting = loader.stream().data_loader(**options)
    counting.set_epoch(1)
    assert rows(islice(counting, 4)) == expected[1][:4]
    resumed = loader.stream().data_loader(**options)
    resumed.load_state_dict(counting.state_dict())
    assert rows(resumed) == expected[1][4:]
    resumed.set_epoch(2)
    assert (len(resumed), rows(resumed)) == (count, expected[2])


@pytest.mark.parametrize("persistent", [slow(False), True])
def test_workers_take_turns_and_follow_the_epoch_and_the_state(data, persistent):
    options = {"num_workers": 3, "persistent_workers": persistent, "multiprocessing_context": "fork"}
    assert Forked(read_in_workers, data, options, None).finish().ok


@pytest.mark.slow
def test_workers_read_a_dataset_on_an_object_store(s3, tmp_path):
    assert pack(put(tmp_path / "a.jsonl", stories(6)), s3, "--shard-size", "400").ok
    options = {"num_workers": 2, "multiprocessing_context": "fork"}
    assert Forked(read_in_workers, s3, options, tmp_path / "cache").finish().ok


def collect_in_a_worker(url):
    storage.stat(url)
    client = weakref.ref(filesystem(url))
    if not (worker := os.fork()):
        gc.collect()
        os._exit(client() is None)
    assert os.waitpid(worker, 0)[1] == 0


def test_a_forked_worker_leaves_its_parents_client_open(s3):
    assert Forked(collect_in_a_worker, s3).finish().ok
