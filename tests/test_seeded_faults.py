"""Seeded faults across pack, train and gc, on a disk and on S3. `make test-faults` runs 1,000.

After each, the same command reaches the unbroken result. Only for a damaged or deleted file may it refuse instead, with
that file's name and a remedy, and then nothing else may be lost: with the file put back, it reaches that result.
"""

import functools
import random
import re
import shutil
from dataclasses import replace

import pytest

from formats import storage
from runner.train.checkpoints import PARTS, read_part
from runner.train.folder import Run
from runner.train.ranks.world import ALONE
from tests.support.commands import losses, pack, pack_arguments, runner, tokenmill
from tests.support.faults import FOREVER, Fault, strike_on_disk, strike_on_store
from tests.support.faulty_model import MODEL
from tests.support.files import jsonl, put, stories
from tests.support.jobs import begun
from tests.support.runs import train_arguments
from tokenmill import open_dataset

DAMAGE = ("flipped bit", "deletion")
KINDS = {
    "disk": ("kill", "full disk", *DAMAGE, *DAMAGE),
    "s3": ("kill", "5xx", "5xx after the work", "stall", "drop", *DAMAGE),
}
PACK_FLAGS = ("--task-size", "20kB", "--val-fraction", 0.05, "--on-error", "skip", "--max-rejected", 0.5)
REMEDY = re.compile(r"Restore|[Rr]un the same|`tokenmill (pack|import)")


def pytest_generate_tests(metafunc):
    """Seed 2 is the quick one: it kills `gc` on a disk."""
    seeds = range(metafunc.config.getoption("--faults"))
    metafunc.parametrize("seed", [pytest.param(seed, marks=[] if seed == 2 else pytest.mark.slow) for seed in seeds])


def files_below(root):
    """List the finished files."""
    return sorted(file.url.removeprefix(f"{root}/") for file in storage.walk(root) if "/.partial-" not in file.url)


def run_here(command):
    return {"tokenmill": tokenmill, "runner": runner}[command[0]](*command[1:])


class Packing:
    """Two more files are appended to a dataset."""

    def __init__(self, corpus, start):
        self.corpus = corpus
        assert pack(corpus / "0.jsonl", start / "data", *PACK_FLAGS).ok

    def command(self, root, scratch):
        return ["tokenmill", *pack_arguments(self.corpus, f"{root}/data", *PACK_FLAGS)]

    def inspect(self, root):
        return tokenmill("verify", f"{root}/data")

    def outcome(self, root):
        return open_dataset(f"{root}/data").id

    def check_the_rest(self, root, unbroken):
        for folder in ("data/shards", "data/manifests"):
            assert files_below(f"{root}/{folder}") == files_below(f"{unbroken}/{folder}")


class Collecting(Packing):
    """The older of two versions is removed, beside a job that is under way."""

    def __init__(self, corpus, start):
        assert pack(corpus, start / "data", *PACK_FLAGS, "--lowercase").ok
        assert pack(corpus / "0.jsonl", start / "data", "--task-size", "20kB", "--overwrite").ok
        worker, tasks = begun(corpus / "[01].jsonl", start / "data")
        worker.do_task(0, tasks[-1], 1)

    def command(self, root, scratch):
        return ["tokenmill", "gc", f"{root}/data", "--keep", 1, "--yes"]

    def check_the_rest(self, root, unbroken):
        """More may stay: once a version's manifest is gone, its files could be the job's."""
        assert set(files_below(root)) >= set(files_below(unbroken))


class Training:
    """A run saves four times, validates twice, and keeps two checkpoints."""

    def __init__(self, corpus, start):
        assert pack(corpus, start / "data", *PACK_FLAGS).ok

    def command(self, root, scratch):
        flags = ("--model", MODEL, "--steps", 8, "--save-every", 2, "--keep-last", 2, "--eval-every", 4)
        flags += ("--eval-tokens", 64, "--tensorboard", "--cache-dir", scratch / "cache")
        return ["runner", *train_arguments(f"{root}/data", f"{root}/run", *flags)]

    def inspect(self, root):
        return runner("sample", f"{root}/run")

    def outcome(self, root):
        run = Run(f"{root}/run")
        last = run.state().checkpoints[-1]
        return [{name: value.tolist() for name, value in read_part(run, last, part, ALONE).items()} for part in PARTS]

    def check_the_rest(self, root, unbroken):
        for key in ("loss", "val_loss"):
            assert losses(f"{root}/run", key) == losses(f"{unbroken}/run", key)
        assert len(storage.walk(f"{root}/run/checkpoints")) == 2 * len(Run(f"{root}/run").state().checkpoints)


class Trials:
    """Runs one kind of work from the same start, again and again."""

    def __init__(self, work_type, corpus, folder):
        self.start, self.operations = folder / "start", {}
        self.work, self.unbroken = work_type(corpus, self.start), str(folder / "unbroken")
        self.reset(self.unbroken)
        assert run_here(self.work.command(self.unbroken, folder)).ok
        self.outcome = self.work.outcome(self.unbroken)

    def reset(self, root):
        for file in storage.walk(root):
            storage.delete(file.url)
        for name in files_below(str(self.start)):
            storage.write(f"{root}/{name}", (self.start / name).read_bytes())

    def strike(self, fault, root, scratch, server):
        self.reset(root)
        shutil.rmtree(scratch / "cache", ignore_errors=True)
        command = self.work.command(root, scratch)
        return strike_on_store(fault, command, server) if server else strike_on_disk(fault, command, root)

    def strike_at_random(self, kind, rng, root, scratch, server):
        """Strike at any of the operations of an unbroken run. Threads make their number vary a little."""
        if server not in self.operations:
            result, self.operations[server] = self.strike(Fault("none", 0), root, scratch, server)
            assert result.ok
        moment = 1 + int(rng.random() * self.operations[server])
        length = 1 if kind == "kill" else rng.choice([1, 3, 12, FOREVER])
        fault = Fault(kind, moment, length, room=rng.choice([0, 100, 5000, 50_000]))
        while True:
            result, operations = self.strike(fault, root, scratch, server)
            if operations >= fault.moment:
                print(fault, "ended with", result)
                assert "Traceback" not in result.err
                return
            fault = replace(fault, moment=operations)


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    corpus = tmp_path_factory.mktemp("corpus")
    for number in range(3):
        put(corpus / f"{number}.jsonl", stories(120)[number * 40 : number * 40 + 40])
    put(corpus / "2.jsonl", (corpus / "2.jsonl").read_bytes() + b"{broken\n" + jsonl(["The end."]))
    return functools.cache(lambda work: Trials(work, corpus, tmp_path_factory.mktemp("trials")))


def damage_any_file(kind, rng, root):
    """Damage a file, and give its URL and what it held. Each folder is as likely, so that few files are not rare."""
    files = [file.url for file in storage.walk(root) if file.size or kind == "deletion"]
    folder = rng.choice(sorted({url.rpartition("/")[0] for url in files}))
    url = rng.choice(sorted(url for url in files if url.rpartition("/")[0] == folder))
    content = storage.read(url)
    if kind == "deletion":
        storage.delete(url)
    else:
        flipped = bytearray(content)
        flipped[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        storage.write(url, bytes(flipped))
    return url, content


def test_after_a_fault_the_same_command_reaches_the_unbroken_result(seed, trials, tmp_path, request, record_property):
    rng, trial = random.Random(seed), trials((Packing, Training, Collecting)[seed % 3])
    store = rng.choice(list(KINDS))
    kind, work = rng.choice(KINDS[store]), trial.work
    server = request.getfixturevalue("s3_server") if store == "s3" else None
    root = f"{request.getfixturevalue('s3')}/root" if server else str(tmp_path / "root")
    command = work.command(root, tmp_path)

    if kind not in DAMAGE:
        trial.strike_at_random(kind, rng, root, tmp_path, server)
        assert run_here(command).ok
        assert work.inspect(root).ok
        assert work.outcome(root) == trial.outcome
        work.check_the_rest(root, trial.unbroken)
        record_property("fault", f"{kind}: went on")
        return

    if rng.random() < 0.7:
        trial.strike_at_random("kill", rng, root, tmp_path, server)
    else:
        trial.reset(root)
        assert run_here(command).ok
    url, content = damage_any_file(kind, rng, root)
    print(kind, "of", url)
    result = run_here(command)
    if result.code == 0:
        result = work.inspect(root)
    record_property("fault", f"{kind}: {'named the file' if result.code else 'went on'}")
    if result.code != 0:
        assert REMEDY.search(result.refused(url.rpartition("/")[2]).err), result.err
        storage.write(url, content)
        assert run_here(command).ok
        assert work.inspect(root).ok
    assert work.outcome(root) == trial.outcome
