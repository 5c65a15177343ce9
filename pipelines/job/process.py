"""What all processes that do tasks on this machine have in common: how one is started, and how it sets itself up."""

import signal
import sys
import warnings
from collections.abc import Mapping

from formats import storage
from formats.children import Child, Parent
from formats.tokenizer.engines import use_one_thread

_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
_STANDARD_ERROR = 2


def start_process(module: str, environment: Mapping[str, str]) -> Child:
    """Start a process on a module's `main`. What it prints must not get into the command's result."""
    # Imports and vocabularies are many objects and no garbage, so the collector looks seldom.
    code = f"import gc; gc.set_threshold(200_000); from {module} import main; main()"
    # The child inherits this thread's blocked signal, so Ctrl-C reaches the launcher alone, which ends its workers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        return Child(code, {**environment, **_ONE_THREAD}, stdout=_STANDARD_ERROR)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def set_up_process() -> Parent:
    # Without awkward, gigatoken returns numpy arrays, which saves half a second of imports.
    sys.modules["awkward"] = None  # type: ignore[assignment]
    warnings.filterwarnings("ignore", "Numba extension module 'awkward")
    parent = Parent(clean_up=storage.discard_staged)
    use_one_thread()
    return parent
