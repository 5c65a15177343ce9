"""`tokenmill build`: what it makes, what it makes again, its lock file, and its errors."""

import json
import os
import shutil
import subprocess
import sys

import jsonschema
import pytest
import yaml

import tokenmill
from pipelines.recipe.file import COMMANDS, read_recipe
from pipelines.recipe.sources import Finder, Versions
from schemas.recipe import TrialConfig
from schemas.settings import settings_of
from tests.support import commands
from tests.support.curation import curate, made_up, texts_of
from tests.support.files import ROOT, put
from tests.support.recipes import Project
from tests.support.without_beam import pack
from tests.support.without_beam import tokenmill as command

RECIPE = """\
output: out
datasets:
  books: {pack: [books/], tokenizer: tokenizer.json}
  raw:
    pack: crawl
    tokenizer: tokenizer.json
  clean: {curate: raw, min-tokens: 100}
  final: {mix: [clean, books], weights: [3, 1], tokens: 1e4}
"""
ALL = ["books", "raw", "clean", "final"]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project", RECIPE)


def test_it_gives_the_ids_of_the_commands_themselves(project, tmp_path):
    ids = {
        name: pack(project.folder / raw, tmp_path / name).json["id"]
        for name, raw in (("books", "books"), ("raw", "crawl"))
    }
    ids["clean"] = curate(tmp_path / "raw", tmp_path / "clean", "--min-tokens", 100).json["id"]
    flags = ("--weights", "3,1", "--tokens", 10_000, "--output", tmp_path / "final", "--json")
    ids["final"] = command("mix", tmp_path / "clean", tmp_path / "books", *flags).json["id"]
    result = tokenmill.build(project.path)
    assert {name: dataset.id for name, dataset in result.datasets.items()} == ids
    assert {name: tokenmill.verify(dataset.url).id for name, dataset in result.datasets.items()} == ids
    assert list(tokenmill.inspect(result.datasets["final"].url).mixture) == ["clean", "books"]
    assert result.datasets["raw"].url.startswith(str(project.folder / "out"))


def test_an_edit_builds_what_depends_on_it_and_going_back_builds_nothing(project):
    assert project.built() == ALL
    first = project.datasets()
    project.edit("min-tokens: 100", "min-tokens: 150")
    plan = project.datasets("--dry-run")
    assert [name for name in ALL if plan[name]["built"]] == ["clean", "final"]
    assert (plan["clean"]["reason"], plan["final"]["reason"]) == (
        "min-tokens was 100 and is 150",
        "clean is built anew",
    )
    assert project.built() == ["clean", "final"]
    assert project.ids()["final"] != first["final"]["id"]
    project.edit("min-tokens: 150", "min_tokens: 1e2, workers: 1, sample: null")
    assert project.datasets() == first


def test_a_dry_run_writes_nothing(project):
    before = sorted(project.folder.rglob("*"))
    assert project.built("--dry-run") == ALL
    assert "would be built: it is new" in project.build("--dry-run").ok.out
    assert sorted(project.folder.rglob("*")) == before


def test_a_new_file_is_appended_and_its_removal_builds_nothing(project):
    first = project.ids()
    os.utime(project.folder / "crawl/a.jsonl")
    assert project.built() == []
    added = put(project.folder / "crawl/z.jsonl", [made_up(500)])
    assert "new: z.jsonl" in project.datasets("--dry-run")["raw"]["reason"]
    assert project.built() == ["raw", "clean", "final"]
    added.unlink()
    datasets = project.datasets()
    assert not any(dataset["built"] for dataset in datasets.values())
    assert {name: tokenmill.open_dataset(dataset["url"]).id for name, dataset in datasets.items()} == first


def test_a_changed_list_or_tokenizer_config_is_an_edit(project):
    records = [{"text": made_up(seed), "url": f"https://{seed % 3}.example/"} for seed in range(30)]
    put(project.folder / "crawl/a.jsonl", records)
    put(project.folder / "lists/blocked.txt", b"0.example\n")
    project.edit("pack: crawl", "pack: crawl\n    block-domains: lists/blocked.txt")
    assert project.built() == ALL
    put(project.folder / "lists/blocked.txt", b"0.example\n1.example\n")
    result = project.build("--json")
    assert len(texts_of(result.json["datasets"]["raw"]["url"])) == 10
    assert "earlier builds of raw" in result.err
    put(project.folder / "tokenizer_config.json", b'{"eos_token": "<|endoftext|>"}')
    assert project.built("--dry-run") == ALL


def test_the_filter_configs_that_a_checkout_has_in_a_subfolder_are_followed(project):
    project.edit("min-tokens: 100", "filter: gopher, filter-config: fineweb-2")
    put(project.folder / "fineweb-2/README.md", b"notes")
    planned = []
    for content in (b"min_avg_word_length: 1", b"min_avg_word_length: 2"):
        put(project.folder / "fineweb-2/configs/deu_Latn.yml", content)
        planned.append(project.datasets("--dry-run")["clean"]["url"])
    assert planned[0] != planned[1]


def test_a_scores_model_is_found_beside_the_recipe_with_its_label(project):
    project.edit("  final:", "  scored: {annotate: raw, score: 'q=models/m.bin:hq'}\n  final:")
    project.build("--dry-run").refused("line 8", "No model is at")
    recipe = read_recipe(str(project.path))
    model = put(project.folder / "models/m.bin", b"weights")
    found = Finder(recipe, Versions(recipe.output), {}).find(recipe.datasets["scored"])
    assert (found.values["scores"], list(found.files["scores"])) == ((f"q={model}:hq",), ["models/m.bin"])


def test_what_was_deleted_is_built_again_and_a_moved_project_is_not(project, tmp_path):
    datasets = project.datasets()
    shutil.rmtree(datasets["clean"]["url"])
    os.remove(next(os.scandir(f"{datasets['books']['url']}/shards")))
    shutil.rmtree(f"{datasets['final']['url']}/columns")
    assert project.built() == ["books", "clean", "final"]
    assert tokenmill.verify(datasets["final"]["url"]).id == datasets["final"]["id"]
    moved = project.folder.rename(tmp_path / "moved")
    assert not any(dataset.built for dataset in tokenmill.build(moved / "study.yaml").datasets.values())


def test_annotations_stay_with_their_step_and_a_function_is_always_checked(project):
    put(
        project.folder / "judge.py",
        b"import helper\ndef long(texts):\n    return [helper.SIGN * len(t) for t in texts]\n",
    )
    put(project.folder / "helper.py", b"SIGN = int(open(__file__ + '.txt').read())")
    put(project.folder / "helper.py.txt", b"1")
    project.edit(
        "  final:", "  scored: {annotate: raw, score: q=judge:long}\n  best: {curate: scored, top: q=0.3}\n  final:"
    )
    datasets = project.datasets()
    assert tokenmill.inspect(datasets["raw"]["url"]).columns == {}
    assert list(json.loads((project.folder / "study.lock").read_text())["datasets"]["scored"]["files"]["score"]) == [
        "judge.py",
        "helper.py",
    ]
    longest = texts_of(datasets["best"]["url"])
    put(project.folder / "helper.py.txt", b"-1")
    assert "would be checked" in project.datasets("--dry-run")["scored"]["reason"]
    assert project.built() == ["scored", "best"]
    assert max(map(len, texts_of(project.datasets()["best"]["url"]))) < min(map(len, longest))
    assert str(project.folder) not in sys.path


@pytest.mark.slow
def test_a_trained_tokenizer_and_scorer_are_steps_too(project):
    project.path.write_text(
        """\
output: out
datasets:
  words: {train-tokenizer: [crawl, books], vocab-size: 300}
  books: &flags {pack: books, tokenizer: words}
  raw: {<<: *flags, pack: crawl}
  taste: {train-scorer: , good: books, bad: raw}
  scored: {annotate: raw, score: q=taste}
"""
    )
    put(project.folder / "books/b.jsonl", [f"Книга {seed} о лете" for seed in range(100)])
    summary = tokenmill.inspect(project.datasets()["scored"]["url"])
    assert (summary.vocab_size, summary.columns, project.built()) == (300, {"q": "double"}, [])
    project.edit("vocab-size: 300", "vocab-size: 310")
    assert project.built() == ["words", "books", "raw", "taste", "scored"]


def test_an_import_and_a_dataset_from_elsewhere_are_followed(project, tmp_path):
    assert pack(project.folder / "books", tmp_path / "theirs").ok
    tokenmill.export(tmp_path / "theirs", to="megatron", output=project.folder / "tokens")
    project.path.write_text(
        "output: out\ndatasets:\n  old: {import: tokens/train.bin, tokenizer: tokenizer.json}\n"
        "  both: {mix: [old, ../theirs]}\n"
    )
    assert project.built() == ["old", "both"]
    assert "train.idx" in (project.folder / "study.lock").read_text()
    assert command("annotate", tmp_path / "theirs", "--measure", "gopher").ok
    assert project.built() == ["both"]
    assert pack(project.folder / "crawl", tmp_path / "theirs", "--overwrite").ok
    assert project.built() == ["both"]


def test_a_colleague_gets_the_same_ids_and_leaves_the_lock_as_it_is(project, tmp_path):
    ids, lock = project.ids(), (project.folder / "study.lock").read_text()
    colleague = project.handed_over(tmp_path / "elsewhere")
    assert colleague.ids() == ids
    assert (colleague.folder / "study.lock").read_text() == lock
    assert str(tmp_path) not in lock


@pytest.mark.parametrize(
    ("file", "told"),
    [("crawl/a.jsonl", "changed: a.jsonl"), ("crawl/c.jsonl", "new: c.jsonl"), ("tokenizer.json", "tokenizer.json")],
)
def test_a_colleague_with_other_files_is_told_before_any_work(project, tmp_path, file, told):
    assert project.build().ok
    colleague = project.handed_over(tmp_path / "elsewhere")
    with open(colleague.folder / file, "a") as changed:
        changed.write(" " if file.endswith(".json") else '{"text": "more"}\n')
    for _ in range(2):
        colleague.build().refused("study.lock", "raw", told, "--update-lock")
    assert not (colleague.folder / "out").exists()
    assert colleague.built("--update-lock") == ALL
    assert colleague.built() == []


def test_a_colleague_who_gets_another_id_is_told_which_library_differs(project, tmp_path):
    ids, path = project.ids(), project.folder / "study.lock"
    lock = json.loads(path.read_text().replace(ids["books"], "0" * 32))
    path.write_text(json.dumps(lock | {"versions": {"tokenizers": "0.1"}}))
    colleague = project.handed_over(tmp_path / "elsewhere")
    for _ in range(2):
        colleague.build().refused("books", ids["books"], "0" * 32, "tokenizers is", "0.1 there")
    assert colleague.ids("--update-lock") == ids
    path.write_text("<<<<<<< HEAD")
    project.build().refused("not a recipe's lock file", "--update-lock")
    assert project.ids("--update-lock") == ids


def test_the_golden_lock_still_holds(tmp_path):
    golden = ROOT / "tests/golden"
    for path in (*(golden / "recipe").iterdir(), golden / "pairs.jsonl", golden / "words.json"):
        shutil.copy(path, tmp_path)
    assert command("build", tmp_path / "study.yaml").ok
    assert (tmp_path / "study.lock").read_bytes() == (golden / "recipe/study.lock").read_bytes()


def test_a_tokenizer_on_the_hub_is_locked_at_its_commit(project, hub):
    commit = hub("openai-community/gpt2").split("/")[-2]
    project.path.write_text("output: out\ndatasets:\n  raw: {pack: crawl, tokenizer: openai-community/gpt2}")
    assert project.built() == ["raw"]
    assert f"openai-community/gpt2@{commit}" in (project.folder / "study.lock").read_text()
    assert project.built() == []


def test_an_object_store_takes_the_output_and_no_password_is_locked(project, s3, web):
    put(web.folder / "a.jsonl", [made_up(seed) for seed in range(30)])
    project.edit("output: out", f"output: {s3}/study")
    project.edit("pack: crawl", f"pack: {web.url.replace('://', '://me:hunter2@')}/a.jsonl")
    project.edit("  final:", "  measured: {annotate: raw, measure: gopher}\n  final:")
    assert project.built() == [*ALL[:3], "measured", "final"]
    assert project.built() == []
    assert "hunter2" not in (project.folder / "study.lock").read_text()


def test_with_nothing_to_do_neither_beam_nor_torch_is_imported(project):
    assert project.build().ok
    code = (
        "import sys, tokenmill; tokenmill.build(sys.argv[1]); print({'apache_beam', 'torch', 'numba'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code, project.path], text=True) == "set()\n"


@pytest.mark.slow
def test_a_killed_build_resumes_and_a_cluster_gives_the_same_ids(project, tmp_path, dask_cluster):
    on_cluster = project.handed_over(tmp_path / "cluster")
    process = commands.start("tokenmill", "build", project.path)
    commands.wait_for(lambda: (project.folder / "out/datasets/clean").exists())
    process.kill()
    commands.finish(process)
    assert not {"books", "raw"} & {*project.built()}
    result = commands.tokenmill("build", on_cluster.path, "--json", *dask_cluster.flags)
    assert {name: dataset["id"] for name, dataset in result.json["datasets"].items()} == project.ids()
    assert result.err.count("to the dask runner") == len(ALL)


TRIAL = "trials:\n  t: {train: [raw, clean], judge-on: books"
MISTAKES = [
    ("datasets:", "dataset:", "line 2", "Did you mean 'datasets'?"),
    ("output: out\n", "", "no `output`"),
    ("curate: raw", "curat: raw", "line 7", "Did you mean 'curate'?"),
    ("curate: raw, min-tokens: 100", "min-tokens: 100, curate: raw", "line 7", "Put 'curate' first"),
    ("min-tokens: 100", "min-token: 100", "line 7", "Did you mean 'min-tokens'?"),
    ("min-tokens: 100", "min-tokens: many", "line 7", "min-tokens cannot be 'many'"),
    ("min-tokens: 100", "filter: [gofer]", "line 7", "Did you mean 'gopher'?"),
    ("min-tokens: 100", "against: books", "line 7", "--dedup"),
    ("min-tokens: 100", "min-tokens: 1, min_tokens: 2", "line 7", "set twice"),
    ("min-tokens: 100", "output: there", "line 7", "recipe's `output`"),
    ("min-tokens: 100", "block-domains: nothing.txt", "line 7", "nothing.txt"),
    ("min-tokens: 100", "decontaminate: boks", "line 7", "Did you mean 'books'?"),
    ("min-tokens: 100", "filter: [gopher], filter-option: gopher:min-word=3", "line 7", "gopher:min-words"),
    ("curate: raw", "curate: rwa", "line 7", "Did you mean 'raw'?"),
    ("curate: raw", "curate: final", "line 7", "not made before clean"),
    ("curate: raw", "curate: clean", "line 7", "not made before clean"),
    ("  final:", "  clean:", "line 8", "set twice"),
    ("  final:", "  ../final:", "line 8", "cannot be a name"),
    ("  final:", "  Raw:", "line 8", "letter case"),
    ("weights: [3, 1]", "weights: 3,1", "line 8", "in brackets"),
    ("weights: [3, 1]", "weights: [3]", "line 8", "1 weight for 2 datasets"),
    ("1e4}", "1e4", "not valid YAML"),
    ("output: out", "output:\u00a0out", "no-break space"),
    ("pack: crawl", "pack: crawls", "line 5", "No file matches"),
    ("    tokenizer: tokenizer.json", "    tokenizer: tokeniser.json", "line 6", "tokeniser.json"),
    ("    tokenizer: tokenizer.json", "    tokenizer: books/b.jsonl", "line 4", "not a usable tokenizer"),
    ("pack: crawl", "pack: crawl\n    eos: <end>", "line 4", "not in the vocabulary"),
    ("min-tokens: 100", "language: [englsh]", "line 7", "englsh"),
    ("    tokenizer: tokenizer.json\n", "", "line 4", "tokenizer is missing"),
    ("pack: crawl", "pack: crawl\n    map: nowhere:fix", "line 6", "cannot be imported"),
    ("1e4}\n", f"1e4}}\n{TRIAL}, model: tinny}}", "line 10", "Did you mean tiny?"),
    ("1e4}\n", f"1e4}}\n{TRIAL}, seq-length: 9}}", "line 10", "Did you mean 'seq-len'?"),
    ("1e4}\n", f"1e4}}\n{TRIAL}, epochs: 1}}", "line 10", "equally long"),
    ("1e4}\n", f"1e4}}\n{TRIAL}, steps: 1, tokens: 9}}", "line 10", "Give one of them"),
    ("1e4}\n", f"1e4}}\n{TRIAL}z}}", "line 10", "Did you mean 'books'?"),
    ("1e4}\n", "1e4}\ntrials:\n  t: {train: [raw, clean]}", "line 10", "judge-on"),
]


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake[-1])
def test_a_mistake_is_refused_with_its_line_before_any_work(project, mistake):
    old, new, *told = mistake
    project.edit(old, new)
    project.build().refused("study.yaml", *told)
    assert not (project.folder / "out").exists()


def test_a_recipe_as_an_editor_on_windows_saves_it(project):
    ids = project.ids()
    project.path.write_bytes(f"---\n# Étude\n{RECIPE}trials:\n".replace("\n", "\r\n").encode("utf-8-sig"))
    assert (project.ids(), project.built()) == (ids, [])


def test_the_schema_takes_the_examples_and_refuses_mistakes():
    validator = jsonschema.Draft202012Validator(json.loads((ROOT / "schemas/recipe.schema.json").read_text()))
    example = (ROOT / "examples/study/recipe.yaml").read_text()
    for text in (RECIPE, RECIPE.replace("min-tokens", "min_tokens"), example, f"{RECIPE}{TRIAL}, lr: 3e-4}}"):
        validator.validate(yaml.safe_load(text))
    for old, new in [("curate:", "curat:"), ("min-tokens", "min-token"), ("output", "outputs"), ("100", "[1]")]:
        assert not validator.is_valid(yaml.safe_load(RECIPE.replace(old, new)))


def test_each_kind_of_location_is_followed():
    settings = [setting for config in (*COMMANDS.values(), TrialConfig) for setting in settings_of(config).values()]
    assert all(hasattr(Finder, f"_{setting.extra['names']}") for setting in settings if "names" in setting.extra)
    words = ("file", "folder", "URL", "this dataset", "A dataset", "module")
    unmarked = {
        setting.name
        for setting in settings
        if setting.scalar is str and not setting.choices and "names" not in setting.extra
        if any(word in setting.description for word in words)
    }
    assert unmarked == {"output", "encoding", "split_pattern", "url_field", "names"}
