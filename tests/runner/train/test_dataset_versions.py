"""A run whose dataset gains a version, and loses the one that the run reads."""

import re

import pytest

import tokenmill
from runner.train.folder import Run
from tests.support.commands import pack, runner
from tests.support.files import put, stories
from tests.support.runs import same_bits, train


@pytest.fixture
def grown(tmp_path):
    """A dataset, a run on its first version, and the sources of that version. The dataset has been replaced since."""
    first, data = put(tmp_path / "a.jsonl", stories(20)), tmp_path / "data"
    assert pack(first, data, "--val-fraction", 0.2).ok
    assert train(data, tmp_path / "run", "--steps", 4, "--stop-after", 2).ok
    loader = tokenmill.Loader(data, 32, 6)
    assert pack(put(tmp_path / "b.jsonl", stories(40)[20:]), data, "--val-fraction", 0.2, "--overwrite").ok
    return data, tmp_path / "run", first, loader


def test_a_run_that_is_made_longer_hears_of_the_newer_version_and_how_to_read_it(grown, tmp_path):
    data, run, _, _ = grown
    assert "newer version" not in train(data, run, "--steps", 4).ok.err
    warning = train(data, run, "--steps", 5, "--extend").ok.err
    parent, newer = re.search(r"newer version.*--fork (\S+), add (\S+) after", warning).groups()
    forked = train([data, newer], tmp_path / "fork", "--fork", parent, "--weights", "0,1", "--steps", 6).ok
    assert "newer version" not in forked.err
    rows = tokenmill.batch(tmp_path / "fork", step=6).rows
    assert {document.file for row in rows for document in row.documents} == {"b.jsonl"}


def test_each_command_names_a_retired_version_and_a_remedy_that_works(grown, tmp_path):
    data, run, first, loader = grown
    tokenmill.gc(data, keep=1, grace=0)
    for refusal in (
        train(data, run, "--steps", 4),
        train(data, tmp_path / "fork", "--fork", run),
        runner("train", "--fork", run, "--output", tmp_path / "fork"),
        runner("batch", run, "--step", 1),
        runner("find", run, "otter"),
    ):
        assert "#ID" not in refusal.refused("`tokenmill gc`", "pack the same inputs", "--init-from").err
    with pytest.raises(tokenmill.TokenmillError, match="retired .* while it was being read"):
        loader[0]

    assert train(data, tmp_path / "anew", "--init-from", run, "--steps", 1).ok
    assert pack(first, tmp_path / "again", "--val-fraction", 0.2).ok
    for output in (run, tmp_path / "unbroken"):
        assert train(tmp_path / "again", output, "--steps", 4).ok
    assert same_bits(run, tmp_path / "unbroken")
    assert runner("find", run, "otter").ok


def test_a_run_goes_on_without_the_version_that_it_validated_on_and_says_so(grown, story_data, tmp_path):
    data, run, _, _ = grown
    flags = ("--steps", 4, "--val-data")
    (pinned,) = Run(str(run)).existing_state().locations
    assert train(story_data, tmp_path / "other", *flags, pinned, "--stop-after", 1).ok
    tokenmill.gc(data, keep=1, grace=0)
    assert "validated on is gone" in train(story_data, tmp_path / "other", *flags, data).ok.err
