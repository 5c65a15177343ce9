"""A user's own `schemas`, `formats`, `pipelines` or `runner`, in the folder that a real process runs from."""

import os
import subprocess
import sys
import tomllib

import pytest

from tests.support.commands import Result, pack, pack_arguments
from tests.support.files import ROOT, put
from tokenmill import open_dataset

# An editable install is a finder that is asked after the import path, where an ordinary one is the path's last entry.
EDITABLE = f"""
import sys
from importlib.machinery import PathFinder

class Finder:
    def find_spec(name, path=None, target=None):
        *parents, _ = parts = name.split(".")
        if parts[0] in ("tokenmill", "schemas", "formats", "pipelines", "runner") and len(parents) < 2:
            return PathFinder.find_spec(name, ["/".join([{str(ROOT)!r}, *parents])])

sys.meta_path.insert(sys.meta_path.index(PathFinder) + 1, Finder)
"""
SHOUT = b"def fix(record):\n    return {'text': record['text'].upper()}\n"
NEVER_IMPORTED = b"raise SystemExit('the wrong module was imported')\n"


class Project:
    """A user's folder, with Tokenmill installed elsewhere."""

    def __init__(self, tmp_path, install):
        self.folder, self._outside = tmp_path / "project", tmp_path / "outside"
        self._installed = ROOT if install == "ordinary" else self._outside
        put(self._outside / "sitecustomize.py", EDITABLE.encode())
        put(self.folder / "in.jsonl", ["an otter"])

    def python(self, *arguments, path=()):
        env = os.environ | {"PYTHONPATH": os.pathsep.join([*path, str(self._installed)])}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True, timeout=180)
        return Result(done.returncode, done.stdout, done.stderr)

    def command(self, name, *arguments, **options):
        """Run a command by a script like the one that pip writes."""
        entry = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"][name]
        module, function = entry.split(":")
        script = put(self._outside / "bin" / name, f"from {module} import {function}\n{function}()\n".encode())
        return self.python(script, *arguments, **options)

    def pack(self, function, **options):
        return self.command("tokenmill", *pack_arguments("in.jsonl", "out", "--map", function), **options)

    def packed_text(self):
        data = open_dataset(self.folder / "out")
        return data.decode(data[0][:-1])


@pytest.fixture(params=["ordinary", "editable"])
def project(request, tmp_path):
    return Project(tmp_path, request.param)


@pytest.mark.parametrize("file", ["schemas/__init__.py", "runner.py"])
def test_import_names_the_clash_and_its_remedies_work(project, file):
    put(project.folder / file, NEVER_IMPORTED)
    put(project.folder / "script.py", b"import tokenmill\n")
    clash = project.folder / file.removesuffix("/__init__.py")
    for failed in (
        project.python("script.py"),
        project.python("-c", "import tokenmill"),
        project.python("-P", "script.py", path=["."]),
    ):
        last_line = failed.err.splitlines()[-1]
        assert last_line.startswith(f"ImportError: {clash} hides Tokenmill's own package {clash.stem!r}")
        assert all(remedy in last_line for remedy in ("Rename", "PYTHONPATH", "python -P"))
    assert project.python("-P", "script.py").ok
    clash.rename(clash.with_stem("mine"))
    assert project.python("script.py").ok


def test_a_folder_that_is_no_package_is_a_clash_only_where_it_hides_a_module(project, request):
    use = ("-c", "import tokenmill; tokenmill.TokenmillError")
    put(project.folder / "schemas/record.json", b"{}")
    assert project.python(*use).ok
    put(project.folder / "schemas/errors.py", NEVER_IMPORTED)
    if request.node.callspec.params["project"] == "editable":
        assert f"ImportError: {project.folder / 'schemas'} hides" in project.python(*use).err
    else:
        assert project.python(*use).ok


def test_a_child_process_imports_our_packages_whatever_its_path_holds(project):
    for file in ("schemas/__init__.py", "formats/children.py", "pipelines/__init__.py", "runner.py"):
        put(project.folder / file, NEVER_IMPORTED)
    child = "import formats.children, pipelines.cli, runner, schemas.errors, tokenmill; print(runner.__file__)"
    parent = f"""
import os, sys, tokenmill
sys.path.insert(0, "")
from formats.children import Child
sys.exit(Child({child!r}, os.environ).process.wait())
"""
    assert project.python("-P", "-c", parent).ok.out == f"{ROOT / 'runner/__init__.py'}\n"


def test_the_command_maps_with_a_module_that_lies_beside_clashing_ones(tmp_path):
    project = Project(tmp_path, "editable")
    for file in ("schemas/__init__.py", "formats/documents.py", "pipelines/__init__.py", "runner.py"):
        put(project.folder / file, NEVER_IMPORTED)
    put(project.folder / "mine.py", b"import tokenmill\n" + SHOUT)
    assert project.pack("mine:fix", path=["."]).ok
    assert project.packed_text() == "AN OTTER"
    assert project.command("runner", "--help", path=["."]).ok


def test_a_function_may_live_in_and_import_the_users_own_packages_and_its_edits_count(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    put(tmp_path / "pipelines/__init__.py", b'"""Ours."""\n')
    put(tmp_path / "pipelines/clean.py", b"from schemas.words import WORD\nfix = lambda record: {'text': WORD}\n")
    source = put(tmp_path / "in.jsonl", ["a"])
    for word in ("otter", "heron"):  # Python takes a .pyc for current if the source has the same size and second.
        os.utime(put(tmp_path / "schemas/words.py", f"WORD = {word!r}".encode()), (1e9, 1e9))
        assert pack(source, tmp_path / word, "--map", "pipelines.clean:fix").ok
        data = open_dataset(tmp_path / word)
        assert data.decode(data[0][:-1]) == word


@pytest.mark.parametrize(
    ("file", "function"),
    [
        ("pipelines/read.py", "pipelines.read:fix"),
        ("schemas/__init__.py", "mine:fix"),
        pytest.param("runner.py", "runner:fix", marks=pytest.mark.slow),
    ],
)
def test_a_function_that_ours_would_hide_is_refused_with_the_path_to_rename(tmp_path, monkeypatch, file, function):
    monkeypatch.chdir(tmp_path)
    put(tmp_path / file, SHOUT)
    put(tmp_path / "mine.py", b"from schemas import fix\n")
    result = pack(put(tmp_path / "in.jsonl", ["a"]), tmp_path / "out", "--map", function)
    result.refused(f"hides {tmp_path / file.partition('/')[0]}. Rename that")
