"""Note what a user's function depends on beside its source. It changes its process for good."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from formats.hashes import hash_file, hash_json
from pipelines.curate.user_code import is_users
from schemas.errors import StorageError

_MOST_HASHED = 64 << 20  # Bytes. A larger file is known by its size and time.
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")


class Dependencies:
    """The files that Python opens, the variables that the user's code reads, and the files that this code names.

    A library in C or Rust opens a file unseen, so the names count too. A file that Python writes is no input.
    """

    def __init__(self) -> None:
        self._is_written: dict[str, bool] = {}
        self._variables: dict[str, str | None] = {}
        self._new_paths: list[str] = []
        self._new_variables: list[str] = []
        sys.addaudithook(self._hear)
        environment: Any = type(os.environ)
        read = environment.__getitem__

        def noting(mapping: Any, name: Any) -> Any:
            if mapping is os.environ and name not in self._variables and _is_called_by_user(sys._getframe(1)):
                self._variables[name] = None
                self._new_variables.append(name)
                self._variables[name] = read(mapping, name)
            return read(mapping, name)

        environment.__getitem__ = noting

    def name_files(self, names: Iterable[Any]) -> None:
        """Note the files whose paths are among some values."""
        for name in names:
            if isinstance(name, str | os.PathLike) and os.path.isfile(name):
                self._note(name, is_written=False)

    def take_hashes(self) -> list[str]:
        """Give a hash for each dependency that is new since the last call."""
        paths, variables, self._new_paths, self._new_variables = self._new_paths, self._new_variables, [], []
        hashes = [hash_json([name, self._variables[name]]) for name in variables]
        for path in paths:
            if is_users(path) and not (self._is_written[path] or path.startswith(_SYSTEM_FOLDERS)):
                with contextlib.suppress(OSError, StorageError):
                    hashes.append(_hash_of(path))
        return hashes

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "sqlite3.connect") and not isinstance(arguments[0], int):
            self._note(arguments[0], is_written=event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
        elif event == "exec" and is_users(getattr(arguments[0], "co_filename", "")):
            self.name_files(_strings_in(arguments[0]))

    def _note(self, name: Any, is_written: bool) -> None:
        path = os.path.abspath(os.fsdecode(name))
        if path not in self._is_written:
            self._new_paths.append(path)
        self._is_written[path] = self._is_written.get(path) or is_written


def _is_called_by_user(frame: FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return bool(frame and is_users(frame.f_code.co_filename))


def _strings_in(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple):
        for part in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _strings_in(part)


def _hash_of(path: str) -> str:
    """A file's name counts from the import path, so that the user's folder may be elsewhere on another machine."""
    name = min((path.removeprefix(os.path.join(folder, "")) for folder in sys.path), key=len)
    if not os.path.isfile(path):
        return hash_json([name])
    found = os.stat(path)
    is_large = found.st_size > _MOST_HASHED
    return hash_json([name, found.st_size, found.st_mtime_ns if is_large else hash_file(path, found.st_size)])
