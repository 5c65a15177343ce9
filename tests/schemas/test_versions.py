"""When a stored document gains a version, its older files still open."""

import json
import shutil

import pytest

import tokenmill
from formats.dataset import manifest
from formats.hashes import with_checksum
from formats.shard import header
from runner.data import steps
from runner.train import folder
from schemas import run
from schemas.manifest import FORMAT_VERSION
from tests.support.files import ROOT

GOLDEN = ROOT / "tests/golden"
# Each table, and the version that is written today.
TABLES = [
    (header.READERS, header.MAJOR),
    (manifest.READERS, FORMAT_VERSION),
    (folder.READERS, run.RUN_VERSION),
    (steps.ORDERS, run.ORDER_VERSION),
]


def test_every_version_up_to_todays_has_a_reader():
    for table, current in TABLES:
        assert list(table) == list(range(1, current + 1))


@pytest.fixture
def golden_run(tmp_path):
    """A copy of the golden run, and a function that changes its `run.json`."""
    path = shutil.copytree(GOLDEN / "run", tmp_path / "run") / "run.json"
    return path.parent, lambda **changes: path.write_text(
        json.dumps(with_checksum(json.loads(path.read_text()) | changes))
    )


def test_a_new_version_is_one_more_entry_and_the_old_one_still_opens(golden_run, monkeypatch):
    url, change = golden_run
    monkeypatch.setitem(folder.READERS, 99, lambda document: folder.READERS[2](document | document["renamed"]))
    old = folder.Run(str(url)).state()
    change(version=99, vocab_size=None, renamed={"vocab_size": old.vocab_size})
    assert folder.Run(str(url)).state().vocab_size == old.vocab_size
    assert folder.Run(str(GOLDEN / "run")).state() == old


@pytest.mark.parametrize(("key", "name"), [("version", "run"), ("order_version", "order")])
@pytest.mark.parametrize("version", [99, "1", [1]])
def test_a_run_of_an_unknown_version_is_refused_by_name(golden_run, key, name, version):
    url, change = golden_run
    change(**{key: version})
    with pytest.raises(tokenmill.TokenmillError, match=f"later release: it has {name} version .*reads 1.*Upgrade"):
        tokenmill.sample(url)


def test_a_reweighted_run_of_version_2_must_repeat_its_last_weights(golden_run):
    url, change = golden_run
    change(version=2, mixture=[{"step": 0, "weights": []}, {"step": 2, "weights": [3]}])
    state = folder.Run(str(url)).state()
    assert (state.mixture_settings.weights, state.mixture_settings.stages, state.skips) == ((3,), (), ())
    assert tokenmill.train(fork=url, output=url.parent / "fork", data=GOLDEN / "dataset").step == 6
