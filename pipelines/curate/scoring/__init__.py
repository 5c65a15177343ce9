"""The three kinds of model that `--score` takes."""

import re

from formats import storage
from formats.storage import urls

FUNCTION = re.compile(r"([^\W\d][\w.]*):[^\W\d][\w.]*")
_MODEL_SUFFIXES = (".bin", ".ftz")
MODELS = "a file of `tokenmill train-scorer`, a fastText model as FILE:LABEL, or your package.module:function"


def file_and_label(location: str) -> tuple[str, int | None, str]:
    """Give a URL, the size of the file there if there is one, and the label. A colon may also be part of a name."""
    before, _, label = location.rpartition(":")
    readings = [(before, label), (location, "")] if before and "/" not in label else [(location, "")]
    for file, label in readings:
        found = storage.stat(url := urls.normalize(file))
        if found and not found.is_folder:
            return url, found.size, label
    return urls.normalize(readings[0][0]), None, ""


def names_function(model: str, url: str, size: int | None) -> bool:
    """`url` and `size` are what `file_and_label` found for it."""
    return url.endswith(".py") or bool(size is None and FUNCTION.fullmatch(model) and not url.endswith(_MODEL_SUFFIXES))
