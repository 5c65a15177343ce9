"""Warn of Dask workers that may hang.

Dask's profiler calls `sys._current_frames` a hundred times a second. In older Pythons that can deadlock with a thread
that starts or ends (https://github.com/python/cpython/issues/106883), and each request to a store has such a thread.
"""

import sys
from typing import Any

from schemas.reporter import Reporter
from schemas.units import plural

FIRST_SAFE_PYTHON = (3, 11, 12)


def warn_of_deadlocks(client: Any, reporter: Reporter) -> None:
    answers = client.run(_python_and_profiling, on_error="ignore").values()
    at_risk = sum(is_profiling and tuple(python) < FIRST_SAFE_PYTHON for python, is_profiling in answers)
    if at_risk:
        safe = ".".join(map(str, FIRST_SAFE_PYTHON))
        reporter.warn(
            f"This job may hang: Dask's profiler can deadlock a Python before {safe}, and it is on in "
            f"{plural(at_risk, 'such worker')}. Use a later Python, or start the workers with "
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED=False. The same command then reuses the finished tasks."
        )


def _python_and_profiling() -> tuple[tuple[int, int, int], bool]:
    import dask

    return sys.version_info[:3], bool(dask.config.get("distributed.worker.profile.enabled"))
