"""The two promises, held against the release's own code, which is taken from the repository's history."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import tokenmill
from tests.release import program
from tests.support.files import ROOT, TOKENIZER, jsonl, put, stories

RELEASES = ["f09a7558d86447999535b220d3fd9aa84f2ac852", "b6fb3e72fa7c2fcdf70cf88ca3dea1387570aeb2"]


def assert_holds(old, new, place="what the program saw"):
    """Today's answer may have more keys than the release's, and must be equal in all else."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(value, new[key], f"{place}: {key}")
    elif isinstance(old, list):
        for old_item, new_item in zip(old, new, strict=True):
            assert_holds(old_item, new_item, place)
    else:
        assert new == old, place


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_program_of_the_release_gives_its_results_and_goes_on_from_its_files(tmp_path, monkeypatch, release):
    archive = subprocess.run(["git", "archive", release], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the release's commit")
    code, inputs, begun, work = (tmp_path / name for name in ("code", "inputs", "begun", "work"))
    code.mkdir()
    subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
    texts = stories(100)
    put(inputs / "first/a.jsonl", jsonl(texts[:60]) + b"{a bad record\n")
    put(inputs / "second/b.jsonl", texts[60:80])
    put(inputs / "more.jsonl", texts[80:])
    put(inputs / "train.yaml", b"seq_len: 32\nbatch-size: 4\nsteps: 6\nwarmup: 2\nlr: 1e-3\nobjective: prefix\n")
    shutil.copy(TOKENIZER, inputs)

    def start_from(folder):
        """Every phase works at one path, with the inputs' times kept, since a task's key covers both."""
        shutil.rmtree(work, ignore_errors=True)
        monkeypatch.chdir(shutil.copytree(folder, work))

    start_from(inputs)
    env = os.environ | {"PYTHONPATH": str(code)}
    released = json.loads(subprocess.check_output([sys.executable, program.__file__, begun], env=env))
    assert released["code"].startswith(str(code))
    assert released["go_on"]["append"]["tasks"] == {"run": 1, "reused": 3}
    assert released["go_on"]["resume"]["tasks"] == {"run": 0, "reused": 3}
    assert "jobs spared: 1" in released["go_on"]["spared"]

    start_from(inputs)
    assert_holds(released["begin"], program.begin())
    start_from(begun)
    if release == RELEASES[0]:  # Its receipts have no checksum, so their tasks run again.
        released["go_on"]["append"]["tasks"] = {"run": 4, "reused": 0}
        released["go_on"]["resume"]["tasks"] = {"run": 3, "reused": 0}
    assert_holds(released["go_on"], program.go_on())

    with_columns = shutil.copytree(ROOT / "tests/golden/columns", tmp_path / "columns")
    gc = [sys.executable, "-m", "pipelines", "gc", with_columns, "--grace", "0", "--yes"]
    subprocess.run(gc, env=env, check=True)
    assert sorted(os.listdir(with_columns / "columns")) == sorted(os.listdir(ROOT / "tests/golden/columns/columns"))
    assert release == RELEASES[0] or "label" in tokenmill.verify(with_columns).columns  # That one knows no drops.
