"""Several ranks, in real processes."""

import re
import subprocess
import threading
from collections import Counter

import psutil
import pytest

from formats import storage
from formats.dataset import Snapshot
from tests.support.commands import losses, metrics, pack, runner, wait_for
from tests.support.faulty_model import MODEL
from tests.support.files import ROOT, flip, folder_size, numbered, put, stories, write_dataset
from tests.support.forks import Forked, fork
from tests.support.runs import TINY, TORCHRUN, run_in_turn, start_training, train, train_arguments, train_forked


@pytest.mark.slow
def test_any_ranks_and_micro_batches_give_the_same_losses(story_data, tmp_path):
    flags = ("--steps", 8, "--batch-size", 7, "--eval-every", 4)
    assert train(story_data, tmp_path / "one", *flags).ok
    arguments = train_arguments(
        story_data, tmp_path / "two", *flags, "--micro-batch-size", 3, "--activation-checkpointing"
    )
    subprocess.run([*TORCHRUN, *map(str, arguments)], cwd=ROOT, check=True, capture_output=True, timeout=180)
    for key in ("loss", "val_loss", "tokens", "grad_norm"):
        assert losses(tmp_path / "two", key) == pytest.approx(losses(tmp_path / "one", key), rel=1e-4)


def test_fewer_rows_than_ranks(tmp_path):
    data = write_dataset(tmp_path / "data", numbered([[70]]), val=numbered([[20]]), vocab_size=99)
    assert train(data, tmp_path / "one", "--batch-size", 1).ok
    assert train_forked(data, tmp_path / "two", "--batch-size", 1, "--nproc", 2).ok
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-4)
    found = fork("runner", "eval", tmp_path / "two", data, "--nproc", 2, "--json").finish().json
    assert (found["tokens"], found["loss"]) == (19, pytest.approx(metrics(tmp_path / "one")[-1]["val_loss"], rel=1e-4))


@pytest.mark.slow
def test_the_tiny_model_learns_under_each_objective_in_one_pair_of_processes(story_data, chat_data, tmp_path):
    """Each run makes and releases its own process group, also after the first has failed."""
    runs = {
        "fails": (story_data, "--lr", "1e30"),
        "causal": (story_data, "--document-mask"),
        "prefix": (story_data, "--objective", "prefix"),
        "span": (story_data, "--objective", "span"),
        "chat": (chat_data, "--seq-len", 48),
    }
    commands = [
        train_arguments(data, tmp_path / name, "--steps", 40, "--eval-every", 20, *TINY, *flags)
        for name, (data, *flags) in runs.items()
    ]
    assert Forked(run_in_turn, commands, tmp_path, ranks=2).finish().ok
    for name in list(runs)[1:]:
        first, last = losses(tmp_path / name, "val_loss")[0], losses(tmp_path / name, "val_loss")[-1]
        assert last < first < losses(tmp_path / name)[0] - 1


def test_when_one_rank_fails_all_exit_with_its_error(tmp_path):
    data = write_dataset(tmp_path / "data", numbered([[33]] * 12), vocab_size=999)
    flip(shard := min(data.glob("shards/*")), 4100)
    result = train_forked(data, tmp_path / "run", "--nproc", 2).refused(shard.name)
    assert result.err.count("error:") == 1


@pytest.mark.slow
def test_a_bug_in_one_ranks_model_is_told_once_with_its_traceback(story_data, tmp_path):
    result = train_forked(story_data, tmp_path, "--nproc", 2, "--model", MODEL, env={"FAULT": "bug"})
    assert result.code == 1
    assert re.search(r"(?s)error: Rank 1 failed.*Traceback.*faulty_model.py.*ZeroDivisionError\n$", result.err)
    assert result.err.count("Traceback") == 1


@pytest.mark.slow
def test_a_rank_that_fails_aborts_and_the_job_ends_even_if_that_hangs(story_data, tmp_path):
    faults = {"FAULT": "error", "HANG_ON_LEAVING": "1"}
    result = train_forked(story_data, tmp_path, "--nproc", 2, "--model", MODEL, env=faults)
    result.refused("hanging in abort", "error: The model broke.")
    assert "hanging in destroy" not in result.err


@pytest.mark.slow
def test_the_ranks_of_a_machine_fetch_remote_weights_once(story_data, s3, s3_server, tmp_path, monkeypatch):
    def fetched(*arguments):
        s3_server.requests.clear()
        assert fork("runner", *arguments, "--nproc", 2).finish().ok
        return [path.rpartition("/")[2] for method, path, _ in s3_server.requests if is_fetch(method, path)]

    def is_fetch(method, path):
        return method == "GET" and path.endswith(".safetensors")

    run, flags = f"{s3}/run", ("--steps", 3, "--save-every", 1, "--eval-tokens", 64)
    assert train(story_data, tmp_path / "unbroken", *flags).ok
    assert train(story_data, run, *flags, "--stop-after", 2).ok
    storage.write(f"{run}/checkpoints/00000002-model.safetensors", b"damaged")
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    assert fetched(*train_arguments(story_data, run, *flags)) == [
        f"0000000{name}.safetensors" for name in ("2-model", "1-model", "1-optimizer")
    ]
    assert losses(run) == pytest.approx(losses(tmp_path / "unbroken"), rel=1e-4)
    assert fetched("eval", run, story_data, "--eval-tokens", 64) == ["00000003-model.safetensors"]
    assert runner("export", run, "--output", f"{s3}/model").ok
    tuning = train_arguments(story_data, tmp_path / "tuned", *flags, "--init-from", f"{s3}/model")
    assert fetched(*tuning) == ["model.safetensors"]
    assert list(temporary.glob("tokenmill-*")) == []


@pytest.mark.parametrize("victim", ["rank", "launcher"])
@pytest.mark.slow
def test_when_one_process_is_killed_none_stays(story_data, tmp_path, victim):
    launcher = start_training(story_data, tmp_path, "--nproc", 2, "--epochs", 99)
    wait_for(lambda: (tmp_path / "metrics.jsonl").exists() and (tmp_path / "metrics.jsonl").stat().st_size)
    ranks = psutil.Process(launcher.pid).children()
    assert len(ranks) == 2
    if victim == "rank":
        max(ranks, key=lambda rank: (rank.create_time(), rank.pid)).kill()
        launcher.finish().refused("Rank 1 was ended by SIGKILL")
    else:
        launcher.kill()
    wait_for(lambda: not any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks), 5)


@pytest.mark.slow
def test_an_epoch_from_s3_through_a_cache_a_quarter_of_its_size(s3, s3_server, tmp_path):
    corpus = put(tmp_path / "a.jsonl", stories(500))
    for output in (tmp_path / "data", f"{s3}/data"):
        assert pack(corpus, output, "--shard-size", "5kB").ok
    sizes = Snapshot.open(tmp_path / "data").shards("train").size
    bound, peak, done = int(sizes.sum()) // 4, [0], threading.Event()
    flags = ("--shuffle-window", bound // 2, "--batch-size", 32, *TINY)

    def watch():
        while not done.wait(0.005):
            peak.append(folder_size(tmp_path / "cache"))

    s3_server.requests.clear()
    threading.Thread(target=watch, daemon=True).start()
    result = train_forked(
        f"{s3}/data", f"{s3}/run", *flags, "--cache-dir", tmp_path / "cache", "--cache-size", bound, "--nproc", 2
    )
    done.set()
    assert result.ok
    fetched = Counter(path for method, path, _ in s3_server.requests if method == "GET" and path.endswith(".tok"))
    assert len(fetched) == len(sizes) <= fetched.total() <= len(sizes) * 1.1
    assert bound / 2 < max(peak) <= bound
    assert train(tmp_path / "data", tmp_path / "run", *flags).ok
    remote = losses(f"{s3}/run")
    assert remote == pytest.approx(losses(tmp_path / "run"), rel=2e-3)
