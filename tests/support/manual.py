"""Read the manual's examples. `python -m tests.support.manual PAGE` runs a page's in the current folder."""

import contextlib
import io
import os
import re
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path
from typing import NamedTuple

from tests.support.files import ROOT

REFERENCE = ROOT / "docs/reference.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"(?ms)^(?:<!-- ([^\n]*) -->\n)?```(sh|python)\n(.*?)^```\n(?:```text\n(.*?)^```\n)?")


class Example(NamedTuple):
    """A block of code, with the comment that exempts it and the output that the page shows, where it has those."""

    exemption: str
    language: str
    code: str
    shown: str


def examples_of(page):
    return [Example(*found) for found in _BLOCK.findall(page.read_text())]


def missing_line(shown, printed):
    """Give the first shown line that is not among the printed ones, in order. Losses and times may differ."""
    lines = iter(" ".join(line.split()) for line in printed.splitlines())
    for line in filter(str.strip, shown.splitlines()):
        pattern = re.escape(" ".join(line.split())).replace("…", ".*")
        pattern = re.sub(r"(?<=loss\\ )\d+\\\.\d+", r"[\\d.]+", pattern)
        if not any(re.fullmatch(pattern, each) for each in lines):
            return line
    return None


def _run_viewer(code):
    """Open the address that it prints, and press Ctrl-C."""
    with subprocess.Popen(["bash", "-c", code], stdout=subprocess.PIPE, text=True, process_group=0) as viewer:
        try:
            assert b"Documents" in urllib.request.urlopen(viewer.stdout.readline().strip()).read()
        finally:
            os.killpg(viewer.pid, signal.SIGINT)
    return ""


def _run(example, names):
    if example.language == "python":
        if module := re.match(r"# (\w+\.py)\n", example.code):
            Path(module[1]).write_text(example.code)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(example.code, names)
        return printed.getvalue()
    if example.code.startswith("tokenmill view"):
        return _run_viewer(example.code)
    done = subprocess.run(
        ["bash", "-e", "-c", example.code], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, f"{example.code}\n{done.stdout}"
    return done.stdout


def main(page):
    names = {"__name__": "example"}
    for example in examples_of(Path(page)):
        if not example.exemption:
            printed = _run(example, names)
            assert not (line := missing_line(example.shown, printed)), f"{example.code}\nlacks {line!r}:\n{printed}"


if __name__ == "__main__":
    main(*sys.argv[1:])
