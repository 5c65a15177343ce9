"""`Searcher.search` in processes. They get the few tokens that the pattern has, and so need no tokenizer."""

import base64
import contextlib
import os
import queue
from collections.abc import Callable, Iterator
from functools import cache, partial

import msgspec
import numpy as np

from formats.children import Child, ChildFailedError, Parent
from formats.dataset import Snapshot
from formats.documents import Int64
from formats.search.pattern import Pattern
from formats.search.searcher import Searcher
from formats.tokenizer.spelling import Spelling
from schemas.errors import TokenmillError

_WORKER = "from formats.search.workers import main; main()"


@contextlib.contextmanager
def in_processes(snapshot: Snapshot, split: str, pattern: Pattern, count: int) -> Iterator[Callable[[int], Int64]]:
    """Give a function that so many threads may call at once."""
    idle: queue.SimpleQueue[Child] = queue.SimpleQueue()

    def search(number: int) -> Int64:
        child = idle.get()
        try:
            child.send("search", number)
            _, (places,) = child.receive()
        except ChildFailedError as error:
            raise TokenmillError(f"A worker of the search {error}. Run it again.\n{error.trace}".rstrip()) from None
        finally:
            idle.put(child)
        return np.frombuffer(base64.b64decode(places), np.int64).reshape(2, -1)

    with contextlib.ExitStack() as stack:
        children = []
        for _ in range(count):
            children.append(Child(_WORKER, {"OPENBLAS_NUM_THREADS": "1", **os.environ}, process_group=0))
            stack.callback(children[-1].close)
            stack.callback(children[-1].reap, grace=0)
        spelling = pattern.own_spelling()
        for child in children:
            child.send("start", snapshot.url, split, pattern.query, spelling)
            idle.put(child)
        yield search


def main() -> None:
    parent = Parent(clean_up=lambda: None)
    url, split, query, spelling = msgspec.convert(parent.receive()[1], tuple[str, str, bytes, Spelling])

    @cache
    def searcher() -> Searcher:
        return Searcher(Snapshot.open(url), split, Pattern(query, spelling))

    def search(number: int) -> bytes:
        return searcher().search(number).tobytes()

    while True:
        parent.answer(partial(search, *parent.receive()[1]))
