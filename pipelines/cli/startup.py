"""Start faster, in ways that change the whole process, and so are for the command and not for the library."""

import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipelines.execute.launch import Startup
    from pipelines.submit import AnyJobConfig

# Beam imports each of these if it can, for connectors and coders that our graph does not use.
_OPTIONAL_FOR_BEAM = (
    *("google.cloud", "google.api_core", "google.auth", "apitools", "boto3", "pymongo", "bson"),
    *("pandas", "pyarrow", "pyarrow_hotfix", "absl", "apache_beam.io.gcp.bigquery"),
)
_MOST_FORKED = 16  # They are forked one by one. Any more import side by side, while the first prepares the job.


def tune_process() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Nothing here multiplies matrices, and its threads spin.
    gc.set_threshold(200_000)
    if not sys.warnoptions:  # Beam's and Dask's Python warnings are for their programmers.
        warnings.simplefilter("ignore")


@contextlib.contextmanager
def quick_startup(config: "AnyJobConfig") -> Iterator["Startup"]:
    """Fork a job's workers now, while there is one thread, so that none repeats our imports.

    How many the job needs is known only after its inputs are listed. The pool then ends the others.
    """
    import pipelines.submit  # noqa: F401
    from formats.machine import available_cores
    from formats.storage.object_store import import_client
    from pipelines.execute.launch import Startup
    from pipelines.execute.pool import fork_workers

    for location in (getattr(config, "output", ""), getattr(config, "url", ""), *getattr(config, "inputs", ())[:1]):
        import_client(location)
    forked = fork_workers(min(config.workers or available_cores(), _MOST_FORKED))
    try:
        yield Startup(forked, _importing_beam)
    finally:
        for child in forked:
            child.hang_up()
        for child in forked:
            child.reap(0)


@contextlib.contextmanager
def _importing_beam() -> Iterator[None]:
    """Hide modules while Beam is imported. Loading them can double its start-up."""
    hidden = [name for name in _OPTIONAL_FOR_BEAM if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
        _sample_often()
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()  # The collector then passes over Beam's objects, at exit too.


def _sample_often() -> None:
    """Beam ends a job only when the thread that times its steps next wakes, which by default is every 0.2 s."""
    start = sys.modules["apache_beam.runners.worker.statesampler"].StateSampler.__init__
    if start.__defaults__ == (200,):
        start.__defaults__ = (10,)
