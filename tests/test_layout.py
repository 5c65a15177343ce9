"""Rules of the source that import-linter cannot hold."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.commands import spawn
from tests.support.files import ROOT

PACKAGES = ("schemas", "formats", "pipelines", "runner")
MODULES = {path: ast.parse(path.read_text()) for package in PACKAGES for path in (ROOT / package).rglob("*.py")}
# What runs only in a process that is ours alone.
OWNS_ITS_PROCESS = ("/cli/", "/console/", "/process.py", "/children.py")
PROCESS_WIDE = {"print", "sys.exit", "os._exit", "signal.signal", "logging.disable", "logging.basicConfig", "os.chdir"}
PROCESS_WIDE |= {"os.environ.update", "os.environ.setdefault", "warnings.catch_warnings", "torch.manual_seed"}


def test_no_module_is_named_like_one_of_the_standard_library():
    names = {part for path in MODULES for part in path.relative_to(ROOT).with_suffix("").parts}
    assert names & {*sys.stdlib_module_names, "utils", "common"} <= {"__main__"}


def imported_by(node):
    """List the top-level modules that some code imports when it runs."""
    if isinstance(node, ast.Import):
        yield from (alias.name.partition(".")[0] for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        yield node.module.partition(".")[0]
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from imported_by(child)


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    declared = {canonicalize_name(Requirement(line).name) for line in (*project["dependencies"], *extras)}
    standard = {*sys.stdlib_module_names, "compression"}  # That one from Python 3.14 on.
    libraries = {name for module in MODULES.values() for name in imported_by(module)} - standard - set(PACKAGES)
    assert {"numpy", "huggingface_hub"} <= libraries
    sources = packages_distributions()
    undeclared = [name for name in libraries if declared.isdisjoint(map(canonicalize_name, sources.get(name, [name])))]
    assert undeclared == []


def test_the_library_changes_nothing_of_its_process():
    def effects(module):
        for node in ast.walk(module):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in PROCESS_WIDE:
                yield ast.unparse(node.func)
            if (
                isinstance(node, ast.Subscript)
                and ast.unparse(node.value) == "os.environ"
                and not isinstance(node.ctx, ast.Load)
            ):
                yield ast.unparse(node)

    with_effects = [str(path) for path, module in MODULES.items() if any(effects(module))]
    assert any("/cli/" in path for path in with_effects)
    assert [path for path in with_effects if not any(part in path for part in OWNS_ITS_PROCESS)] == []


@pytest.mark.parametrize("command", ["tokenmill", "runner"])
def test_help_does_not_wait_for_numpy(command):
    imports = spawn(command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).ok.err
    assert "| click" in " ".join(imports.split())
    assert "numpy" not in imports
