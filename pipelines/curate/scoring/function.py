"""A user's function as a score. It runs in processes of its own, each of which imports it once.

A rerun checks the function on a few documents, and does not run it twice as `--map` is, since a judge may cost hours or
money. A change in a remote service shows only in the scores of those few.
"""

import contextlib
import functools
import math
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from formats.hashes import hash_json
from formats.storage.faults import reporting
from pipelines.curate.scoring.dependencies import Dependencies
from pipelines.curate.user_code import UserCode, is_users
from pipelines.process import Send, UserProcesses
from pipelines.read.records import describe
from schemas.errors import InputError, SettingsError
from schemas.stages import MapFunction
from schemas.stored import Frozen

_MOST_TEXTS, _MOST_CHARACTERS = 64, 4 << 20  # Of one call.


class PlannedFunction(Frozen, frozen=True):
    """`modules` has the source of the user's own modules that importing it loads, by their paths."""

    identity: MapFunction
    modules: dict[str, str]


def plan_function(name: str) -> PlannedFunction:
    with contextlib.closing(UserProcesses("--score")) as processes:
        return processes.call(_plan, name)


class FunctionModel:
    """`dependencies` has the hashes of what the function has read so far, in all its processes."""

    def __init__(self, planned: PlannedFunction) -> None:
        self._identity, self._modules = planned.identity, hash_json(planned.modules)
        self.dependencies: frozenset[str] = frozenset()
        self._processes: dict[int, UserProcesses] = {}
        self._lock = threading.Lock()
        with reporting("write to", tempfile.gettempdir()):
            self._folder = tempfile.TemporaryDirectory(prefix="tokenmill-")  # For a worker that lacks the modules.
            for path, source in planned.modules.items():
                Path(self._folder.name, path).parent.mkdir(parents=True, exist_ok=True)
                Path(self._folder.name, path).write_bytes(source.encode("latin-1"))

    def scores(self, texts: list[str], threads: int) -> list[float]:
        # Left alone, torch would start a thread for each core in each worker.
        processes = self._processes.setdefault(threads, UserProcesses("--score", {"OMP_NUM_THREADS": str(threads)}))
        arguments = self._identity, self._modules, self._folder.name
        return [
            score for some in _calls(texts) for score in processes.call(_score, *arguments, some, hear=self._note_read)
        ]

    def close(self) -> None:
        for processes in self._processes.values():
            processes.close()
        self._folder.cleanup()

    def _note_read(self, hashes: list[str]) -> None:
        with self._lock:
            self.dependencies |= {*hashes}


def _calls(texts: list[str]) -> Iterator[list[str]]:
    some, size = list[str](), 0
    for text in texts:
        if some and (len(some) == _MOST_TEXTS or size + len(text) > _MOST_CHARACTERS):
            yield some
            some, size = [], 0
        some.append(text)
        size += len(text)
    if some:
        yield some


class _Function(UserCode):
    flag, example, takes = "--score", "--score quality=judge:rate for a file judge.py", "a list of texts"

    def scores(self, texts: list[str]) -> list[float]:
        try:
            result = self._result(texts)
        except BaseException as error:  # Ctrl-C does not reach this process.
            raise InputError(
                f"--score {self.identity.name} raised {self.told(error)}, {self._culprit(texts)}. It gets a list of "
                "texts. Mend it, and run the command again."
            ) from None
        if not isinstance(result, list) or len(result) != len(texts):
            found = f"a list of {len(result):,}" if isinstance(result, list) else describe(result)
            raise self._misfit(f"{found} for a list of {len(texts):,} texts")
        return list(map(self._number, result))

    def _result(self, texts: list[str]) -> Any:
        result = self.function(list(texts))
        if hasattr(result, "tolist"):  # An array or a tensor.
            return result.tolist()
        return list(result) if isinstance(result, tuple | range | Iterator) else result

    def _number(self, value: Any) -> float:
        with contextlib.suppress(AttributeError, TypeError, ValueError, OverflowError, RuntimeError):
            return math.nan if value is None else float(value.__float__())
        raise self._misfit(f"{describe(value)} for a text")

    def _misfit(self, found: str) -> SettingsError:
        return SettingsError(
            f"--score {self.identity.name} returned {found}. Return a list that has a number or None for each text."
        )

    def _culprit(self, texts: list[str]) -> str:
        for text in texts:
            try:
                self._result([text])
            except BaseException:
                return f"on the text that starts {text[:80]!r}"
        return f"on a list of {len(texts):,} texts, though on none of them alone"


def _import(name: str) -> tuple[_Function, dict[str, str]]:
    known, function, modules = set(sys.modules), _Function(name), {}
    for module_name in sorted(sys.modules.keys() - known):
        spec = _spec_of(sys.modules[module_name])
        if spec and spec.name == module_name and spec.origin and spec.origin.endswith(".py") and is_users(spec.origin):
            path = module_name.replace(".", "/") + ("/__init__.py" if spec.submodule_search_locations else ".py")
            modules[path] = spec.loader.get_data(spec.origin).decode("latin-1")
    return function, modules


def _spec_of(module: object) -> Any:
    """Look past `__getattr__`, since a lazy module would import all that it stands for."""
    members: Mapping[str, Any] = getattr(module, "__dict__", {})
    return members.get("__spec__")


def _plan(name: str, send: Send) -> PlannedFunction:
    function, modules = _import(name)
    return PlannedFunction(function.identity, modules)


@functools.cache
def _loaded(identity: MapFunction, modules_hash: str, folder: str) -> tuple[_Function, Dependencies]:
    sys.path.append(folder)
    dependencies = Dependencies()
    function, modules = _import(identity.name)
    if (function.identity, hash_json(modules)) != (identity, modules_hash):
        raise function.changed(identity.name)
    for path in modules:
        module = sys.modules[path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")]
        dependencies.name_files(list(vars(module).values()))
    return function, dependencies


def _score(identity: MapFunction, modules_hash: str, folder: str, texts: list[str], send: Send) -> list[float]:
    function, dependencies = _loaded(identity, modules_hash, folder)
    scores = function.scores(texts)
    if hashes := dependencies.take_hashes():
        send(hashes)
    return scores
