"""Tokenmill as a library: each command is a function, whose keywords are its flags. See docs/library.md.

Names are imported on first use, so importing this module loads neither Beam nor torch.
"""

import importlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from formats.dataset import Dataset, open_dataset
    from pipelines.api import (
        annotate,
        build,
        check,
        curate,
        drops,
        export,
        find,
        gc,
        import_,
        inspect,
        mix,
        pack,
        query,
        show,
        train_scorer,
        train_tokenizer,
        verify,
        view,
        why,
    )
    from runner.api import batch, compare, evaluate, export_model, find_steps, sample, train
    from runner.data.batch import Batch
    from runner.data.loader import Loader
    from schemas.errors import TokenmillError
    from schemas.reporter import Reporter

__all__ = [
    "Batch",
    "Dataset",
    "Loader",
    "Reporter",
    "TokenmillError",
    "annotate",
    "batch",
    "build",
    "check",
    "compare",
    "curate",
    "drops",
    "evaluate",
    "export",
    "export_model",
    "find",
    "find_steps",
    "gc",
    "import_",
    "inspect",
    "mix",
    "open_dataset",
    "pack",
    "query",
    "sample",
    "show",
    "train",
    "train_scorer",
    "train_tokenizer",
    "verify",
    "view",
    "why",
]

_PACKAGES = ("schemas", "formats", "pipelines", "runner")
_NAMES_BY_MODULE = {
    "formats.dataset": ("Dataset", "open_dataset"),
    "pipelines.api": (
        "annotate",
        "build",
        "check",
        "curate",
        "drops",
        "export",
        "find",
        "gc",
        "import_",
        "inspect",
        "mix",
        "pack",
        "query",
        "show",
        "train_scorer",
        "train_tokenizer",
        "verify",
        "view",
        "why",
    ),
    "runner.api": ("batch", "compare", "evaluate", "export_model", "find_steps", "sample", "train"),
    "runner.data.batch": ("Batch",),
    "runner.data.loader": ("Loader",),
    "schemas.errors": ("TokenmillError",),
    "schemas.reporter": ("Reporter",),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def _find_clash(package: str) -> str | None:
    """Give the path of a file or folder that Python would import in place of one of our packages."""
    ours = os.path.join(os.path.dirname(__file__), package)
    if (module := sys.modules.get(package)) and not module.__spec__:
        return repr(module)
    spec = importlib.util.find_spec(package)
    if spec is None:
        return None
    folders = list(spec.submodule_search_locations or ())
    if spec.origin:
        is_ours = os.path.realpath(spec.origin) == os.path.realpath(os.path.join(ours, "__init__.py"))
        return None if is_ours else next(iter(folders), spec.origin)
    # A folder without __init__.py is found only beside an editable install, and hides only the modules that it has.
    return next((folder for folder in folders if _module_names(folder) & _module_names(ours)), None)


def _module_names(folder: str) -> set[str]:
    names = (name.removesuffix(".py") for name in os.listdir(folder))
    return {name for name in names if name.isidentifier() and not name.startswith("__")}


def _import_our_packages() -> None:
    """Import the four top-level packages, which are empty, so that no later change of folder can hide them.

    A script may need its own package of such a name, so it is told of the clash. Our commands just take ours.
    """
    if os.path.basename(next(iter(sys.argv), "")) in ("tokenmill", "runner"):
        sys.path.insert(0, os.path.dirname(__file__))
        for package in _PACKAGES:
            importlib.import_module(package)
        del sys.path[0]
    for package in _PACKAGES:
        if path := _find_clash(package):
            raise ImportError(
                f"{path} hides Tokenmill's own package {package!r}, since Python finds it first. Rename it, or keep "
                "its folder off the import path: out of PYTHONPATH, and with `python -P` if it is the current folder "
                "or the script's.",
                name=package,
                path=path,
            )
        importlib.import_module(package)


def _tokenmill_command() -> None:
    importlib.import_module("pipelines.cli").main()


def _runner_command() -> None:
    importlib.import_module("runner.cli").main()


_import_our_packages()
