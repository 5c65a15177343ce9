"""A recipe's trials: the held-out text, the check for copies of it, the runs and the verdict."""

import json
import math
import random
import shutil
import signal
import statistics
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

import tokenmill
from pipelines.recipe.trials import runs, trial, verdict
from runner.models.configs import PRESETS
from schemas.train import PRESET_NAMES
from tests.support import commands
from tests.support.curation import edited, made_up, made_up_chinese, rewrapped, texts_of
from tests.support.files import SAMPLE, SENTENCEPIECE, put, stories
from tests.support.recipes import Project

RECIPE = """\
output: out
datasets:
  books: {pack: books, tokenizer: tokenizer.json}
  raw: {pack: crawl, tokenizer: tokenizer.json}
  clean: {curate: raw, min-tokens: 100}
trials:
  t: {train: [raw, clean], judge-on: books, seeds: 2, steps: 3, seq-len: 32, batch-size: 4, device: cpu}
"""
BOOKS = [
    made_up(100, 400),
    made_up(101, 30),
    made_up_chinese(102),
    "def area(width, height):\n\treturn " + made_up(103, 9),
    " ".join(map(str, range(300))),
    "Да, конечно.",
]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project", RECIPE)


@pytest.fixture
def asked(monkeypatch):
    """The runs that a build asks for. None is trained: each scores its seed."""
    asked = []

    def run_all(wanted, on_score, reporter):
        asked.extend(wanted)
        for run in wanted:
            put(Path(run.url, "run.json"), b"{}")
            on_score(run, runs.Score(bits_per_byte=run.flags["seed"], tokens=100, epochs=1.5))

    monkeypatch.setattr(trial, "run_all", run_all)
    return asked


@pytest.mark.parametrize(
    ("copy", "line"),
    [
        (BOOKS[1], 2),
        (rewrapped(BOOKS[1].upper()), 2),
        (f"{made_up(1, 500)} {BOOKS[1]} {made_up(2, 500)}", 2),
        (" ".join(BOOKS[0].split()[100:130]), 1),
        (f"{made_up(1, 500)} {' '.join(BOOKS[0].split()[200:255])}", 1),
        (edited(BOOKS[0], 0.04, 0), 1),
        (BOOKS[2], 3),
        (BOOKS[3], 4),
        (BOOKS[4], 5),
        (BOOKS[5] + "\n", 6),
    ],
    ids=["whole", "rewrapped", "within", "excerpt", "passage", "edited", "chinese", "code", "numbers", "short"],
)
def test_a_copy_of_the_held_out_text_is_refused_and_the_remedy_works(project, asked, copy, line):
    put(project.folder / "books/b.jsonl", BOOKS)
    put(project.folder / "crawl/z.jsonl", [made_up(7), copy])
    project.build().refused("line 7", "raw has 1 training document", "z.jsonl, line 2", f"b.jsonl, line {line}")
    assert asked == []
    project.edit("pack: crawl,", "pack: crawl, decontaminate: books,")
    assert project.build().ok
    assert len(asked) == 4


def test_shared_sentences_are_no_copies_but_a_story_among_its_like_is(project, asked):
    put(project.folder / "books/b.jsonl", stories()[:100])
    put(project.folder / "crawl/a.jsonl", stories()[100:])
    project.edit("min-tokens: 100", "min-tokens: 50")
    assert project.build().ok
    put(project.folder / "crawl/z.jsonl", stories()[:100])
    project.build().refused("raw has 100 training documents")


def test_a_dataset_is_judged_on_its_validation_split_and_never_on_what_it_trains_on(project, asked):
    project.edit("judge-on: books", "judge-on: raw")
    project.build().refused("raw is the held-out dataset itself")
    project.edit("pack: crawl,", "pack: crawl, val-fraction: 0.2,")
    raw = project.datasets()["raw"]["url"]
    assert texts_of(asked[0].held_out) == texts_of(raw, "val")


def test_each_tokenizer_gets_the_same_text_and_one_that_changes_it_is_refused(project, asked):
    put(project.folder / "books/b.jsonl", BOOKS + [f"{made_up(seed, 30)} Über" for seed in range(200, 220)])
    project.edit("{curate: raw, min-tokens: 100}", f"{{pack: crawl, tokenizer: {SENTENCEPIECE}}}")
    project.edit("seeds: 2", "seeds: 1, eval-tokens: 900")
    assert "one seed cannot tell" in project.build().ok.out
    one, other = (tokenmill.open_dataset(run.held_out) for run in asked)
    assert (one.vocab_size, other.vocab_size) == (600, 560)
    assert texts_of(asked[0].held_out) == texts_of(asked[1].held_out)
    assert 1 < len(one) < 26
    project.edit(f"{SENTENCEPIECE}", "tokenizer.json, lowercase: true")
    project.build().refused("tokenizer of clean changes the held-out text", "b.jsonl, line")
    project.edit("{pack: books,", "{pack: books, lowercase: true,")
    project.edit("train: [raw, clean]", "train: raw")
    project.build().refused("held-out dataset's tokenizer loses letter case")


def test_only_missing_runs_are_trained(project, asked):
    assert "4 models would be trained" in project.build("--dry-run").ok.out
    assert "repeated for 1.50 epochs" in project.build().ok.out
    assert [(run.title, run.flags["steps"]) for run in asked] == [
        (f"t, {name}, seed {seed}", 3) for seed in (0, 1) for name in ("raw", "clean")
    ]
    project.edit("seeds: 2", "seeds: 3")
    assert project.build("--json", "--dry-run").json["verdicts"]["t"]["trained"] == 2
    project.edit("train: [raw, clean]", "train: [raw, clean, raw]")
    result = project.build("--json").json
    assert {name: arm["bits_per_byte"] for name, arm in result["trials"]["t"].items()} == {
        "raw": [0, 1, 2],
        "clean": [0, 1, 2],
        "raw#2": [3, 4, 5],
    }
    assert len(asked) == len({run.url for run in asked}) == 9
    shutil.rmtree(asked.pop().url)
    assert project.build("--json").json["verdicts"]["t"]["trained"] == 1
    project.edit("steps: 3, ", "")
    clean = project.datasets()["clean"]["url"]
    assert {run.flags["tokens"] for run in asked[9:]} == {tokenmill.open_dataset(clean).num_tokens}


def test_the_repeats_within_a_mixture_are_told(project, asked):
    project.edit("clean: {curate: raw, min-tokens: 100}", "often: {mix: raw, tokens: 100k}\n  clean: {mix: often}")
    result = project.build("--json").json
    repeats = 100_000 / tokenmill.open_dataset(result["datasets"]["raw"]["url"]).num_tokens
    assert [arm["repeats"] for arm in result["trials"]["t"].values()] == [1, pytest.approx(repeats, rel=1e-3)]
    assert "clean is a mixture with repeats" in project.build().ok.out


def test_a_models_config_is_part_of_its_run_and_of_the_lock(project, asked):
    project.edit("seeds: 2", "seeds: 1, model: shape.json")
    for size in (b"1", b"2", b"1"):
        put(project.folder / "shape.json", size)
        assert project.build().ok
    assert len(asked) == len({run.url for run in asked}) == 4
    assert "shape.json" in json.loads((project.folder / "study.lock").read_text())["trials"]["t"]["files"]["model"]
    assert tuple(PRESETS) == PRESET_NAMES


@pytest.mark.slow
def test_a_result_is_the_runners_own_in_bits_for_each_byte_of_the_text(project, tmp_path):
    put(project.folder / "books/b.jsonl", BOOKS)
    project.edit("{curate: raw, min-tokens: 100}", f"{{pack: crawl, tokenizer: {SENTENCEPIECE}}}")
    project.edit("seeds: 2, steps: 3", "seed: 5, seeds: 1, tokens: 20k")
    result = project.build("--json").json
    size = len("".join(BOOKS).encode())
    for name, tokenizer in (("raw", project.folder / "tokenizer.json"), ("clean", SENTENCEPIECE)):
        arm, data = result["trials"]["t"][name], result["datasets"][name]["url"]
        steps = len(commands.metrics(Path(arm["runs"][0])))
        own = tokenmill.train(data, output=tmp_path / name, seed=5, steps=steps, seq_len=32, batch_size=4)
        books = tokenmill.pack(project.folder / "books", output=tmp_path / f"{name}-books", tokenizer=tokenizer)
        found = tokenmill.evaluate(own.url, books.url, split="train")
        assert arm["bits_per_byte"] == [pytest.approx(found.loss * found.tokens / math.log(2) / size, rel=0.01)]
        assert arm["epochs"] == pytest.approx(20_000 / tokenmill.open_dataset(data).num_tokens, rel=0.015)


@pytest.mark.slow
def test_chats_are_tried_and_the_runners_error_is_told(project):
    flags = "tokenizer: tokenizer.json, kind: chat, add-token: ['<|im_start|>', '<|im_end|>']"
    chats = (SAMPLE / "chats.jsonl").read_text().replace("otter", "Выдра").splitlines(keepends=True)
    put(project.folder / "crawl/a.jsonl", "".join(chat for chat in chats if "Выдра" not in chat).encode())
    put(project.folder / "books/b.jsonl", "".join(chat for chat in chats if "Выдра" in chat).encode())
    project.edit("tokenizer: tokenizer.json", flags)
    project.edit("min-tokens: 100", "sample: 0.5")
    project.edit("train: [raw, clean], judge-on: books, seeds: 2", "train: raw, judge-on: books, seeds: 1")
    project.edit("seq-len: 32", "seq-len: 32, overlong: drop")
    project.build().refused("held-out examples are longer than a row of 32")
    put(project.folder / "crawl/z.jsonl", [{"messages": [{"role": "assistant", "content": made_up(1, 200)}]}])
    project.edit("seq-len: 32, overlong: drop", "seq-len: 128")
    project.build().refused("t, raw, seed 0", "--overlong")
    project.edit("seq-len: 128", "overlong: drop")
    project.edit("steps: 3", "tokens: 20k")
    arm = project.build("--json").json["trials"]["t"]["raw"]
    assert arm["tokens"] == pytest.approx(20_000, rel=0.03)
    assert len(commands.metrics(Path(arm["runs"][0]))) * 4 * 256 > 21_000  # The rows have padding.


MODEL = b"""
import os, pathlib, time, torch

class Model(torch.nn.Embedding):
    def forward(self, inputs, positions, mask):
        return super().forward(inputs)

def build(vocab_size, seq_len):
    print("building")
    here = pathlib.Path(__file__).parent
    (here / f"gpu-{os.environ.get('CUDA_VISIBLE_DEVICES')}").write_text(str(os.getpid()))
    deadline = time.monotonic() + 80
    while len(list(here.glob("gpu-*"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.05)
    return Model(vocab_size, vocab_size)
"""


@pytest.mark.slow
def test_with_several_gpus_runs_go_side_by_side(project, monkeypatch):
    """Each model waits for the other. Without such GPUs, the runs use the CPU."""
    monkeypatch.setattr(runs, "visible_gpus", lambda: ["13", "15"])
    put(project.folder / "waiting.py", MODEL)
    project.edit("seeds: 2", "seeds: 1, model: 'waiting:build'")
    project.edit(", device: cpu", "")
    notes = [line.split(" in ")[0] for line in project.build().ok.err.splitlines() if line.startswith("t, ")]
    assert notes[:2] == ["t, raw, seed 0: training on GPU 13", "t, clean, seed 0: training on GPU 15"]
    assert {path.name for path in project.folder.glob("gpu-*")} == {"gpu-13", "gpu-15"}


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_no_run_outlives_its_build_and_the_next_resumes(project, how):
    put(project.folder / "waiting.py", MODEL)
    project.edit("train: [raw, clean], judge-on: books, seeds: 2", "train: raw, judge-on: books, seeds: 1")
    project.edit("device: cpu", "device: cpu, model: 'waiting:build'")
    process = commands.start("tokenmill", "build", project.path)
    commands.wait_for(lambda: any(path.read_text() for path in project.folder.glob("gpu-*")))
    run = psutil.Process(int(next(project.folder.glob("gpu-*")).read_text()))
    process.send_signal(how)
    commands.finish(process).refused()
    commands.wait_for(lambda: not run.is_running() or run.status() == psutil.STATUS_ZOMBIE, 20)
    put(project.folder / "gpu-other", b"")
    assert len(project.build("--json").json["trials"]["t"]["raw"]["bits_per_byte"]) == 1


@pytest.mark.parametrize(
    ("share", "freedom", "t"),
    [(0.95, 1, 12.706), (0.95, 2, 4.303), (0.95, 4, 2.776), (0.99, 10, 3.169), (0.999, 3, 12.924)],
)
def test_students_quantiles_are_those_of_the_tables(share, freedom, t):
    assert verdict.t_quantile(share, freedom) == pytest.approx(t, abs=1e-3)


@pytest.mark.parametrize("datasets", [2, 4])
def test_noise_alone_seldom_makes_a_difference_and_a_real_one_is_found(datasets):
    chance = random.Random(datasets)

    def winners(shift):
        results = {str(name): [chance.gauss(shift * (name == 0), 1) for _ in range(3)] for name in range(datasets)}
        return [each.better for each in verdict.compare(results, {name: name for name in results}) if each.better]

    assert 0.01 < statistics.fmean(bool(winners(0)) for _ in range(600)) < 0.06
    assert statistics.fmean("0" in winners(-10) for _ in range(100)) > 0.9
    assert verdict.compare({"a": [1.0, 1.0], "b": [1.0, 1.0]}, {"a": "1", "b": "2"})[0].better is None


def test_a_dataset_is_never_better_than_itself():
    unlikely = {"a": [0.2012, 0.1999, 0.2036], "b": [0.2084, 0.2056, 0.2058]}
    assert [verdict.compare(unlikely, {"a": "1", "b": other})[0].better for other in "12"] == [None, "a"]


def test_the_plot_has_each_seed_and_shows_names_as_text(project, asked):
    plot = ElementTree.fromstring(verdict.plot("a < b", {"<script>": [1.0, 1.2, 1.1], "汉 &": [1.0]}))
    assert len(plot.findall("{*}circle")) == 4
    assert {"a < b", "<script>", "汉 &", "1.1000 \u00b1 0.1000"} <= {text.text for text in plot.findall("{*}text")}
    assert Path(project.build("--json").json["verdicts"]["t"]["plot"]).read_text().count("<circle") == 4
