"""Other tools' own readers on our exports. `make test-peers` installs them and runs this."""

import json
import subprocess

import pytest

from tests.support.commands import tokenmill
from tests.support.files import ROOT, documents_of, numbered, write_dataset


@pytest.mark.parametrize("tool", ["megatron", "modalities", "datatrove"])
@pytest.mark.parametrize("name", ["story_data", "pair_data", "wide"])
def test_the_tool_reads_our_documents(tool, name, request, tmp_path):
    data = (
        write_dataset(tmp_path / "wide", numbered([[70_000, 3], [5]]))
        if name == "wide"
        else request.getfixturevalue(name)
    )
    assert tokenmill("export", data, "--to", tool, "--output", tmp_path, *["--drop-masks"] * (tool == "modalities")).ok
    output = subprocess.check_output(
        [ROOT / ".venv-peers/bin/python", ROOT / "tests/peers/read_export.py", tool, tmp_path]
    )
    assert json.loads(output.splitlines()[-1]) == documents_of(data)
