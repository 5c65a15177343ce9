"""`runner compare`."""

import re
import shutil
from xml.etree import ElementTree

import tokenmill
from tests.support.commands import metrics, runner
from tests.support.files import ROOT
from tests.support.runs import train


def test_it_shows_what_differs_and_draws_every_curve(trained, story_data, tmp_path, monkeypatch):
    branch = tmp_path / "<b>&\x1b[31m"
    assert train(story_data, branch, "--fork", f"{trained}#100", "--steps", 104, "--lr", 1e-3).ok
    monkeypatch.chdir(tmp_path)
    found = runner("compare", trained, branch, "--json").json
    assert found["settings"] == {"steps": [150, 104], "lr": [3e-3, 1e-3], "fork": [None, f"{trained}#100"]}
    for run, url in zip(found["runs"], (trained, branch), strict=True):
        last = metrics(url)[-1]
        assert (run["step"], run["loss"], run["val_step"]) == (last["step"], last["loss"], last["step"])
        assert run["validation"] == {str(story_data): last["val_loss"]}

    plot = ElementTree.parse(tmp_path / "comparison.svg").getroot()
    assert {trained.name, "<b>&\\x1b[31m"} <= {element.text for element in plot}
    curves = [element.get("d").split("L") for element in plot if element.get("fill") == "none"]
    assert [len(curve) - 1 for curve in curves[2:]] == [3, 3]
    assert 120 < len(curves[1]) == len(curves[0]) + 150 - 104 < 150
    shown = runner("compare", trained, branch, "--output", "plots/a.svg").ok.out
    assert f"{metrics(branch)[-1]['val_loss']:.4f}" in shown
    assert "\x1b" not in shown
    assert "batch_size" not in shown


def test_a_step_ends_a_run_and_a_run_of_the_release_compares(trained):
    result = tokenmill.compare([f"{trained}#70", ROOT / "tests/golden/run"])
    assert [(run.step, run.val_step) for run in result.runs] == [(70, 50), (3, None)]
    assert (result.settings["hidden"], result.plot) == ([128, 4], None)


def test_mistakes_are_refused(trained, story_data):
    runner("compare", trained, story_data).refused("No run at")
    runner("compare", trained, "--output", trained / "run.json").refused(".svg")


def test_losses_on_different_text_never_share_a_row(trained, story_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy = shutil.copytree(story_data, tmp_path / "copy")
    for name, data, flags in [
        ("moved", copy, ("--seq-len", 64)),
        ("sampled", story_data, ("--eval-tokens", 256)),
        ("longer", story_data, ("--eval-tokens", 256, "--seq-len", 64)),
    ]:
        assert train(data, name, "--steps", 1, *flags).ok
    losses = [f"{metrics(tmp_path / run)[-1]['val_loss']:.4f}" for run in (trained, "moved", "sampled", "longer")]
    shown = runner("compare", trained, "moved", "sampled", "longer").ok.out
    rows = [re.findall(r"\d\.\d{4}", line) for line in shown.partition("validated at step")[2].splitlines()]
    assert list(filter(None, rows)) == [losses[:2], losses[2:3], losses[3:]]
    assert "validated on different text" in shown
    assert 'stroke-width="2.5"' not in (tmp_path / "comparison.svg").read_text()
    assert [tokenmill.compare([trained, run]).same_validation for run in ("moved", "sampled")] == [True, False]
