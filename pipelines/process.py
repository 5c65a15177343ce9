"""The processes that work on this machine: how one starts and sets itself up, and those that run a user's function.

The caller's process, or a cluster's worker, may have imported an earlier version of the user's code, or hold what that
has read. So `--map` and `--score` run it in new processes, whose standard output is not the command's either.
"""

import contextlib
import ctypes
import importlib.util
import inspect
import os
import pkgutil
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any, TypeVar

import msgspec

from formats import storage
from formats.children import RESULT, Child, ChildFailedError, ForkedChild, Parent, can_fork
from formats.imports import allow_imports_from, import_path, is_installed, is_ours
from formats.storage import urls
from formats.storage.secret_manager import hub_token_in
from formats.storage.waiting import Wait
from formats.text import visible
from formats.tokenizer.engines import use_one_thread
from schemas.errors import TokenmillError

T = TypeVar("T")
Send = Callable[[Any], None]

# With a fixed seed, a set of texts has the same order in each process. And a process ends without flushing.
_USER_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1"}
_EXIT_SECONDS, _POLL_SECONDS = 2.0, 0.5
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
_STANDARD_ERROR = 2
_MALLOC_OPTIONS = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3, "MALLOC_ARENA_MAX": -8}


def start_process(module: str, environment: Mapping[str, str], pass_fds: Sequence[int] = ()) -> Child:
    """Start a process on a module's `main`. What it prints must not get into the command's result."""
    # Imports and vocabularies are many objects and no garbage, so the collector looks seldom.
    code = f"import gc; gc.set_threshold(200_000); from {module} import main; main()"
    with _blocking_ctrl_c():
        return Child(code, {**environment, **_ONE_THREAD}, stdout=_STANDARD_ERROR, pass_fds=pass_fds)


def fork_processes(count: int, main: Callable[[], None], environment: Mapping[str, str]) -> list[Child]:
    """Run `main` as `start_process` does, in forks. There are none where forking is not safe."""

    def start() -> None:
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # glibc read its variables before the fork.
            for name, number in _MALLOC_OPTIONS.items():
                if environment.get(name, "").isdecimal():
                    mallopt(number, int(environment[name]))
        main()

    children: list[Child] = []
    with _blocking_ctrl_c():
        for _ in range(count if can_fork() else 0):
            children.append(ForkedChild(start, {**environment, **_ONE_THREAD}, children))
    return children


@contextlib.contextmanager
def _blocking_ctrl_c() -> Iterator[None]:
    """A child inherits this thread's blocked signal, so Ctrl-C reaches the launcher alone, which ends its workers."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def set_up_process() -> Parent:
    # Without awkward, gigatoken returns numpy arrays, which saves half a second of imports.
    sys.modules["awkward"] = None  # type: ignore[assignment]
    warnings.filterwarnings("ignore", "Numba extension module 'awkward")
    warnings.filterwarnings("ignore", "SOCKS support in urllib3")  # From trafilatura, whose downloads are not used.
    parent = Parent(clean_up=storage.discard_staged)
    use_one_thread()
    return parent


def use_hub_token(secret: str) -> None:
    """Give a worker that serves one job alone, and the processes that it starts, the Hub token in a secret."""
    os.environ["HF_TOKEN"] = hub_token_in(secret)


class UserProcesses:
    """Starts a process for each call that is under way at once, and keeps them for later calls until it is closed."""

    def __init__(self, flag: str, environment: Mapping[str, str] = {}) -> None:
        """`flag` names the function in messages. This process's own variables win over the `environment`."""
        self._flag, self._environment = flag, environment
        self._idle: list[Child] = []

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        hear: Send = lambda value: None,
        waiting: Callable[[], None] | None = None,
    ) -> T:
        """Call a module's function with the arguments, and then a `Send` that reaches `hear`. All travels as JSON.

        `waiting` is called while the process is silent, and may raise to end it. Without it, the wait is like one for
        a store: it is noted when long, and ends when the caller has left.
        """
        waiting = waiting or partial(Wait("run", self._flag, patience=0).sleep, 0.01, "it is loading or working")
        try:
            child = self._idle.pop()
        except IndexError:
            child = start_user_process({**self._environment, **os.environ})
        try:
            result = call_in(child, function, arguments, hear, waiting)
        except ChildFailedError as error:
            _end(child)
            raise user_failure(self._flag, error) from None
        except BaseException:
            _end(child)
            raise
        self._idle.append(child)
        return result

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for child in idle:
            _end(child)


def start_user_process(environment: Mapping[str, str]) -> Child:
    """Start a process for `call_in`, which may import the user's modules."""
    return start_process(__name__, {**_USER_ENVIRONMENT, **environment})


def call_in(
    child: Child,
    function: Callable[..., T],
    arguments: Sequence[Any],
    hear: Send,
    waiting: Callable[[], None] = lambda: None,
) -> T:
    """Make one call, as `UserProcesses.call` describes. Raises `ChildFailedError` if the process fails."""
    child.send(import_path(function), urls.known_credentials(), *arguments)
    while True:
        if not Child.with_news([child], _POLL_SECONDS):
            waiting()
            continue
        event, (value,) = child.receive()
        if event == RESULT:
            result: T = msgspec.convert(value, inspect.signature(function).return_annotation)
            return result
        hear(value)


def user_failure(flag: str, error: ChildFailedError) -> Exception:
    if error.trace:
        return RuntimeError(f"The process that runs {flag} failed:\n{error.trace}")
    return TokenmillError(
        f"The process that runs {flag} {error}, as one does when the function crashes or memory runs out. "
        "Mend the function, or give fewer --workers, and run the command again."
    )


def _end(child: Child) -> None:
    child.hang_up()
    child.reap(_EXIT_SECONDS)
    child.close()


def allow_user_code() -> None:
    """Let this process import the user's modules, as their source is now."""
    allow_imports_from(os.getcwd())
    _distrust_bytecode()


def main() -> None:
    parent = set_up_process()
    allow_user_code()

    def work(name: str, arguments: list[Any]) -> Any:
        function = pkgutil.resolve_name(name)
        types = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
        return function(*map(msgspec.convert, arguments, types), partial(parent.send, "value"))

    with storage.attended(lambda note: print(visible(note), file=sys.stderr)):
        while True:
            name, (credentials, *arguments) = parent.receive()
            urls.remember(credentials)
            parent.answer(partial(work, name, arguments))


def _distrust_bytecode() -> None:
    """Compile the user's modules anew. Python takes a .pyc for current if the source has the same size and second.

    An installed library, which may take long to compile, keeps bytecode that is younger than its source.
    """
    from_bytecode = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if is_ours(loader.path) or (is_installed(loader.path) and not _was_edited(loader.path)):
            return from_bytecode(loader, name)
        return loader.source_to_code(loader.get_data(loader.path), loader.path)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment]


def _was_edited(path: str) -> bool:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns > os.stat(importlib.util.cache_from_source(path)).st_mtime_ns
    return False
