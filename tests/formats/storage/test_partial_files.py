"""A process that ends at once leaves no partial file, whatever its writing thread is doing."""

import builtins
import os
import threading

import pytest

from formats import storage
from tests.support.forks import Forked


def end_beside_a_writer(folder, module, name, writer_goes_on):
    """Hold a writer just before it calls a function, and clean up. If it goes on, it gets as far as its write."""
    reached, cleaned_up, wrote = threading.Event(), threading.Event(), threading.Event()
    owner = {"os": os, "builtins": builtins}[module]
    function = getattr(owner, name)

    def held(*arguments, **options):
        if threading.current_thread() is writer:
            reached.set()
            cleaned_up.wait()
        return function(*arguments, **options)

    def write():
        with storage.writer(f"{folder}/file") as file:
            file.write(b"unfinished")
            if writer_goes_on:
                wrote.set()
                threading.Event().wait()
            raise OSError("The disk is full")

    writer = threading.Thread(target=write, daemon=True)
    setattr(owner, name, held)
    writer.start()
    assert reached.wait(30)
    storage.discard_staged()
    if writer_goes_on:
        cleaned_up.set()
        wrote.wait(0.2)
    os._exit(0)


@pytest.mark.parametrize(
    ("module", "name", "writer_goes_on"),
    [("os", "makedirs", True), ("builtins", "open", True), ("os", "unlink", False)],
)
def test_no_partial_file_outlasts_the_clean_up(tmp_path, module, name, writer_goes_on):
    assert Forked(end_beside_a_writer, tmp_path, module, name, writer_goes_on).finish().code == 0
    assert list(tmp_path.iterdir()) == []
