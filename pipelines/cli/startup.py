"""Start faster, in ways that change the whole process, and so are for the command and not for the library."""

import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Iterator

_CLOUD_CLIENTS = ("google.cloud", "google.api_core", "google.auth", "apitools", "boto3", "pymongo", "bson", "pandas")


def tune_process() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Nothing here multiplies matrices, and its threads spin.
    gc.set_threshold(200_000)
    if not sys.warnoptions:  # Beam's and Dask's Python warnings are for their programmers.
        warnings.simplefilter("ignore")


@contextlib.contextmanager
def without_cloud_clients() -> Iterator[None]:
    """Hide the clouds' clients while Beam is imported. Loading them can double its start-up, and we use none."""
    hidden = [name for name in _CLOUD_CLIENTS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()  # The collector then passes over Beam's objects, at exit too.
