"""`import tokenmill`: the commands' results as objects, with no effect on the caller's process."""

import inspect
import json
import logging
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import pipelines.cli.commands
import runner.cli.commands
import tokenmill
from pipelines.execute.runners import capturing_beam_logs
from tests.support import commands
from tests.support.commands import metrics
from tests.support.files import ROOT, STORIES, TOKENIZER, put
from tests.support.reporters import Heard
from tests.support.runs import same_bits, saved_steps

SMALL = {"seq_len": 32, "batch_size": 6, "device": "cpu"}
WORDS = ROOT / "tests/golden/words.json"
FUNCTIONS = {
    pipelines.cli.commands.app: {
        "import": "import_",
        "train-scorer": "train_scorer",
        "train-tokenizer": "train_tokenizer",
    },
    runner.cli.commands.app: {"eval": "evaluate", "export": "export_model", "find": "find_steps"},
}


def test_each_command_is_a_function_with_a_keyword_for_each_flag():
    for app, renamed in FUNCTIONS.items():
        for name, command in app.commands.items():
            flags = {parameter.name for parameter in command.params} - {"as_json", "yes"}
            assert flags <= inspect.signature(getattr(tokenmill, renamed.get(name, name))).parameters.keys()


def test_results_have_the_keys_of_json(corpus, trained, story_data, tmp_path):
    packed = tokenmill.pack([corpus], output=tmp_path / "a", tokenizer=TOKENIZER, val_fraction=0.1)
    checked, checked_json = (
        tokenmill.check(corpus, tokenizer=TOKENIZER),
        commands.tokenmill("check", corpus, "--tokenizer", TOKENIZER, "--json").json,
    )
    checked_json["projected"]["seconds"] = checked.projected.seconds
    for result, printed in [
        (packed, commands.pack(corpus, tmp_path / "b", "--val-fraction", 0.1).json),
        (checked, checked_json),
        (tokenmill.inspect(story_data), commands.tokenmill("inspect", story_data, "--json").json),
        (tokenmill.evaluate(trained, story_data), commands.runner("eval", trained, story_data, "--json").json),
    ]:
        assert json.loads(json.dumps(result.as_dict())) == printed
        assert all(key in result and getattr(result, key) == result[key] for key in printed)
        assert pickle.loads(pickle.dumps(result)) == result
    assert (packed.documents, packed.records.kept, packed.tasks.reused) == (120, 120, 0)
    assert packed.splits["val"].tokens == tokenmill.open_dataset(packed.url, "val").num_tokens


def test_the_other_commands_give_their_results_as_data(trained, pair_data, story_data, tmp_path):
    shown = tokenmill.show(pair_data, doc=1)
    assert shown.ids == tokenmill.open_dataset(pair_data)[1].tolist()
    assert [passage.role for passage in shown.passages] == ["prefix", "target"]
    assert "".join(passage.text for passage in shown.passages) == shown.text
    exported = tokenmill.export(story_data, to="llmc", output=tmp_path / "llmc")
    assert "cannot hold an index" in exported.warnings[0]
    back = tokenmill.import_(exported.files, output=tmp_path / "back", tokenizer=TOKENIZER)
    assert tokenmill.verify(back.url).tokens == tokenmill.inspect(story_data).tokens
    assert tokenmill.gc(back.url, keep=1).kept == [back.id]
    assert tokenmill.sample(trained, prompt="The shy otter", max_tokens=3).text.startswith("The shy otter ")
    rows = tokenmill.batch(trained, step=1).rows
    assert [row.documents[0].file for row in rows] == ["stories.jsonl"] * 6
    assert tokenmill.export_model(trained, output=tmp_path / "model").files[-1] == f"{tmp_path}/model/config.json"


def test_keywords_take_pythons_values_and_the_flags_spellings(corpus, tmp_path):
    config = put(tmp_path / "pack.yaml", f"tokenizer: {TOKENIZER}\ntask_size: 1MB\n".encode())
    flags = commands.pack(corpus, tmp_path / "flags", "--task-size", "20kB", "--add-token", "<a>").json
    for number, keywords in enumerate(
        [{"task_size": "20kB", "add_token": "<a>"}, {"task_size": 2e4, "add_tokens": ["<a>"]}]
    ):
        options = {"config": config, "eos": None, "kind": None, "workers": np.int64(1)}
        packed = tokenmill.pack(corpus.glob("*.jsonl"), output=tmp_path / str(number), **options, **keywords)
        assert packed.id == flags["id"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out: tokenmill.pack("a", output=out, tokenizer="t", val_fracton=0.1), "Did you mean 'val_fraction'"),
        (lambda out: tokenmill.check("a", tokenizer="t", output=out), "Unknown keyword 'output'"),
        (lambda out: tokenmill.pack("a", output=out), "--tokenizer is missing"),
        (lambda out: tokenmill.pack("a", output=out, tokenizer="t", beam_options="--runner=dask"), "Give a list"),
        (lambda out: tokenmill.check("a", tokenizer="t", role="a=b", roles=["c=d"]), "--role is given under two"),
        (lambda out: tokenmill.train("a", output=out, steps=0), "--steps cannot be 0"),
        (lambda out: tokenmill.train([], output=out), "DATA is missing"),
        (lambda out: tokenmill.sample(out, top_k=0), "--top-k cannot be 0"),
        (lambda out: tokenmill.gc(out, keep=0), "Keep 1 version or more"),
        (lambda out: tokenmill.export(ROOT / "tests/golden/dataset", to="csv", output=out), "Choose one of: megatron"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_an_error_of_ours(tmp_path, call, message):
    with pytest.raises(tokenmill.TokenmillError, match=message):
        call(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_warnings_and_progress_go_to_the_reporter_and_warnings_to_the_result_too(tmp_path):
    path, heard = put(tmp_path / "a.jsonl", ["One two"]), Heard()
    result = tokenmill.pack(path, output=tmp_path / "out", tokenizer=WORDS, reporter=heard)
    assert result.warnings == heard.of("warn")
    assert "loses text" in result.warnings[0]
    assert heard.of("progress")[-1] == ("Packing", path.stat().st_size, path.stat().st_size)
    assert tokenmill.pack(path, output=tmp_path / "out", tokenizer=WORDS).warnings == result.warnings


def test_an_event_stops_a_run_and_the_same_call_resumes_it(story_data, tmp_path):
    class StopsAtStep3(Heard):
        def step(self, line):
            super().step(line)
            if line["step"] == 3:
                stop.set()

    stop, heard = threading.Event(), StopsAtStep3()
    options = {"output": tmp_path, "steps": 9, "eval_tokens": 64, **SMALL}
    stopped = tokenmill.train(story_data, reporter=heard, stop=stop, **options)
    assert (stopped.interrupted, stopped.signal, stopped.val_loss) == (True, None, None)
    assert [stopped.step] == saved_steps(tmp_path) == heard.of("save") == [6]
    assert heard.of("step") == metrics(tmp_path)
    assert heard.of("plan") == [stopped.plan] == [tokenmill.train(story_data, dry_run=True, **options).plan]
    ended = tokenmill.train(story_data, **options)
    last = metrics(tmp_path)[-1]
    assert (ended.step, ended.interrupted, ended.loss, ended.val_loss) == (9, False, last["loss"], last["val_loss"])


@pytest.mark.parametrize("model", ["tiny", "examples.own_model:build"])
def test_runs_in_two_threads_equal_runs_in_turn_and_leave_torchs_generator_alone(story_data, tmp_path, model):
    def train(folder, seed):
        options = {"model": model, "steps": 8, "seed": seed, "eval_tokens": 64, **SMALL}
        tokenmill.train(story_data, output=tmp_path / f"{folder}-{seed}", **options)

    before = torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, ["together"] * 2, range(2)))
    for seed in range(2):
        train("alone", seed)
        assert same_bits(tmp_path / f"together-{seed}", tmp_path / f"alone-{seed}")
    assert torch.equal(torch.get_rng_state(), before)


def test_in_a_notebook_beams_interactive_environment_stays_off(corpus, tmp_path, monkeypatch):
    kernel = SimpleNamespace(config={"IPKernelApp": {}}, execution_count=1)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: kernel))
    assert tokenmill.pack(corpus, output=tmp_path / "out", tokenizer=TOKENIZER).documents == 120
    assert "apache_beam.runners.interactive.interactive_environment" not in sys.modules


def test_while_beam_runs_the_callers_log_records_go_where_they_would(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    beams = logging.LogRecord("root", logging.ERROR, "/lib/apache_beam/a.py", 1, "from Beam", (), None)
    with capturing_beam_logs((heard := []).append), capturing_beam_logs(None):
        logging.getLogger("caller").warning("from the caller")
        logging.root.handle(beams)
    assert (capsys.readouterr().err, heard, logging.root.handlers) == ("from the caller\n", ["from Beam"], [])


SCRIPT = """
import json, logging, os, signal, sys, threading
from concurrent.futures import ThreadPoolExecutor

import tokenmill

def process():
    handlers = [str(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)]
    logs = [logging.root.manager.disable, logging.root.level, len(logging.root.handlers)]
    return [dict(os.environ), handlers, logs, list(sys.path)]

class Watcher(tokenmill.Reporter):
    def progress(self, activity, done, total):
        during.append(process()[:2] + [logging.root.manager.disable])
    def step(self, line):
        self.progress("", 0, 0)
        if line["step"] == 2:
            stop.set()

def pack(name):
    return tokenmill.pack(f"{name}.jsonl", output=name, tokenizer=sys.argv[1], workers=2, reporter=Watcher())

before, during, stop = process(), [], threading.Event()
open("starts", "a").write("once")
tokenmill.pack, tokenmill.train, tokenmill.Loader
loaded = sorted({"apache_beam", "torch"} & sys.modules.keys())
with ThreadPoolExecutor(2) as pool:
    packed = list(pool.map(pack, ["large", "small"]))
try:
    pack("bad")
except tokenmill.TokenmillError as error:
    refusal = str(error)
options = {"output": "run", "seq_len": 32, "batch_size": 6, "steps": 5000, "device": "cpu", "reporter": Watcher()}
on_ranks = tokenmill.train("small", nproc=2, stop=stop, **options)
here = tokenmill.train("small", stop_after=on_ranks.step + 1, **options)
json.dump(
    {
        "loaded": loaded, "ids": [result.id for result in packed], "refusal": refusal,
        "before": before, "during": during, "after": process(),
        "interrupted": on_ranks.interrupted, "ranks": on_ranks.plan.ranks, "steps": here.step - on_ranks.step,
    },
    open("seen.json", "w"),
)
"""


@pytest.mark.slow
def test_a_script_with_no_guard_packs_in_two_threads_and_trains_with_no_effect_on_its_process(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)  # torch may have set it in this process.
    sources = [
        put(tmp_path / "large.jsonl", STORIES.read_bytes() * 25),
        put(tmp_path / "small.jsonl", STORIES.read_bytes()),
    ]
    put(tmp_path / "bad.jsonl", b'{"text": "a"}\n{oops\n')
    put(tmp_path / "script.py", SCRIPT.encode())
    script = subprocess.run([sys.executable, "script.py", TOKENIZER], cwd=tmp_path, capture_output=True, text=True)
    assert (script.returncode, script.stdout, script.stderr) == (0, "", "")
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert (seen["loaded"], (tmp_path / "starts").read_text()) == ([], "once")
    assert seen["ids"] == [tokenmill.pack(path, output=f"{path}.data", tokenizer=TOKENIZER).id for path in sources]
    assert "bad.jsonl, line 2" in seen["refusal"]
    assert (seen["interrupted"], seen["ranks"], seen["steps"]) == (True, 2, 1)
    assert seen["after"] == seen["before"]
    assert len(seen["during"]) > 5
    assert all(moment == [*seen["before"][:2], 0] for moment in seen["during"])
