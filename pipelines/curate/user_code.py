"""Import the function that a user names as package.module:function, and tell of its errors."""

import importlib
import importlib.util
import operator
import os
import traceback
from collections.abc import Callable
from typing import Any, ClassVar, Self

from formats.hashes import hash_bytes
from formats.imports import explain_clash, is_installed, is_ours
from pipelines.read.records import describe
from schemas.errors import SettingsError, quote
from schemas.stages import MapFunction


class UserCode:
    """It imports the user's code for good, so it belongs in a process of `UserProcesses`."""

    # For messages: the flag that names the function, a use of it, and the function's argument.
    flag: ClassVar[str]
    example: ClassVar[str]
    takes: ClassVar[str]

    def __init__(self, name: str) -> None:
        module_name, _, attribute = name.partition(":")
        if not (module_name and attribute) or module_name.endswith(".py") or module_name == "__main__":
            raise SettingsError(
                f"{self.flag} cannot be {name!r}. Put the function in a module, and write package.module:function, "
                f"as in {self.example} in this folder."
            )
        self._path = ""
        try:
            source = self._source_of(module_name)
            self.function: Callable[[Any], Any] = operator.attrgetter(attribute)(importlib.import_module(module_name))
        except BaseException as error:
            remedy = explain_clash(module_name, error)
            remedy = remedy or "Install its module on each worker, or run from the folder that has it."
            raise SettingsError(f"{self.flag} {name} cannot be imported: {self.told(error)}. {remedy}") from None
        if not callable(self.function):
            found = describe(self.function)
            raise SettingsError(f"{self.flag} {name} is {found}. Name a function that takes {self.takes}.")
        self.identity = MapFunction(name=name, source=hash_bytes(source.encode()))

    @classmethod
    def as_planned(cls, planned: MapFunction) -> Self:
        function = cls(planned.name)
        if function.identity != planned:
            raise cls.changed(planned.name)
        return function

    @classmethod
    def changed(cls, name: str) -> SettingsError:
        return SettingsError(
            f"The source of {cls.flag} {name} is not the one that the job started with. "
            "Give each worker the same file, and run the command again."
        )

    def told(self, error: BaseException) -> str:
        """Name an error and the last line of the user's code that it passed. No folder, since rejects are stored."""
        place = ""
        for frame, line in traceback.walk_tb(error.__traceback__):
            path = frame.f_code.co_filename
            if path == self._path or is_users(path):
                place = f" in line {line} of {os.path.basename(path)}"
        try:
            words = str(error)[:300]
        except Exception:
            words = ""
        return f"{type(error).__name__}{place}{quote(words) if words else ''}"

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


def is_users(path: str) -> bool:
    """Tell whether a file is neither Tokenmill's nor an installed library's."""
    return os.path.isabs(path) and not (is_ours(path) or is_installed(path))
