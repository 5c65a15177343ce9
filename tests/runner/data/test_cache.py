"""Training data from a remote store, through a bounded cache."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import threading
from collections import Counter

import pytest
import torch

from runner.data.shards import Cache, RemoteShard
from schemas.errors import DamagedError, SettingsError
from tests.support.commands import wait_for
from tests.support.files import ROOT, flip, folder_size, numbered, write_dataset
from tests.support.forks import Forked
from tokenmill import Loader


@pytest.fixture
def remote(web, tmp_path):
    """Opens loaders on 16 shards that `web` serves, with room for four in the cache."""
    write_dataset(web.folder, numbered([[100, 61]] * 16))
    size = next(web.folder.glob("shards/*")).stat().st_size
    with contextlib.ExitStack() as stack:

        def loader(url=web.url, **options):
            options = {"shuffle_window": 2 * size, "cache_size": 4 * size, "cache_dir": tmp_path / "cache"} | options
            return stack.enter_context(contextlib.closing(Loader(url, 8, 4, **options)))

        loader.bound = 4 * size
        yield loader


def downloads(web):
    return Counter(path for _, path, _ in web.requests if path.endswith(".tok"))


def test_two_ranks_share_a_small_cache_and_get_the_local_batches(remote, web, tmp_path):
    ranks, local = [remote(rank=rank, world_size=2) for rank in range(2)], remote(web.folder)
    for step in range(len(local)):
        assert torch.equal(torch.cat([rank[step].inputs for rank in ranks]), local[step].inputs)
        assert 0 < folder_size(tmp_path / "cache") <= remote.bound
        if step == 0:
            wait_for(lambda: len(list(tmp_path.glob("cache/*.tok"))) == 4)
            assert len(downloads(web)) == 4
    assert 16 <= downloads(web).total() <= 18  # The next epoch's first window is fetched ahead too.


def test_separate_jobs_share_a_cache_that_is_too_small_for_both(remote, web):
    results = {}

    def job(seed):
        results[seed] = all(
            torch.equal(a.inputs, b.inputs)
            for a, b in zip(remote(seed=seed), remote(web.folder, seed=seed), strict=True)
        )

    threads = [threading.Thread(target=job, args=(seed,)) for seed in range(3)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert results == {0: True, 1: True, 2: True}


def test_a_cache_that_cannot_hold_two_windows_is_refused(remote):
    with pytest.raises(SettingsError, match=f"Raise --cache-size to {remote.bound}.*--shuffle-window"):
        remote(cache_size=remote.bound - 1)


def test_a_damaged_copy_is_fetched_again_and_a_damaged_original_is_an_error(remote, web, tmp_path):
    expected = [batch.inputs for batch in remote(cache_size=10**6)]
    for path in tmp_path.glob("cache/*.tok"):
        flip(path, 4200)
    assert all(
        torch.equal(batch.inputs, inputs) for batch, inputs in zip(remote(cache_size=10**6), expected, strict=True)
    )
    assert set(downloads(web).values()) == {2}
    flip(original := next(web.folder.glob("shards/*")), 4200)
    with pytest.raises(DamagedError, match=f"{web.url}/shards/{original.name}"):
        list(remote(cache_dir=tmp_path / "second"))
    original.unlink()
    with pytest.raises(DamagedError, match="missing"):
        list(remote(cache_dir=tmp_path / "second"))


def test_a_killed_download_blocks_nothing_and_other_files_are_left_alone(tmp_path):
    (source := tmp_path / "source").write_bytes(b"tokens")
    folder, shard = tmp_path / "cache", ("a" * 32, str(source), 6)
    code = f"from runner.data.shards import *; Cache({str(folder)!r}, 6).fetch(RemoteShard(*{shard}, input))"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stdin=subprocess.PIPE) as stuck:
        wait_for(lambda: folder_size(folder))
        assert not Cache(str(folder), 6).fetch(RemoteShard("b" * 32, *shard[1:], print))
        stuck.kill()
    (folder / "notes.txt").write_text("mine")
    assert Cache(str(folder), 6).fetch(RemoteShard(*shard, print))
    assert sorted(path.name for path in folder.iterdir()) == [".lock", "a" * 32 + ".tok", "notes.txt"]


def fork_while_the_cache_is_locked(folder):
    with Cache(folder, 1)._locked():
        worker = os.fork()
        if not worker:
            signal.pause()
    try:
        with open(folder / ".lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        os.kill(worker, signal.SIGKILL)


def test_a_worker_that_is_forked_while_the_cache_is_locked_does_not_keep_it_so(tmp_path):
    assert Forked(fork_while_the_cache_is_locked, tmp_path).finish().ok
