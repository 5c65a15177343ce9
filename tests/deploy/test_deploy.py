"""What can be checked of deploy/ without a cloud, a cluster or Docker."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from importlib.metadata import requires

import pytest

from deploy.dataflow import launcher
from formats.storage import urls
from pipelines.cli import commands
from pipelines.curate.curators import PackConfig
from pipelines.encode.sample import Sample
from pipelines.execute.runners import choose_runner
from pipelines.job import prepare
from pipelines.job.worker import Worker
from schemas.sources import Source
from scripts.make_schemas import template_metadata
from tests.support.commands import pack
from tests.support.files import ROOT, STORIES, TOKENIZER, put
from tokenmill import open_dataset

DATAFLOW = ["--runner=dataflow", "--project=my-project", "--region=us-central1", "--temp_location=gs://bucket/tmp"]
DATAFLOW += ["--sdk_container_image=images/pack:1", "--dry_run=True", "--no_auth"]
TEMPLATE = ["PROJECT=p", "REGION=r", "TEMPLATE=gs://bucket/template.json"]


@pytest.fixture
def no_network(monkeypatch):
    attempts = []

    def refuse(*arguments, **options):
        attempts.append(arguments)
        raise OSError("no network in this test")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert attempts == []


@pytest.mark.usefixtures("no_network")
@pytest.mark.parametrize("files", [3_000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_the_dataflow_request_for_many_files_is_small(tmp_path, monkeypatch, files):
    from pipelines.execute import graph

    monkeypatch.setattr(prepare, "draw_sample", lambda *arguments, **options: Sample())  # The files do not exist.
    sources = [
        Source(url=f"gs://bucket/corpus/{at:06}.json.gz", name=f"{at:06}.json.gz", size=5 * 10**7, stamp="e")
        for at in range(files)
    ]
    monkeypatch.setattr("formats.storage.in_parallel", lambda work, items, near: map(work, items))
    config = PackConfig(inputs=("",), output=str(tmp_path), tokenizer=str(TOKENIZER))
    planned = prepare.prepare_pack(config, sources, print)
    _, slices = Worker.start(planned)
    job = graph.build(planned.job, slices, choose_runner(DATAFLOW, str(tmp_path), []), None).run().job
    assert len(planned.tasks) == files
    assert job.proto_pipeline.ByteSize() + len(job.json()) < 1_000_000
    assert "images/pack:1" in str(job.proto_pipeline.components.environments)
    assert {"Tokenize", "Commit"} < {step.unique_name for step in job.proto_pipeline.components.transforms.values()}
    assert job.options.get_all_options()["save_main_session"] is False


@pytest.mark.usefixtures("no_network")
def test_a_dry_run_from_the_command_commits_nothing(tmp_path):
    assert "not waited for" in pack(STORIES, tmp_path, "--", *DATAFLOW).ok.err
    assert not (tmp_path / "manifest.json").exists()


def test_the_templates_parameters_are_the_commands():
    text = (ROOT / "deploy/dataflow/metadata.json").read_text()
    assert text == template_metadata(), "make schemas"
    ours = {parameter.name for parameter in commands.app.commands["pack"].params}
    theirs = {parameter["name"] for parameter in json.loads(text)["parameters"]}
    assert theirs == ours - {"config", "as_json", "workers"} | {"sdk_container_image", "hub_token_secret"}


@pytest.mark.slow
def test_the_launcher_file_on_the_local_runner(tmp_path):
    second = put(tmp_path / "with space.jsonl", ["One More"])
    given = {"inputs": shlex.join([str(STORIES), str(second)]), "output": tmp_path / "out", "tokenizer": TOKENIZER}
    given |= {"lowercase": "true", "val_fraction": 0.1, "eos": "", "job_name": "from-the-service"}
    subprocess.run(
        [sys.executable, ROOT / "deploy/dataflow/launcher.py", *(f"--{key}={value}" for key, value in given.items())],
        check=True,
    )
    assert (
        open_dataset(tmp_path / "out").id
        == pack([STORIES, second], tmp_path / "direct", "--lowercase", "--val-fraction", 0.1).json["id"]
    )


def test_the_images_keep_the_halves_apart_and_match_the_constraints():
    def packages(extras):
        found = set()
        for line in requires("tokenmill"):
            name, inner_extras, extra = re.match(r'([\w.-]+)(?:\[(.*?)\])?(?:.*extra == "(\w+)")?', line).groups()
            if extra in extras:
                found |= packages(inner_extras.split(",")) if name == "tokenmill" else {name}
        return found

    files = {name: (ROOT / f"deploy/docker/{name}.Dockerfile").read_text() for name in ("pack", "train")}
    installed = {name: packages(re.search(r'"/src\[(.*)\]"', text)[1].split(",")) for name, text in files.items()}
    assert [names & {"torch", "apache-beam"} for names in installed.values()] == [{"apache-beam"}, {"torch"}]
    assert f"apache-beam=={re.search(r'_sdk:([0-9.]+)', files['pack'])[1]}\n" in (ROOT / "constraints.txt").read_text()


def test_no_file_of_the_users_reaches_an_image(tmp_path):
    from docker.utils.build import exclude_paths

    private = [".env", "key.json", "corpus/a.jsonl", "out/run/run.json", ".git/config", "deploy/.env.local"]
    needed = [
        "pyproject.toml",
        "constraints.txt",
        "README.md",
        "LICENSE",
        "tokenmill.py",
        "deploy/dataflow/launcher.py",
        "scripts/compile_kernels.py",
        "examples/sample/tokenizer.json",
    ]
    needed += [f"{package}/inner/a.py" for package in ("schemas", "formats", "pipelines", "runner")]
    for name in (*private, *needed):
        put(tmp_path / name, b"")
    patterns = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert {name for name in exclude_paths(str(tmp_path), patterns) if (tmp_path / name).is_file()} == set(needed)

    for image, copied in (("pack", "deploy/dataflow/launcher.py"), ("train", "deploy/configs/*.yaml")):
        text = (ROOT / f"deploy/docker/{image}.Dockerfile").read_text()
        assert re.findall(r"(?m)^(?:COPY|ADD) (?!--from)(\S+)", text) == [copied]


def test_the_train_image_looks_for_the_driver_where_gke_mounts_it():
    assert "ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in (ROOT / "deploy/docker/train.Dockerfile").read_text()


def make(*arguments, folder=ROOT):
    env = {"PATH": os.environ["PATH"]}  # Under `make test`, the rest holds that make's flags and variables.
    command = ["make", "-n", "-o", "install", *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_images_are_for_x86_and_their_tag_follows_the_code(tmp_path):
    def images():
        commands = make("images", "dataflow-template", *TEMPLATE, folder=tmp_path).stdout.splitlines()
        builds = [shlex.split(command) for command in commands if command.startswith("docker build")]
        assert [build[build.index("--platform") + 1] for build in builds] == ["linux/amd64"] * 4
        names = [build[build.index("-t") + 1] for build in builds]
        assert f"IMAGE={names[-1]}" in builds[-1]
        assert f"'--image={names[-1]}'" in commands[-1]
        (tag,) = {name.rpartition(":")[2] for name in names}
        assert re.fullmatch(r"[0-9a-f]{12}", tag)
        return tag

    shutil.copy(ROOT / "Makefile", tmp_path)
    put(tmp_path / "runner/train.py", b"one")
    first = images()
    put(tmp_path / "runner/__pycache__/train.pyc", b"")
    put(tmp_path / "README.md", b"")
    assert images() == first
    put(tmp_path / "runner/train.py", b"two")
    second = images()
    put(tmp_path / "tokenmill.py", b"")
    assert len({first, second, images()}) == 3


def test_a_templates_workers_run_its_own_image_unless_another_is_named(monkeypatch):
    from apache_beam.options.pipeline_options import PipelineOptions

    assert "sdk_container_image" not in make("dataflow-launch", *TEMPLATE).stdout
    assert "|sdk_container_image=other:2'" in make("dataflow-launch", *TEMPLATE, "IMAGE=other:2").stdout
    launched = []
    monkeypatch.setattr(launcher, "run_job", lambda config, options, reporter, wait: launched.append(options))
    monkeypatch.setenv("TOKENMILL_IMAGE", "own:1")
    for named in ([], ["--sdk_container_image=other:2"]):
        assert launcher.main(["--inputs=a", "--output=b", "--tokenizer=c", *named]) == 0
    images = [PipelineOptions(options).get_all_options()["sdk_container_image"] for options in launched]
    assert images == ["own:1", "other:2"]


@pytest.mark.parametrize(
    ("output", "staging"),
    [
        ("gs://bucket", "gs://bucket/dataflow-staging"),
        ("gs://bucket/", "gs://bucket/dataflow-staging"),
        ("gs://bucket/data/", "gs://bucket/data-staging"),
    ],
)
def test_dataflows_staging_stays_in_the_outputs_bucket(output, staging):
    options = [option for option in DATAFLOW if not option.startswith("--temp_location")]
    assert f"--temp_location={staging}" in choose_runner(options, urls.normalize(output), []).options


def test_make_pack_builds_the_command_or_names_what_is_missing():
    assert "needs PROJECT=... REGION=..." in make("pack", "RUNNER=dataflow").stderr
    words = shlex.split(
        make(
            "pack", "RUNNER=dataflow", "PROJECT=p", "REGION=r", "OUTPUT=gs://b/it's", "BEAM_OPTIONS=--max_num_workers=9"
        ).stdout
    )
    chosen = choose_runner(
        [word for word in words[words.index("--") + 1 :] if word.strip()], words[words.index("--output") + 1], []
    )
    assert {"--project=p", "--max_num_workers=9", "--temp_location=gs://b/it's-staging"} < set(chosen.options)
    assert "--dask_client_address=host:8786" in make("pack", "RUNNER=dask", "DASK_ADDRESS=host:8786").stdout


@pytest.mark.parametrize(
    ("hidden", "package", "arguments", "extra"),
    [
        ("apache_beam", "pipelines", "pack a --tokenizer t --output unused", "pack"),
        ("torch", "runner", "train data --output unused", "train"),
        ("s3fs", "pipelines", "inspect s3://bucket/data", "s3"),
        pytest.param("s3fs", "runner", "train s3://bucket/data --output unused", "s3", marks=pytest.mark.slow),
    ],
)
def test_a_missing_extra_names_its_install_command(hidden, package, arguments, extra):
    code = f"import sys; sys.modules[{hidden!r}] = None; from {package}.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", code, *arguments.split()], capture_output=True, text=True)
    assert f'pip install "tokenmill[{extra}]"' in result.stderr
    assert "Traceback" not in result.stderr
