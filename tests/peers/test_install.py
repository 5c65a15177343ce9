"""Fresh installs of the committed tree, used from outside it. `make test-install` runs this."""

import os
import re
import subprocess
import sys
import tomllib

import pytest

import tokenmill
from tests.support.commands import losses
from tests.support.files import ROOT, STORIES, TOKENIZER

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
SOURCE = f"git+{ROOT.as_uri()}"
DATAFLOW = ["--runner=dataflow", "--project=my-project", "--region=us-central1", "--temp_location=gs://bucket/tmp"]
DATAFLOW += ["--sdk_container_image=images/pack:1", "--dry_run=True", "--no_auth"]
# As the commands do, the scripts end with a `TokenmillError`'s message alone.
SCRIPT = """
import sys, urllib.request, tokenmill
assert "site-packages" in tokenmill.__file__
try:
    {}
except tokenmill.TokenmillError as error:
    sys.exit(str(error))
"""
LOAD = "assert tokenmill.Loader(sys.argv[1], 8, 1, framework=sys.argv[2])[0].inputs.shape == (1, 8)"
VIEW = """with tokenmill.view(sys.argv[1]) as viewer:
        for path in ("/?", "/documents?where=line>1&", "/documents?search=otter&", "/style.css?"):
            urllib.request.urlopen(viewer.address.replace("/?", path))"""
PACK_AND_TRAIN = """data = tokenmill.pack(sys.argv[1], output="library-data", tokenizer=sys.argv[2])
    tokenmill.train(data.url, output="library-run", steps=3, nproc=2, device="cpu")"""


def included_in(extras):
    named = [re.fullmatch(r"tokenmill\[(.*)\]", each) for extra in extras for each in EXTRAS[extra]]
    return {*extras}.union(*(included_in(match[1].split(",")) for match in named if match))


def install(requirement, folder):
    """Give a function that runs a command of the new environment, in `folder`."""

    def run(command, *arguments):
        arguments = [folder / "venv/bin" / command, *map(str, arguments)]
        env = os.environ | {"WANDB_MODE": "offline", "PYTHONPATH": ""}
        return subprocess.run(arguments, cwd=folder, env=env, capture_output=True, text=True, timeout=600)

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv"]
    subprocess.run([*pip, "install", "-q", "-c", ROOT / "constraints.txt", requirement], check=True)
    return run


def jobs(data, on_s3, on_gcs, trained, dask_flags):
    """Give each command with the extras that it needs."""

    def pack(name, *flags, source=STORIES):
        return "tokenmill", "pack", source, "--output", name, "--tokenizer", TOKENIZER, *flags

    def train(name, *flags):
        return "runner", "train", data, "--output", name, "--steps", 2, "--seq-len", 32, "--device", "cpu", *flags

    return {
        ("tokenmill", "inspect", data): set(),
        ("tokenmill", "verify", data): set(),
        ("tokenmill", "show", data): set(),
        ("tokenmill", "find", data, "otter"): set(),
        ("tokenmill", "export", data, "--to", "megatron", "--output", "megatron"): set(),
        ("python", "-c", SCRIPT.format(LOAD), data, "numpy"): set(),
        ("python", "-c", SCRIPT.format(LOAD), data, "torch"): {"train"},
        ("python", "-c", SCRIPT.format(LOAD), on_s3, "numpy"): {"s3"},
        ("python", "-c", SCRIPT.format(LOAD), on_gcs, "numpy"): {"gcs"},
        ("python", "-c", SCRIPT.format(VIEW), data): {"view"},
        pack("packed"): {"pack"},
        ("tokenmill", "check", STORIES, "--tokenizer", TOKENIZER): {"pack"},
        ("tokenmill", "train-tokenizer", STORIES, "--vocab-size", 300, "--output", "vocabulary"): {"pack"},
        ("tokenmill", "mix", data, "--output", "mixed"): {"pack"},
        pack("filtered", "--filter", "gopher", "--dedup", "near"): {"curate"},
        ("tokenmill", "curate", data, "--output", "cut", "--select", "line > 9"): {"curate"},
        pack("crawl", "--language", "en", source=ROOT / "examples/sample/crawl.warc.gz"): {"web"},
        pack("on-dask", *dask_flags): {"dask"},
        pack("on-dataflow", "--", *DATAFLOW): {"dataflow"},
        train("run"): {"train"},
        ("runner", "sample", trained, "--prompt", "The", "--device", "cpu"): {"train"},
        ("runner", "export", trained, "--output", "model"): {"train"},
        train("with-wandb", "--wandb", "project"): {"train", "wandb"},
        train("with-tensorboard", "--tensorboard"): {"train", "tensorboard"},
    }


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", SOURCE], cwd=folder, check=True)
    return next(folder.glob("*.whl")).as_uri()


@pytest.mark.parametrize("extras", [*sorted(EXTRAS.keys() - {"dev"}), "train,wandb,tensorboard"])
def test_a_command_does_its_job_or_names_the_missing_extra(extras, wheel, tmp_path, s3, gcs, dask_cluster):
    urls = [tokenmill.pack(STORIES, output=url, tokenizer=TOKENIZER).url for url in (tmp_path / "data", s3, gcs)]
    trained = tokenmill.train(urls[0], output=tmp_path / "trained", steps=1, seq_len=32, device="cpu")
    run, present = install(f"tokenmill[{extras}] @ {wheel}", tmp_path), included_in(extras.split(","))
    wrong = []
    for command, needed in jobs(*urls, trained.url, dask_cluster.flags).items():
        done = run(*command)
        named = included_in(re.findall(r'pip install "tokenmill\[(\w+)\]"', " ".join(done.stderr.split())))
        # One extra can bring what another needs, and then the job is done.
        refused = needed - present and named - present and named & included_in(needed)
        if "Traceback" in done.stderr or (done.returncode and not refused):
            wrong.append(f"{command}:\n{done.stderr[-1500:]}")
    assert not wrong, "\n".join(wrong)


def test_an_install_from_git_packs_and_trains_alike_as_commands_and_as_a_library(tmp_path):
    run = install(f"tokenmill[all] @ {SOURCE}", tmp_path)
    (tmp_path / "script.py").write_text(SCRIPT.format(PACK_AND_TRAIN))
    for command in (
        ("tokenmill", "pack", STORIES, "--output", "data", "--tokenizer", TOKENIZER),
        ("runner", "train", "data", "--output", "run", "--steps", 3, "--nproc", 2, "--device", "cpu"),
        ("python", "script.py", STORIES, TOKENIZER),
    ):
        assert (done := run(*command)).returncode == 0, done.stderr
    assert tokenmill.open_dataset(tmp_path / "library-data").id == tokenmill.open_dataset(tmp_path / "data").id
    assert len(losses(tmp_path / "run")) == 3
    assert losses(tmp_path / "library-run") == losses(tmp_path / "run")
