"""The commands as processes: interrupted while they start, or with nowhere to print."""

import os
import subprocess
import sys

import pytest

from tests.support.commands import MODULES, finish, start, tokenmill
from tests.support.files import ROOT, TOKENIZER, put

GOLDEN = ROOT / "tests/golden"
# Starts a command as its installed script does, and presses Ctrl-C when a module is imported.
INTERRUPTED = """
import signal, sys

class Interrupter:
    def find_spec(self, name, *_):
        if name == {module!r}:
            signal.raise_signal(signal.SIGINT)

sys.meta_path.insert(0, Interrupter())
from {package}.cli import main
main()
"""

needs_a_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")


@pytest.mark.parametrize("module", ["click", "msgspec", "datetime", "numpy"])
@pytest.mark.parametrize(
    ("command", "arguments"), [("tokenmill", ["inspect", GOLDEN / "dataset"]), ("runner", ["sample", GOLDEN / "run"])]
)
def test_ctrl_c_during_an_import_ends_a_command_quietly(command, arguments, module):
    code = INTERRUPTED.format(module=module, package=MODULES[command])
    ended = subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT, capture_output=True)
    assert (ended.returncode, ended.stderr) == (130, b"")


@needs_a_full_device
def test_a_pack_whose_log_is_on_a_full_disk_succeeds(tmp_path):
    put(tmp_path / "in/a.jsonl", ["text"])
    put(tmp_path / "in/empty.jsonl", b"")  # It causes a warning.
    arguments = ("pack", tmp_path / "in", "--output", tmp_path / "out", "--tokenizer", TOKENIZER)
    with open("/dev/full", "w") as full:
        assert finish(start("tokenmill", *arguments, stdout=full, stderr=full)).code == 0
    assert tokenmill("verify", tmp_path / "out").ok


@needs_a_full_device
def test_a_result_that_meets_a_full_disk_is_an_error():
    with open("/dev/full", "w") as full:
        result = finish(start("tokenmill", "inspect", GOLDEN / "dataset", "--json", stdout=full))
    assert result.refused("standard output", "No space left").code == 1
