"""Tokenmill as a library: each command is a function, whose keywords are its flags. See docs/library.md.

Names are imported on first use, so importing this module loads neither Beam nor torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from formats.dataset import Dataset, open_dataset
    from pipelines.api import check, curate, drops, export, find, gc, import_, inspect, pack, show, verify, why
    from runner.api import batch, compare, evaluate, export_model, find_steps, sample, train
    from runner.data.batch import Batch
    from runner.data.loader import Loader
    from schemas.errors import TokenmillError
    from schemas.reporter import Reporter

__all__ = [
    "Batch",
    "Dataset",
    "Loader",
    "Reporter",
    "TokenmillError",
    "batch",
    "check",
    "compare",
    "curate",
    "drops",
    "evaluate",
    "export",
    "export_model",
    "find",
    "find_steps",
    "gc",
    "import_",
    "inspect",
    "open_dataset",
    "pack",
    "sample",
    "show",
    "train",
    "verify",
    "why",
]

_NAMES_BY_MODULE = {
    "formats.dataset": ("Dataset", "open_dataset"),
    "pipelines.api": (
        "check",
        "curate",
        "drops",
        "export",
        "find",
        "gc",
        "import_",
        "inspect",
        "pack",
        "show",
        "verify",
        "why",
    ),
    "runner.api": ("batch", "compare", "evaluate", "export_model", "find_steps", "sample", "train"),
    "runner.data.batch": ("Batch",),
    "runner.data.loader": ("Loader",),
    "schemas.errors": ("TokenmillError",),
    "schemas.reporter": ("Reporter",),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
