"""What can be checked of deploy/ without a cloud, a cluster or Docker."""

import json
import re
import shlex
import socket
import subprocess
import sys
from importlib.metadata import requires

import pytest
import typer
import yaml

from formats import open_dataset
from pipelines import cli, prepare
from pipelines.runners import choose_runner
from pipelines.sample import Sample
from schemas.job import Source
from schemas.pack import PackConfig
from scripts.make_schemas import template_metadata
from tests.support.commands import pack, runner
from tests.support.files import ROOT, STORIES, TOKENIZER, put

DATAFLOW = ["--runner=dataflow", "--project=my-project", "--region=us-central1", "--temp_location=gs://bucket/tmp"]
DATAFLOW += ["--sdk_container_image=images/pack:1", "--dry_run=True", "--no_auth"]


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
def test_the_dataflow_request_for_200_000_files_is_small(tmp_path, monkeypatch):
    from pipelines import graph

    monkeypatch.setattr(prepare, "draw_sample", lambda *arguments, **options: Sample())  # The files do not exist.
    sources = [
        Source(url=f"gs://bucket/corpus/{at:06}.json.gz", name=f"{at:06}.json.gz", size=5 * 10**7, stamp="e")
        for at in range(200_000)
    ]
    monkeypatch.setattr("formats.storage.in_parallel", lambda work, items, near: map(work, items))
    prepared = prepare.prepare(PackConfig(inputs=("",), output=str(tmp_path), tokenizer=str(TOKENIZER)), sources, print)
    job = graph.build(prepared.job, prepared.slices, choose_runner(DATAFLOW, str(tmp_path), [])).run().job
    assert prepared.job.tasks == 200_000
    assert job.proto_pipeline.ByteSize() + len(job.json()) < 1_000_000
    assert "images/pack:1" in str(job.proto_pipeline.components.environments)
    assert {"Tokenize", "Commit"} < {own.unique_name for own in job.proto_pipeline.components.transforms.values()}
    assert job.options.get_all_options()["save_main_session"] is False


@pytest.mark.usefixtures("no_network")
def test_a_dry_run_from_the_command_commits_nothing(tmp_path):
    assert "not waited for" in pack(STORIES, tmp_path, "--", *DATAFLOW).ok.err
    assert not (tmp_path / "manifest.json").exists()


def test_the_templates_parameters_are_the_commands():
    text = (ROOT / "deploy/dataflow/metadata.json").read_text()
    assert text == template_metadata(), "make schemas"
    ours = {own.name for own in typer.main.get_command(cli.app).commands["pack"].params}
    assert {own["name"] for own in json.loads(text)["parameters"]} == ours - {"config_file", "as_json", "workers"} | {
        "sdk_container_image"
    }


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
            name, own, extra = re.match(r'([\w.-]+)(?:\[(.*?)\])?(?:.*extra == "(\w+)")?', line).groups()
            if extra in extras:
                found |= packages(own.split(",")) if name == "tokenmill" else {name}
        return found

    files = {name: (ROOT / f"deploy/docker/{name}.Dockerfile").read_text() for name in ("pack", "train")}
    installed = {name: packages(re.search(r'"/src\[(.*)\]"', text)[1].split(",")) for name, text in files.items()}
    assert [own & {"torch", "apache-beam"} for own in installed.values()] == [{"apache-beam"}, {"torch"}]
    assert f"apache-beam=={re.search(r'_sdk:([0-9.]+)', files['pack'])[1]}\n" in (ROOT / "constraints.txt").read_text()


def test_the_kubernetes_jobs_command_plans_a_run(story_data, tmp_path):
    from torch.distributed.run import parse_args

    service, job = yaml.safe_load_all((ROOT / "deploy/kubernetes/train.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    replaced = {"$(NODE_RANK)": "0", "s3://BUCKET/datasets/corpus": story_data, "s3://BUCKET": tmp_path, "/src": ROOT}
    arguments = pod["containers"][0]["args"]
    for old, new in replaced.items():
        arguments = [own.replace(old, str(new)) for own in arguments]
    parsed = parse_args(arguments)
    assert int(parsed.nnodes) == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert parsed.master_addr == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    assert pod["subdomain"] == service["metadata"]["name"]
    assert "4,769 of 256 x 2,048" in runner(*parsed.training_script_args, "--dry-run").ok.out


def test_the_slurm_script_hands_its_arguments_to_torchrun(tmp_path):
    from torch.distributed.run import parse_args

    for name, body in {"scontrol": "printf 'node1\\nnode2\\n'", "srun": 'printf "%s\\n" "$@"'}.items():
        put(tmp_path / name, f"#!/bin/sh\n{body}\n".encode()).chmod(0o755)
    env = {
        "PATH": f"{tmp_path}:/usr/bin:/bin",
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_NNODES": "2",
        "SLURM_JOB_ID": "7",
    }
    lines = subprocess.check_output(
        ["bash", ROOT / "deploy/slurm/train.sbatch", "my data"], env=env, text=True
    ).splitlines()
    parsed = parse_args(lines[lines.index("torchrun") + 1 :])
    assert (parsed.rdzv_endpoint, parsed.nnodes, parsed.training_script_args) == (
        "node1:29500",
        "2",
        ["train", "my data"],
    )


def test_make_pack_builds_the_command_or_names_what_is_missing():
    def make(*variables):
        return subprocess.run(
            ["make", "-n", "-o", "install", "pack", *variables], cwd=ROOT, capture_output=True, text=True
        )

    assert "needs PROJECT=... REGION=..." in make("RUNNER=dataflow").stderr
    words = shlex.split(
        make(
            "RUNNER=dataflow", "PROJECT=p", "REGION=r", "OUTPUT=gs://b/it's", "BEAM_OPTIONS=--max_num_workers=9"
        ).stdout
    )
    chosen = choose_runner(
        [word for word in words[words.index("--") + 1 :] if word.strip()], words[words.index("--output") + 1], []
    )
    assert {"--project=p", "--max_num_workers=9", "--temp_location=gs://b/it's-staging"} < set(chosen.options)
    assert "--dask_client_address=host:8786" in make("RUNNER=dask", "DASK_ADDRESS=host:8786").stdout


@pytest.mark.parametrize(
    ("hidden", "command", "extra"),
    [("apache_beam", "pipelines", "pack"), ("torch", "runner", "train"), ("s3fs", "runner", "s3")],
)
def test_a_missing_extra_names_its_install_command(hidden, command, extra):
    arguments = ["pack", "a", "--tokenizer", "t"] if command == "pipelines" else ["train", "s3://bucket/data"]
    code = f"import sys; sys.modules[{hidden!r}] = None; from {command}.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", code, *arguments, "--output", "unused"], capture_output=True, text=True
    )
    assert f'pip install "tokenmill[{extra}]"' in result.stderr
    assert "Traceback" not in result.stderr
