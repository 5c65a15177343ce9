"""Each page's examples, run in order in an empty folder, with no network. `make test-manual` runs this."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tokenmill
from tests.support.files import ROOT
from tests.support.manual import PAGES, examples_of


def columns_hold(out):
    assert set(tokenmill.inspect(out / "cleared").dropped_by) == {"blocked", "where"}
    assert b"//notacme.example" in (out / "text/train/train-00000.jsonl").read_bytes()


def scoring_holds(out):
    best, crawl = (tokenmill.open_dataset(out / "scoring" / name) for name in ("best", "crawl"))
    assert best.num_tokens / crawl.num_tokens == pytest.approx(0.1, abs=0.005)
    shares = [np.mean(["otter" in data.decode(ids) for ids in data]) for data in (best, crawl)]
    assert shares[0] == 1 > 2 * shares[1]


def experiments_hold(out):
    runs = tokenmill.compare([out / "lab" / name for name in ("trunk", "mixed", "only")]).runs
    trunk, mixed, only = (run.validation for run in runs)
    # Over ten seeds, the first ratio is at least 10, the second at least 3.5, and the last within 5% of 1.
    stories, answers = (str(out / "lab" / name) for name in ("stories", "answers"))
    assert trunk[answers] > 4 * max(mixed[answers], only[answers])
    assert only[stories] > 2 * mixed[stories]
    assert mixed[stories] == pytest.approx(trunk[stories], rel=0.1)


# What a page says of its examples' results, beyond the output that it shows.
CLAIMS = {"columns.md": columns_hold, "scoring.md": scoring_holds, "experiments.md": experiments_hold}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(not each.exemption for each in examples_of(page))],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run_and_print_what_it_shows(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    env |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.support.manual", page]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    if claim := CLAIMS.get(page.name):
        claim(tmp_path / "out")
