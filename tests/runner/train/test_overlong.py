"""No chat or pair is lost to a short row unless the user says so, and no run trains on nothing."""

import re

import pytest

from schemas.errors import SettingsError
from tests.support.commands import losses, metrics, pack, runner
from tests.support.files import put, stories
from tests.support.runs import as_version_3, train
from tokenmill import Loader, open_dataset


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Questions of 9 tokens or more, with answers that fit a row of 32 and answers that do not."""
    folder = tmp_path_factory.mktemp("overlong")
    records = [
        {"prompt": "Где живёт?", "completion": text[: 20 + 200 * (number % 3 == 0)]}
        for number, text in enumerate(stories(30))
    ]
    source = put(folder / "a.jsonl", records)
    assert pack(source, folder / "data", "--kind", "pairs", "--shard-size", 600, "--val-fraction", 0.3).ok
    return folder / "data"


def targets_in(loader):
    return sum(int((batch.targets != -100).sum()) for batch in loader)


def test_the_refusal_has_the_share_that_would_be_lost_and_the_shortest_row_that_fits(pairs):
    with pytest.raises(SettingsError, match="--overlong drop or --overlong truncate") as refusal:
        Loader(pairs, 32, 4)
    share, fits = re.search(r"hold (\S+) of its targets. Give --seq-len (\d+)", str(refusal.value)).groups()
    every = sum(int(documents.targets.sum()) for documents in open_dataset(pairs).batches())
    assert share == f"{1 - targets_in(Loader(pairs, 32, 4, overlong='drop')) / every:.1%}"
    assert targets_in(Loader(pairs, int(fits), 4)) == targets_in(Loader(pairs, 32, 4, packing="concat")) == every
    with pytest.raises(SettingsError, match="longer than a row"):
        Loader(pairs, int(fits) - 1, 4)


def test_train_and_eval_refuse_too_and_take_the_flag(pairs, trained, story_data, tmp_path):
    train(pairs, tmp_path / "run").refused("Split 'train'", "--overlong")
    train(story_data, tmp_path / "run", "--val-data", pairs).refused("Split 'val'", "--overlong")
    runner("eval", trained, pairs).refused("Split 'val'", "--overlong")
    for rule in ("drop", "truncate"):
        scores = runner("eval", trained, pairs, "--overlong", rule, "--json").json
        assert scores["tokens"] == targets_in(Loader(pairs, 32, 4, split="val", overlong=rule))


def test_a_fork_that_adds_overlong_examples_can_take_the_remedy(pairs, trained, story_data, tmp_path):
    flags = ("--fork", trained, "--steps", 151)
    train([story_data, pairs], tmp_path, *flags).refused("--overlong")
    assert train([story_data, pairs], tmp_path, *flags, "--overlong", "truncate").ok


def test_a_run_of_the_release_resumes_with_the_rule_that_it_stored(pairs, tmp_path):
    assert train(pairs, tmp_path, "--steps", 4, "--overlong", "drop", "--stop-after", 2).ok
    as_version_3(tmp_path)
    train(pairs, tmp_path, "--steps", 4, "--overlong", "truncate").refused("overlong", "drop")
    assert "longer than a row: dropped" in train(pairs, tmp_path, "--steps", 4).ok.out


@pytest.mark.parametrize("rule", ["drop", "truncate"])
def test_rows_without_any_target_are_an_error(pairs, tmp_path, rule):
    train(pairs, tmp_path, "--seq-len", 8, "--overlong", rule).refused("no row has a target", "Give --seq-len")


def test_a_step_without_a_target_shows_no_loss_and_a_run_of_such_steps_fails(tmp_path):
    records = [{"prompt": text, "completion": "Yes."} for text in [*stories(40), "Is it?"]]
    assert pack(put(tmp_path / "a.jsonl", records), tmp_path / "data", "--kind", "pairs").ok
    flags = ("--seq-len", 16, "--batch-size", 1, "--overlong", "truncate")
    failed = train(tmp_path / "data", tmp_path / "short", *flags, "--steps", 2).refused(
        "No step of the run had a target"
    )
    whole = train(tmp_path / "data", tmp_path / "whole", *flags).ok
    (loss,) = (line["loss"] for line in metrics(tmp_path / "whole") if line["step_tokens"])
    assert losses(tmp_path / "whole") == [loss]
    assert f"loss {loss:.4f}." in whole.out
    assert "0.0000" not in failed.err + whole.err


def test_the_releases_default_rule_does_not_reach_further_data(pairs, story_data, tmp_path):
    parent, flags = tmp_path / "parent", ("--fork", tmp_path / "parent", "--steps", 2)
    assert train(story_data, parent, "--steps", 1, "--overlong", "drop").ok
    assert runner("eval", parent, pairs).ok
    assert train([story_data, pairs], tmp_path / "chosen", *flags).ok
    as_version_3(parent)
    runner("eval", parent, pairs).refused("--overlong")
    train([story_data, pairs], tmp_path / "fork", *flags).refused("--overlong")
    assert train([story_data, pairs], tmp_path / "fork", *flags, "--overlong", "drop").ok
    assert train([story_data, pairs], tmp_path / "longer rows", *flags[2:], "--init-from", parent, "--seq-len", 256).ok
    assert train([story_data, story_data], tmp_path / "no chats", *flags).ok
