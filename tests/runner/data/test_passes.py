"""Each pass over training data is the next epoch, and each rank finds its own rows."""

import multiprocessing
import pickle
import random
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from schemas.errors import SettingsError
from tests.support.files import numbered, random_lengths, write_dataset
from tests.support.forks import Forked
from tests.support.runs import slow
from tokenmill import Loader


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("passes"), numbered(random_lengths(0, 2)))


def rows(batches):
    return [batch.inputs.tolist() for batch in batches]


def epoch(data, number, rank=0, world_size=1):
    loader = Loader(data, 8, 4, rank=rank, world_size=world_size)
    return rows(loader[number * len(loader) + step] for step in range(len(loader)))


def in_a_process(function, *arguments):
    assert Forked(with_children, function, *arguments).finish().ok


def with_children(function, *arguments):
    multiprocessing.current_process().daemon = False
    function(*arguments)


@pytest.mark.parametrize(
    "make",
    [
        lambda data: Loader(data, 8, 4),
        lambda data: Loader(data, 8, 4, framework="numpy"),
        lambda data: Loader(data, 8, 4).stream(),
        lambda data: Loader(data, 8, 4).stream().data_loader(),
    ],
)
def test_each_pass_is_the_next_epoch_unless_set_epoch_says_otherwise(data, make):
    batches = make(data)
    iter(batches)
    assert rows(batches) == epoch(data, 0) != epoch(data, 1)
    assert rows(islice(batches, 2)) == epoch(data, 1)[:2]
    assert rows(batches) == epoch(data, 2)
    for _ in range(2):
        batches.set_epoch(7)
        assert rows(batches) == epoch(data, 7)
    assert rows(batches) == epoch(data, 8)


def test_validation_is_the_same_in_each_pass(story_data):
    loader = Loader(story_data, 64, 8, split="val", objective="span")
    assert rows(loader) == rows(loader) == rows(loader.stream())


def test_a_state_from_after_an_epoch_goes_on_with_the_next(data):
    loader = Loader(data, 8, 4)
    states = [loader.state_dict() for _ in loader]
    for state, named, expected in [
        (states[1], None, epoch(data, 0)[2:]),
        (states[-1], None, []),
        (loader.state_dict(), None, epoch(data, 1)),
        (loader.state_dict(), 0, []),
    ]:
        resumed = Loader(data, 8, 4)
        resumed.load_state_dict(state)
        if named is not None:
            resumed.set_epoch(named)
        assert rows(pickle.loads(pickle.dumps(resumed))) == rows(resumed) == expected


def test_a_state_of_the_release_loads(data):
    stream = Loader(data, 8, 4).stream()
    state = stream.state_dict()
    stream.load_state_dict({"epoch": 1, "batches": 2, "settings": state["settings"] | {"overlong": "drop"}})
    assert rows(stream) == epoch(data, 1)[2:]


def read_through_data_loaders(data, is_stream):
    rng, loader = random.Random(0), Loader(data, 8, 4)
    dataset = loader.stream() if is_stream else loader
    readers = [
        DataLoader(dataset, None, num_workers=workers, persistent_workers=persists, multiprocessing_context="fork")
        for workers, persists in ((1, False), (2, True), (3, False))
    ]
    for number in range(12):
        count = rng.choice([1, None])
        batches = rng.choice([*readers, dataset, DataLoader(dataset, None)])
        assert rows(islice(batches, count)) == epoch(data, number)[:count]


@pytest.mark.parametrize("is_stream", [False, slow(True)])
def test_passes_go_on_through_plain_data_loaders_with_any_workers(data, is_stream):
    in_a_process(read_through_data_loaders, data, is_stream)


def as_a_rank(loader, data, rank, store, context):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    batches = DataLoader(loader, None, num_workers=1, multiprocessing_context=context)
    for number in range(2):
        assert rows(batches) == epoch(data, number, rank, 2)
        dist.barrier()
    assert rows(loader) == epoch(data, 2, rank, 2)
    assert rows([Loader(data, 8, 4, world_size=1)[0]]) == epoch(data, 0)[:1]


def start_ranks(data, store, context):
    loader = Loader(data, 8, 4)
    ranks = [
        multiprocessing.get_context(context).Process(target=as_a_rank, args=(loader, data, rank, store, context))
        for rank in range(2)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0]


@pytest.mark.slow
def test_a_loader_from_before_the_ranks_started_gives_each_its_rows_and_its_epochs(data, tmp_path):
    in_a_process(start_ranks, data, tmp_path / "store", "fork")


@pytest.mark.slow
def test_so_it_does_where_ranks_and_workers_are_no_forks(data, tmp_path):
    start_ranks(data, tmp_path / "store", "forkserver")


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, (1, 2)),
        ({"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"}, (2, 3)),
        ({"PMI_RANK": "0", "PMI_SIZE": "2"}, (0, 2)),
        ({"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4"}, (3, 4)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, (0, 1)),
    ],
)
def test_the_rank_is_the_launchers_unless_it_is_given(data, monkeypatch, variables, place):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    rank, size = place
    for given in ({}, {"rank": rank}, {"world_size": size}):
        assert rows(Loader(data, 8, 4, **given)) == epoch(data, 0, rank, size)
    assert len(Loader(data, 8, 4, rank=0, world_size=1)[0].inputs) == 4
    for given in ({"rank": rank + 1}, {"world_size": size + 1}):
        with pytest.raises(SettingsError, match="Give rank and world_size, or neither"):
            Loader(data, 8, 4, **given)[0]


def test_a_batch_unpacks_into_inputs_and_targets(data):
    inputs, targets = batch = Loader(data, 8, 4)[0]
    assert torch.equal(inputs, batch.inputs)
    assert torch.equal(targets, batch.targets)
