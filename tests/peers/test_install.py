"""Fresh installs of the committed tree, used from outside it. `make test-install` runs this."""

import subprocess
import sys

import pytest

from tests.support.commands import losses, metrics
from tests.support.files import ROOT, STORIES, TOKENIZER
from tokenmill import open_dataset

SCRIPT = """
import sys
import urllib.request
import tokenmill

assert "site-packages" in tokenmill.__file__
data = tokenmill.pack(sys.argv[1], output="library-data", tokenizer=sys.argv[2])
tokenmill.train(data.url, output="library-run", steps=3, nproc=2, device="cpu")
with tokenmill.view(data.url) as viewer:
    for path in ("/documents?where=line>1&", "/style.css?"):
        urllib.request.urlopen(viewer.address.replace("/?", path))
"""
WITHOUT_TORCH = """
import importlib.util
import sys
import tokenmill

assert importlib.util.find_spec("torch") is None
assert tokenmill.Loader(sys.argv[1], 8, 1, framework="numpy")[0].inputs.shape == (1, 8)
"""


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_pack_and_train(way, tmp_path):
    def run(command, *arguments):
        subprocess.run([tmp_path / "venv/bin" / command, *arguments], cwd=tmp_path, check=True)

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    run("pip", "install", "-q", "--upgrade", "pip")  # pip 23 refuses a named requirement whose URL has no host.
    source = f"git+{ROOT.as_uri()}"
    if way == "wheel":
        run("pip", "wheel", "-q", "--no-deps", source)
        source = next(tmp_path.glob("*.whl")).as_uri()
    run("pip", "install", "-q", "-c", ROOT / "constraints.txt", f"tokenmill[loader] @ {source}")
    run("python", "-c", WITHOUT_TORCH, ROOT / "tests/golden/dataset")
    run("pip", "install", "-q", "-c", ROOT / "constraints.txt", f"tokenmill[all] @ {source}")
    run("tokenmill", "pack", STORIES, "--output", "data", "--tokenizer", TOKENIZER)
    run("runner", "train", "data", "--output", "run", "--steps", "3", "--nproc", "2", "--device", "cpu")
    assert len(metrics(tmp_path / "run")) == 3
    (tmp_path / "script.py").write_text(SCRIPT)
    run("python", "script.py", STORIES, TOKENIZER)
    assert open_dataset(tmp_path / "library-data").id == open_dataset(tmp_path / "data").id
    assert losses(tmp_path / "library-run") == losses(tmp_path / "run")
