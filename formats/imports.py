"""Importing a user's own modules beside ours.

They usually lie in the folder that a command is run from. That folder may also have a `schemas` or a `pipelines` of
its own, and a process can hold only one module of each name. Ours always takes the name.
"""

import ast
import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_PACKAGES = ("schemas", "formats", "pipelines", "runner")
_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def import_path(function: Callable[..., Any]) -> str:
    """Name a module's function so that another process can find it."""
    return f"{function.__module__}:{function.__name__}"


@contextlib.contextmanager
def importing_from(folder: str) -> Iterator[None]:
    if folder in sys.path:
        yield
        return
    sys.path.append(folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def allow_imports_from(folder: str) -> None:
    """Make a folder's modules importable for good, in a process that is ours alone.

    A user's package that has the name of one of ours is searched after ours, so `pipelines.clean` is found. That is
    done only where it equals an ordinary import: its `__init__.py` has no code, and no module of ours hides one of its.
    """
    sys.path.append(folder)
    for package in _PACKAGES:
        spec = _users_own(package)
        if spec and spec.submodule_search_locations and not _has_code(spec.origin):
            theirs, ours = list(spec.submodule_search_locations), importlib.import_module(package).__path__
            if all(_module_names(path).isdisjoint(_module_names(ours[0])) for path in theirs):
                ours.extend(theirs)


def explain_clash(module_name: str, error: BaseException) -> str | None:
    """If a user's module failed to import because one of our packages hides theirs, say so and give the remedy."""
    missing = error.name if isinstance(error, ImportError) else None
    if isinstance(error, AttributeError):
        missing = getattr(error.obj, "__name__", None)
    package = str(missing or module_name).partition(".")[0]
    spec = _users_own(package) if package in _PACKAGES else None
    if spec is None:
        return None
    path = next(iter(spec.submodule_search_locations or ()), spec.origin)
    if path in importlib.import_module(package).__path__:  # It is not hidden, so the error has another cause.
        return None
    return f"Tokenmill's own package {package!r} hides {path}. Rename that, and change the imports that name it."


def is_ours(path: str) -> bool:
    """Tell whether a module's file is Tokenmill's."""
    return path.startswith(tuple(os.path.join(_ROOT, package, "") for package in _PACKAGES))


def is_installed(path: str) -> bool:
    """Tell whether a module's file is the standard library's or an installed package's."""
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
    return in_packages or path.startswith(os.path.dirname(os.__file__) + os.sep)


def _users_own(package: str) -> ModuleSpec | None:
    """Find what a name would import if Tokenmill were not installed."""
    others = (folder for folder in sys.path if os.path.realpath(folder) != os.path.realpath(_ROOT))
    specs = [spec for folder in others if (spec := PathFinder.find_spec(package, [folder]))]
    return min(specs, key=lambda spec: spec.origin is None, default=None)  # One without __init__.py comes last.


def _has_code(path: str | None) -> bool:
    """Tell whether a file has more than comments and a docstring."""
    try:
        module = ast.parse(Path(path).read_bytes() if path else b"")
    except (OSError, SyntaxError, ValueError):
        return True
    return len(module.body) > (ast.get_docstring(module) is not None)


def _module_names(folder: str) -> set[str]:
    names = (name.removesuffix(".py") for name in os.listdir(folder))
    return {name for name in names if name.isidentifier() and not name.startswith("__")}
