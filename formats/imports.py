"""Finding a user's own modules, which as a rule lie in the folder that a command is run from."""

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def importing_from(folder: str) -> Iterator[None]:
    if folder in sys.path:
        yield
        return
    sys.path.append(folder)
    try:
        yield
    finally:
        sys.path.remove(folder)
