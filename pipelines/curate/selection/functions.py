"""A user's function of `--map`: find it, hash its module's source, and call it."""

import importlib
import importlib.util
import operator
import os
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from formats.hashes import hash_bytes
from formats.imports import explain_clash, is_installed
from pipelines.read.records import BadRecord, describe
from schemas.errors import SettingsError
from schemas.quotes import quote
from schemas.stages import MapFunction


class UserFunction:
    """It imports the user's code for good, so it belongs in a process of `MapProcesses`."""

    def __init__(self, name: str) -> None:
        module_name, _, attribute = name.partition(":")
        if not (module_name and attribute) or module_name.endswith(".py") or module_name == "__main__":
            raise SettingsError(
                f"--map cannot be {name!r}. Put the function in a module, and write package.module:function, "
                "as in --map clean:strip_menus for a file clean.py in this folder."
            )
        self._name, self._path = name, ""
        try:
            source = self._source_of(module_name)
            self._call: Callable[[Any], Any] = operator.attrgetter(attribute)(importlib.import_module(module_name))
        except BaseException as error:
            remedy = "Install its module on each worker, or run from the folder that has it."
            raise SettingsError(
                f"--map {name} cannot be imported: {self._told(error)}. {explain_clash(module_name, error) or remedy}"
            ) from None
        if not callable(self._call):
            raise SettingsError(f"--map {name} is {describe(self._call)}. Name a function that takes a record.")
        self.identity = MapFunction(name=name, source=hash_bytes(source.encode()))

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
        except BaseException as error:  # Ctrl-C does not reach this process.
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

    def _source_of(self, module_name: str) -> str:
        spec = importlib.util.find_spec(module_name)
        if spec is None:
            raise ModuleNotFoundError(f"no module is named {module_name!r}")
        get_source = getattr(spec.loader, "get_source", None)
        source: str | None = get_source and get_source(module_name)
        if source is None:
            raise ImportError(f"{module_name} has no Python source")
        self._path = spec.origin or module_name
        return source

    def _told(self, error: BaseException) -> str:
        """Name an error and the last line of the user's code that it passed. No folder, since rejects are stored."""
        place = ""
        for frame, line in traceback.walk_tb(error.__traceback__):
            path = frame.f_code.co_filename
            if path == self._path or (os.path.isabs(path) and path != __file__ and not is_installed(path)):
                place = f" in line {line} of {os.path.basename(path)}"
        try:
            words = str(error)[:300]
        except Exception:
            words = ""
        return f"{type(error).__name__}{place}{quote(words) if words else ''}"
