"""`runner find` against the rows that the trainer really got. Each word of these datasets occurs once."""

import json
import random

import pytest

import tokenmill
from runner.data.steps import Steps
from tests.support.commands import pack, runner
from tests.support.files import ROOT, put
from tests.support.runs import recorded_targets, slow, train

FIRST_WORD, WORDS = 5, 900


def words(ids):
    return " ".join(f"w{token:04}" for token in ids)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Two datasets of text and one of pairs, and the ids of their documents."""
    folder, rng = tmp_path_factory.mktemp("words"), random.Random(0)
    spec = json.loads((ROOT / "tests/golden/words.json").read_text())
    spec["model"]["vocab"] |= {words([token]): token for token in range(FIRST_WORD, WORDS)}
    tokenizer = put(folder / "tokenizer.json", json.dumps(spec).encode())
    edges = [FIRST_WORD]
    while edges[-1] < WORDS - 50:
        edges.append(edges[-1] + rng.choice([2, 3, 9, 14, 45]))
    documents = list(map(range, edges, edges[1:]))
    for number, name in enumerate("ab"):
        source = put(folder / f"{name}.jsonl", list(map(words, documents[number::3])))
        assert pack(source, folder / name, "--shard-size", "200", tokenizer=tokenizer).ok
    pairs = [{"inputs": words(ids[: len(ids) // 2]), "targets": words(ids[len(ids) // 2 :])} for ids in documents[2::3]]
    assert pack(put(folder / "pairs.jsonl", pairs), folder / "pairs", "--kind", "pairs", tokenizer=tokenizer).ok
    return folder, documents


def check(run, targets, inputs, documents, last_step=99):
    def steps_with(ids, seen):
        found = (step for step, rows in seen.items() if any(token in ids for row in rows for token in row))
        return {step for step in found if step <= last_step}

    rng, answers = random.Random(1), []
    for document in rng.choices(documents, k=40):
        ids = document[rng.choice([0, rng.randrange(len(document))]) :][: rng.choice([1, 1, 2, 30])]
        answers.append(found := tokenmill.find_steps(run, words(ids)))
        assert found.target_steps == sorted(steps_with(ids, targets)), ids
        assert found.steps == sorted(steps_with(ids, targets) | steps_with(ids, inputs)), ids
    assert sum(bool(found.target_steps) for found in answers) > 5


@pytest.mark.parametrize(
    ("objective", "packing"),
    [
        *[("causal", "concat"), ("span", "whole"), slow("prefix", "whole"), slow("fim", "concat")],
        *[slow("causal", "whole"), slow("prefix", "concat"), slow("span", "concat"), slow("fim", "whole")],
    ],
)
def test_each_objective_and_packing_under_a_mixture_with_stages_and_skips(corpus, tmp_path, objective, packing):
    folder, documents = corpus
    flags = ("--objective", objective, "--packing", packing, "--seq-len", 16, "--shuffle-window", "9kB")
    flags += ("--steps", 24, "--weights", "3,1", "--stage", "9:1,4", "--skip-steps", "6-10")
    with recorded_targets(inputs := {}) as seen:
        assert train([folder / "a", folder / "b"], tmp_path, *flags).ok
    check(tmp_path, seen, inputs, documents)


@pytest.mark.parametrize("overlong", ["drop", slow("truncate")])
def test_a_fork_answers_for_its_trunk_too_and_for_prompts(corpus, tmp_path, overlong):
    folder, documents = corpus
    with recorded_targets(inputs := {}) as seen:
        assert train(folder / "a", tmp_path / "trunk", "--steps", 9, "--keep-every", 5, "--overlong", overlong).ok
        flags = ("--fork", f"{tmp_path}/trunk#5", "--steps", 20, "--skip-steps", "6-7", "--stop-after", 14)
        assert train([folder / "a", folder / "pairs"], tmp_path / "run", *flags).ok
    check(tmp_path / "run", seen, inputs, documents)
    check(f"{tmp_path}/run#7", seen, inputs, documents, last_step=7)
    prompt = words(next(ids for ids in documents[2::3] if len(ids) == 9)[:4])
    assert "of them with no loss on it, as on a prompt:" in runner("find", tmp_path / "run", prompt).ok.out


def test_the_command_replays_nothing(trained, monkeypatch):
    text = "The shy otter"
    shown = {step: runner("batch", trained, "--step", step).ok.out for step in range(1, 151, 3)}
    monkeypatch.setattr(Steps, "picks", None)
    steps = runner("find", trained, text, "--json").json["steps"]
    assert set() < {step for step in shown if text in shown[step]} <= set(steps)
    summary, _, listed = runner("find", trained, text).ok.out.partition(":\n")
    assert (f"Of 150 steps, {len(steps)} trained on it" in summary, listed.split()) == (True, list(map(str, steps)))
    assert "does not have" in runner("find", trained, "zebra").ok.out
    runner("find", f"{trained}#151", text).refused("up to step 150")
