"""Finding a user's own modules, which as a rule lie in the folder that a command is run from."""

import contextlib
import os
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


def is_installed(path: str) -> bool:
    """Tell whether a module's file is the standard library's or an installed package's."""
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
    return in_packages or path.startswith(os.path.dirname(os.__file__) + os.sep)
