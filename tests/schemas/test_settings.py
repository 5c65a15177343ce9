import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from pipelines.curate.curators import PackConfig
from schemas.errors import SettingsError
from schemas.pack import ImportConfig
from schemas.settings import build, settings_of
from schemas.train import EvalConfig, TrainConfig
from schemas.units import parse_count, parse_size
from scripts.make_schemas import generate
from tests.support.files import ROOT

PLAIN = "data: [a]\noutput: run\nlr: 3e-4\nseq_len: 2048\ndocument_mask: true\nweights: [1.5]\n"


def train_config(text, **flags):
    return build(TrainConfig, flags, text if isinstance(text, bytes) else text.encode(), "train.yaml")


@pytest.mark.parametrize(
    "variant",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n"),
        "\ufeff" + PLAIN,
        PLAIN.encode("utf-16"),
        "---\n# A comment\n" + PLAIN + "steps:\nwarmup: null\n...\n",
        PLAIN.replace("seq_len", "seq-len").replace("3e-4", "'0.0003'").replace("true", "Yes"),
        PLAIN.replace("2048", "2_048").replace("[a]", "a").replace("[1.5]", "1.5"),
        json.dumps(yaml.safe_load(PLAIN)),
    ],
)
def test_ordinary_variations_of_a_file_mean_the_same(variant):
    assert train_config(variant) == TrainConfig(
        data=("a",), output="run", lr=0.0003, seq_len=2048, document_mask=True, weights=(1.5,)
    )


def test_flags_win_also_over_a_setting_that_they_exclude():
    config = train_config(PLAIN + "epochs: 2\n", lr="1e-3", document_mask=False, steps="1k")
    assert (config.lr, config.document_mask, config.steps, config.epochs, config.seq_len) == (
        1e-3,
        False,
        1000,
        None,
        2048,
    )


def test_a_word_that_yaml_would_guess_at_stays_a_word():
    config = build(PackConfig, {}, b"inputs: 2024\noutput: 010\ntokenizer: t\ntext_field: no\nadd-token: [on]\n", "p")
    assert (config.inputs, config.output, config.text_field, config.add_tokens) == (("2024",), "010", "no", ("on",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "bach_size: 3\n", "line 7: unknown key 'bach_size'. Did you mean 'batch_size'"),
        (PLAIN + "lr: 1\n", "line 7: 'lr' is set twice"),
        (PLAIN + "steps: 1.5\n", "line 7: steps cannot be '1.5'"),
        (PLAIN + "steps: 0\n", ">= 1"),
        (PLAIN + "clip: nan\n", "expected a number"),
        (PLAIN + "schedule: linear\n", "cosine, wsd"),
        (PLAIN + "model:\n  layers: 2\n", "line 8: settings do not nest"),
        (PLAIN + "\tseed: 1\n", "line 7: not valid YAML"),
        (PLAIN + "steps: 1\nepochs: 1\n", "Give one of them"),
        (PLAIN + "seed: !!python/object/apply:os.getpid []\n", "seed cannot be"),
        (b"output: caf\xe9\n", "not UTF-8"),
        ("- a\n", "key: value"),
        ("data: a\n", "--output is missing"),
    ],
)
def test_a_mistake_is_named_with_its_place(text, message):
    with pytest.raises(SettingsError, match=message):
        train_config(text)


def test_units():
    assert list(map(parse_size, ["1", "64MB", "1.5 GiB", "4k"])) == [1, 64_000_000, 3 << 29, 4000]
    assert list(map(parse_count, ["10B", "2e3", "1.5m"])) == [10**10, 2000, 1_500_000]


@pytest.mark.parametrize("config", [PackConfig, ImportConfig, TrainConfig, EvalConfig])
def test_each_setting_has_a_line_of_help(config):
    assert [name for name, setting in settings_of(config).items() if not setting.description] == []


def test_the_json_schemas_are_current():
    assert generate() == {path.name: path.read_text() for path in (ROOT / "schemas").glob("*.schema.json")}, (
        "make schemas"
    )


def test_the_golden_manifest_meets_its_schema():
    manifest = json.loads((ROOT / "tests/golden/dataset/manifest.json").read_text())
    schema = json.loads(generate()["manifest.schema.json"])
    jsonschema.validate(manifest, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(manifest | {"sources": "../elsewhere"}, schema)


@pytest.mark.parametrize("path", sorted((ROOT / "deploy/configs").glob("*.yaml")), ids=lambda path: Path(path).name)
def test_the_example_configs_load_and_meet_their_schema(path):
    name = path.name.partition("-")[0]
    assert build({"pack": PackConfig, "train": TrainConfig}[name], {}, path.read_bytes(), path.name).output
    jsonschema.validate(yaml.safe_load(path.read_text()), json.loads(generate()[f"{name}.schema.json"]))
