"""Child processes that exchange JSON with their parent over private pipes and never outlive it, and a pool of them.

A child is a fresh interpreter that imports one module of ours. It never runs the caller's `__main__` again, so a
script needs no guard. Only our own command, while it has one thread, may fork a child instead.

`concurrent.futures` would run `__main__` again or fork a process that has threads, and the workers of loky 3.7 outlive
a killed parent. Neither carries progress back.
"""

import contextlib
import gc
import itertools
import json
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import msgspec

from schemas import errors

RESULT, _RELEASED = "result", "released"
_POLL_SECONDS = 0.5
_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# A child runs this first, so that a user's own `schemas` or `pipelines` on its path cannot hide ours.
_IMPORT_OUR_PACKAGES = (
    f"import sys; sys.path.insert(0, {_ROOT!a}); import schemas, formats, pipelines, runner; del sys.path[0]"
)

OnEvent = Callable[[str, Any], None]


class ChildFailedError(Exception):
    """A child died, or met a fault that is no `TokenmillError`. `trace` is that fault's traceback."""

    def __init__(self, what_happened: str, trace: str = "", status: int | None = None) -> None:
        super().__init__(what_happened)
        self.trace, self.status = trace, status


def _encoded(message: tuple[Any, ...]) -> bytes:
    """Encode with the standard library, which keeps NaN and paths that are not UTF-8."""
    return json.dumps(msgspec.to_builtins(message)).encode()


class Child:
    """The parent's side. A message is a name and its arguments."""

    def __init__(self, code: str, env: Mapping[str, str], **popen_options: Any) -> None:
        """Start Python on some `code`, which makes a `Parent`. It can import all that this process can."""
        inherited = popen_options.pop("pass_fds", ())
        with self._pipes() as descriptors:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"{_IMPORT_OUR_PACKAGES}; {code}", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=(*descriptors, *inherited),
                env={**env, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                **popen_options,
            )

    @contextlib.contextmanager
    def _pipes(self) -> Iterator[tuple[int, int]]:
        child_requests, self._requests = Pipe(duplex=False)
        self._answers, child_answers = Pipe(duplex=False)
        with child_requests, child_answers:
            yield child_requests.fileno(), child_answers.fileno()

    def send(self, name: str, *arguments: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` tells how it ended.
            self._requests.send_bytes(_encoded((name, *arguments)))

    def receive(self) -> tuple[str, list[Any]]:
        """Wait for an event or a `RESULT`. An error that the child met is raised here."""
        if self.process.poll() is not None and not self._answers.poll():  # A process that it forked holds the pipe.
            raise self._ended()
        try:
            name, *arguments = json.loads(self._answers.recv_bytes())
        except (EOFError, OSError):
            raise self._ended() from None
        if name == "error":
            raise errors.rebuilt(*arguments)
        if name == "crash":
            raise ChildFailedError("failed", *arguments)
        return name, arguments

    def hang_up(self) -> None:
        """Make the child end, whatever it is doing."""
        self._requests.close()

    def reap(self, grace: float) -> None:
        """Wait for the child to end, and kill it after `grace` seconds."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(grace)
        self.process.kill()
        self.process.wait()

    def close(self) -> None:
        self._requests.close()
        self._answers.close()

    @staticmethod
    def with_news(children: Collection["Child"], timeout: float) -> list["Child"]:
        """Wait up to `timeout` seconds, and return those for which `receive` will not block."""
        readable = wait([child._answers for child in children], timeout)
        return [child for child in children if child._answers in readable or child.process.poll() is not None]

    def _ended(self) -> ChildFailedError:
        status = self.process.wait()
        if status < 0:
            return ChildFailedError(f"was ended by {signal.Signals(-status).name}", status=status)
        return ChildFailedError(f"ended with status {status}", status=status)


def can_fork() -> bool:
    """Tell whether this process surely has one thread, those of native libraries included."""
    return sys.platform == "linux" and os.path.isdir("/proc/self/task") and len(os.listdir("/proc/self/task")) == 1


class ForkedChild(Child):
    """A child that starts with this process's imports done. What it prints goes to standard error."""

    def __init__(self, main: Callable[[], None], env: Mapping[str, str], siblings: Sequence[Child]) -> None:
        gc.freeze()  # Or the collector would touch, and so copy, every page that the two share.
        with self._pipes() as descriptors:
            if not (pid := os.fork()):
                try:
                    for child in (self, *siblings):  # Or it would not notice when the parent hangs up.
                        child.close()
                    os.dup2(2, 1)
                    os.environ.update(env)
                    sys.argv[1:] = map(str, descriptors)
                    main()
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
        self.process = _Fork(pid)  # type: ignore[assignment]


class _Fork:
    """The part of `Popen` that `Child` uses."""

    def __init__(self, pid: int) -> None:
        self._pid, self._lock = pid, threading.Lock()
        self._status: int | None = None

    def poll(self) -> int | None:
        with self._lock:
            if self._status is None and (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
                self._status = os.waitstatus_to_exitcode(ended[1])
            return self._status

    def wait(self, timeout: float = math.inf) -> int:
        ends = time.monotonic() + timeout
        while (status := self.poll()) is None:
            if time.monotonic() > ends:
                raise subprocess.TimeoutExpired("fork", timeout)
            time.sleep(0.001)
        return status

    def kill(self) -> None:
        with self._lock:
            if self._status is None:
                os.kill(self._pid, signal.SIGKILL)


class Parent:
    """The child's side. When the parent hangs up or ends, even by `kill -9`, this process cleans up and exits."""

    def __init__(self, clean_up: Callable[[], None]) -> None:
        descriptors = [int(argument) for argument in sys.argv[1:]]
        del sys.argv[1:]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._incoming = Connection(descriptors[0], writable=False)
        self._answers = Connection(descriptors[1], readable=False)
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._clean_up = clean_up
        self._sending, self._serving = threading.Lock(), threading.local()
        threading.Thread(target=self._listen, daemon=True).start()

    def receive(self) -> tuple[str, list[Any]]:
        name, *arguments = json.loads(self._requests.get())
        return name, arguments

    def send(self, name: str, *arguments: Any) -> None:
        try:
            with self._sending:
                self._answers.send_bytes(_encoded((name, *arguments)))
        except BrokenPipeError:
            self._leave()

    def answer(self, work: Callable[[], Any]) -> None:
        """Do some work, and send its result or its error."""
        try:
            self.send(RESULT, work())
        except errors.TokenmillError as error:
            self.send("error", type(error).__name__, str(error))
        except Exception:
            self.send("crash", traceback.format_exc())

    def serve(self, handler: Callable[..., Any]) -> None:
        """Answer a `ProcessPool` for good, with `handler(request, *arguments)`. Several threads may serve at once."""

        def numbered(request: str, number: int, *arguments: Any) -> tuple[int, Any]:
            self._serving.number = number
            return number, handler(request, *arguments)

        while True:
            request, arguments = self.receive()
            self.answer(partial(numbered, request, *arguments))

    def release(self) -> None:
        """Tell a dispatcher that the request which this thread serves only waits from now on."""
        self.send(_RELEASED, self._serving.number)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._requests.put(self._incoming.recv_bytes())
        self._leave()

    def _leave(self) -> None:
        self._clean_up()
        os._exit(1)


class PoolWorker:
    """A child that any thread may `call`. Its first error fails every request, later ones too."""

    def __init__(self, child: Child, on_event: OnEvent) -> None:
        self.child, self._on_event = child, on_event
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._pending: dict[int, Future[Any]] = {}
        self._on_release: dict[int, Callable[[], None]] = {}
        self._failure: BaseException | None = None
        self.listener = threading.Thread(target=self._listen, daemon=True)
        self.listener.start()

    def call(self, request: str, *arguments: Any, on_release: Callable[[], None] = lambda: None) -> Any:
        """`on_release` is called once: when the child releases the request, or else when the call ends."""
        answer: Future[Any] = Future()
        self._on_release[number := next(self._numbers)] = on_release
        try:
            with self._lock:
                if self._failure:
                    raise self._failure
                self._pending[number] = answer
                self.child.send(request, number, *arguments)
            return answer.result()
        finally:
            self._release(number)

    def _release(self, number: int) -> None:
        if on_release := self._on_release.pop(number, None):
            on_release()

    def _listen(self) -> None:
        try:
            while True:
                if not Child.with_news([self.child], _POLL_SECONDS):
                    continue
                event, (value,) = self.child.receive()
                if event == RESULT:
                    number, result = value
                    self._pending.pop(number).set_result(result)
                elif event == _RELEASED:
                    self._release(value)
                else:
                    self._on_event(event, value)
        except BaseException as error:  # `on_event` may raise anything, to stop the work.
            with self._lock:
                self._failure = error
                for answer in self._pending.values():
                    answer.set_exception(error)


class ProcessPool:
    """Children that run `Parent.serve`. `on_event` gets whatever they send besides results."""

    def __init__(self, children: Sequence[Child], on_event: OnEvent = lambda event, value: None) -> None:
        self.workers = [PoolWorker(child, on_event) for child in children]

    def dispatcher(self, requests_each: int = 1) -> Callable[..., Any]:
        """Make a function that calls the next worker with fewer than `requests_each` requests not yet released.

        Callers are served in the order of their calls.
        """
        free, lock = deque(self.workers * requests_each), threading.Lock()
        waiting = deque[Future[PoolWorker]]()

        def match(workers: Sequence[PoolWorker], callers: Sequence[Future[PoolWorker]]) -> None:
            with lock:
                free.extend(workers)
                waiting.extend(callers)
                if free and waiting:
                    waiting.popleft().set_result(free.popleft())

        def call(request: str, *arguments: Any) -> Any:
            match([], [turn := Future[PoolWorker]()])
            worker = turn.result()
            return worker.call(request, *arguments, on_release=partial(match, [worker], []))

        return call

    def close(self, grace: float) -> None:
        """End the children, whatever they are doing. Each has `grace` seconds to clean up."""
        for worker in self.workers:
            worker.child.hang_up()
        for worker in self.workers:
            worker.child.reap(grace)
            worker.listener.join()
            worker.child.close()
