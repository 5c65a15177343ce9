"""The pack image's compiled kernels: its script, with its settings of numba, on a copy of the code."""

import os
import platform
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from formats.dataset import Snapshot
from formats.keywords import configure
from pipelines.curate.curators import CURATORS, AnnotateConfig, CurateConfig, PackConfig, chosen_curators
from scripts import compile_kernels
from tests.cluster.crawl import crawl
from tests.support.files import ROOT, put

_CONFIGS = {"pack": PackConfig, "curate": CurateConfig, "annotate": AnnotateConfig}
_ON_ANOTHER_PROCESSOR = """
import llvmlite.binding as llvm
llvm.get_host_cpu_name = lambda: "another"
llvm.get_host_cpu_features = lambda: llvm.targets.FeatureMap(sse2=True, avx2=True, another=True)
from pipelines.cli import main
from pipelines.job.curating import deduplicate
deduplicate.BLOCK_DOCUMENTS = 100
main()
"""
_LIST_KERNELS = """
import importlib, pkgutil, numba, pipelines.curate, pipelines.learn
walks = [pkgutil.walk_packages(each.__path__, f"{each.__name__}.") for each in (pipelines.curate, pipelines.learn)]
for found in (module for walk in walks for module in walk):
    for value in vars(importlib.import_module(found.name)).values():
        if isinstance(value, numba.core.dispatcher.Dispatcher) and value.stats.cache_path:
            print(value.py_func.__module__.rpartition(".")[2] + "." + value.py_func.__qualname__)
"""
_MINHASH_ASSEMBLY = """
import numba, numpy as np
from pipelines.curate.signatures import _minhashes
uncached = numba.njit(**_minhashes.targetoptions | {"nopython": None})(_minhashes.py_func)
room = np.empty(9, "u8"), np.empty(224, "u8"), np.empty((1, 224), "u2")
uncached(np.arange(9, dtype="u4"), np.array([0, 9]), 0, *room)
print(*uncached.inspect_asm().values())
"""


def test_the_script_switches_on_every_curator(tmp_path):
    switched_on = set()
    for command, settings in compile_kernels.jobs(tmp_path, tmp_path / "tokenizer.json"):
        output = {} if command == "annotate" else {"output": tmp_path}
        if command in _CONFIGS:
            switched_on |= chosen_curators(configure(_CONFIGS[command], output | settings), command).keys()
    assert switched_on == set(CURATORS), "Add a job to scripts/compile_kernels.py."


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    if platform.machine() != "x86_64":
        pytest.skip("the image's settings are for x86-64")
    folder = tmp_path_factory.mktemp("image")
    for package in ("schemas", "formats", "pipelines", "runner"):
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "tokenmill.py", folder)
    stage = (ROOT / "deploy/docker/pack.Dockerfile").read_text().partition("AS python-amd64\nENV ")[2].splitlines()[0]
    env = os.environ | dict(setting.split("=") for setting in stage.split())
    env |= {"PYTHONPATH": str(folder), "NUMBA_CACHE_DIR": str(folder / "cache")}

    def python(*arguments):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)], cwd=folder, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    python(compile_kernels.__file__)
    return SimpleNamespace(folder=folder, python=python, compiled=lambda: {*(folder / "cache").rglob("*.nbc")})


@pytest.mark.slow
def test_every_kernel_is_compiled(image):
    compiled = {path.name.partition("-")[0] for path in image.compiled()}
    assert compiled == set(image.python("-c", _LIST_KERNELS).split())


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["2-bytes.json", "4-bytes.json"])
def test_a_job_on_another_processor_compiles_nothing(image, tmp_path, tokenizer):
    def tokenmill(*arguments):
        return image.python("-c", _ON_ANOTHER_PROCESSOR, *arguments)

    compile_kernels.write_inputs(tmp_path)
    for path in image.folder.rglob("*.py"):
        os.utime(path, (1, 1))  # An image's layers do not keep the times exactly.
    before = {path: path.stat().st_mtime_ns for path in image.compiled()}
    sample, out = compile_kernels.SAMPLE, tmp_path / "out"
    flags = ("--language", "en", "--workers", 1, "--dedup", "near", "--decontaminate", sample / "pairs.jsonl")
    flags += ("--max-line-repeats", 20)
    inputs = (put(tmp_path / "crawl.warc.gz", b"".join(crawl().values())), "--tokenizer", tmp_path / tokenizer)
    tokenmill("pack", *inputs, "--output", out, "--val-fraction", 0.1, "--filter", "gopher", *flags)
    tokenmill("curate", out, "--output", tmp_path / "curated", "--filter", "fineweb", *flags)
    assert {path: path.stat().st_mtime_ns for path in image.compiled()} == before
    assert Snapshot.open(str(out)).manifest.tokenizer.token_width == int(tokenizer[0])


@pytest.mark.slow
def test_the_kernels_use_avx2_and_nothing_later(image):
    assembly = image.python("-c", _MINHASH_ASSEMBLY)
    assert re.search(r"\bvp\w+\s.*%ymm", assembly)
    assert "%zmm" not in assembly
