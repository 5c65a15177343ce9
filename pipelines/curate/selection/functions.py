"""A user's function of `--map`: find it, hash its source, and call it."""

import importlib.util
import operator
import os
import sys
import threading
import traceback
import types
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from formats.hashes import hash_bytes
from formats.imports import importing_from
from pipelines.read.records import BadRecord, describe
from schemas.errors import SettingsError
from schemas.stages import MapFunction

_loading = threading.Lock()


class UserFunction:
    """The code that runs is the very source that was hashed, even where an earlier version of it is imported."""

    def __init__(self, name: str) -> None:
        module_name, _, attribute = name.partition(":")
        if not (module_name and attribute) or module_name.endswith(".py") or module_name == "__main__":
            raise SettingsError(
                f"--map cannot be {name!r}. Put the function in a module, and write package.module:function, "
                "as in --map clean:strip_menus for a file clean.py in this folder."
            )
        self._name, self._path = name, ""
        try:
            with _loading, importing_from(os.getcwd()):
                source_hash, module = self._load(module_name)
            self._call: Callable[[Any], Any] = operator.attrgetter(attribute)(module)
        except (Exception, SystemExit) as error:
            raise SettingsError(
                f"--map {name} cannot be imported: {self._told(error)}. Install its module on each worker, "
                "or run from the folder that has it."
            ) from None
        if not callable(self._call):
            raise SettingsError(f"--map {name} is {describe(self._call)}. Name a function that takes a record.")
        self.identity = MapFunction(name=name, source=source_hash)

    @classmethod
    def as_planned(cls, planned: MapFunction) -> "UserFunction":
        function = cls(planned.name)
        if function.identity != planned:
            raise SettingsError(
                f"The source of --map {planned.name} is not the one that the job started with. "
                "Give each worker the same file, and run the command again."
            )
        return function

    def __call__(self, record: Mapping[str, Any]) -> dict[str, Any] | None:
        try:
            result = self._call(record)
        except (Exception, SystemExit) as error:
            raise BadRecord(f"--map {self._name} raised {self._told(error)}") from None
        if result is None:
            return None
        if not isinstance(result, dict):
            raise BadRecord(f"--map {self._name} returned {describe(result)}, not a dict or None")
        try:
            msgspec.json.encode(list(result.values()), enc_hook=lambda value: "")
        except (UnicodeEncodeError, TypeError, RecursionError) as error:
            raise BadRecord(f"--map {self._name} returned a record that is not valid JSON ({error})") from None
        return result

    def _load(self, module_name: str) -> tuple[str, types.ModuleType]:
        """Run a module's source under a name of its own, once in a process."""
        importlib.invalidate_caches()
        spec = importlib.util.find_spec(module_name)
        if spec is None:
            raise ModuleNotFoundError(f"no module is named {module_name!r}")
        get_source = getattr(spec.loader, "get_source", None)
        source = get_source and get_source(module_name)
        if source is None:
            raise ImportError(f"{module_name} has no Python source")
        self._path = spec.origin or module_name
        source_hash = hash_bytes(source.encode())
        own_name = f"{module_name}_{hash_bytes(os.fsencode(self._path))}{source_hash}"
        if own_name not in sys.modules:
            module = sys.modules[own_name] = types.ModuleType(own_name)
            module.__file__, module.__package__ = self._path, spec.parent
            try:
                exec(compile(source, self._path, "exec"), module.__dict__)
            except BaseException:
                del sys.modules[own_name]
                raise
        return source_hash, sys.modules[own_name]

    def _told(self, error: BaseException) -> str:
        """Name an error and the last line of the user's module that it passed. No folder, since rejects are stored."""
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == self._path]
        place = f" in line {lines[-1]} of {os.path.basename(self._path)}" if lines else ""
        detail = str(error)[:300].encode(errors="backslashreplace").decode()
        return f"{type(error).__name__}{place}" + (f" ({detail})" if detail else "")
