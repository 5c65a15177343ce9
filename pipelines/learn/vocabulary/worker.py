"""A process that calls our functions, and in which the user's `--map` may run."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from formats.children import ChildFailedError
from formats.machine import available_cores
from pipelines import process
from pipelines.learn.vocabulary.config import TokenizerConfig
from schemas.errors import TokenmillError

T = TypeVar("T")

# The merges visit small allocations all over a gigabyte, which goes faster on huge pages.
_ALLOCATOR = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.trim_threshold=67108864"}


def cores_for(config: TokenizerConfig) -> int:
    return min(config.workers or available_cores(), available_cores())


class Worker:
    def __init__(self, config: TokenizerConfig) -> None:
        self._config = config
        for_rust = {"RAYON_NUM_THREADS": str(cores_for(config)), "RUST_BACKTRACE": "0"}
        self._child = process.start_user_process({**_ALLOCATOR, **os.environ, **for_rust})

    def call(self, function: Callable[..., T], *arguments: Any, hear: process.Send) -> T:
        """Call a module's function with the config, the arguments and a `Send` that reaches `hear`."""
        try:
            return process.call_in(self._child, function, (self._config, *arguments), hear)
        except ChildFailedError as error:
            if error.trace:
                raise RuntimeError(f"A process of train-tokenizer failed:\n{error.trace}") from None
            remedy = ", or mend the function of --map" if self._config.as_pack.maps else ""
            raise TokenmillError(
                f"A process of train-tokenizer {error}, as one does when memory runs out. "
                f"Give a smaller --sample-size or fewer --workers{remedy}."
            ) from None

    def close(self) -> None:
        self._child.reap(0)  # It writes nothing, so it has nothing to clean up.
        self._child.close()
