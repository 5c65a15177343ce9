"""A user's program, written against the release: it uses the two commands and the promised Python names alone.

It runs on the release's code and on today's. Each phase returns what it saw, so that the two can be compared. The
names come from the modules that define them, because the first release has no `tokenmill` module.
"""

import contextlib
import hashlib
import io
import json
import pickle
import shutil
import sys
from pathlib import Path

import pipelines.cli
import runner.cli
from formats.dataset import Dataset, open_dataset
from runner.data.batch import Batch
from runner.data.loader import Loader
from schemas.errors import TokenmillError

PACKING = "--tokenizer tokenizer.json --val-fraction 0.1 --task-size 8kB --shard-size 3kB --on-error skip"
TRAINING = "--output run --config train.yaml --device cpu --save-every 2 --keep-every 3 --eval-every 2"


def command(line, status=0):
    name, *arguments = line.split()
    printed, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(errors):
        try:
            (pipelines if name == "tokenmill" else runner).cli.main(arguments)
        except SystemExit as stop:
            if stop.code != status:
                raise RuntimeError(f"{line} exited with {stop.code}: {errors.getvalue()}") from None
    return json.loads(printed.getvalue()) if "--json" in arguments else printed.getvalue()


def hashes(pattern):
    return {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in Path().glob(pattern)}


def run_so_far():
    lines = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    timings = ("seconds", "data_wait", "tokens_per_second")
    return {
        "metrics": [{key: key in timings or value for key, value in line.items()} for line in lines],
        "checkpoints": hashes("run/checkpoints/*"),
    }


def begin():
    """Pack two datasets, leave a third job unfinished, and stop a run midway."""
    seen = {
        "text": command(f"tokenmill pack first --output text {PACKING} --max-rejected 0.5 --json"),
        "more": command("tokenmill pack more.jsonl --output more --tokenizer tokenizer.json --json"),
    }
    command(f"tokenmill pack first --output unfinished {PACKING} --max-rejected 0", status=1)
    command(f"runner train text more {TRAINING} --weights 3,1 --stop-after 3")
    Path("loader.pickle").write_bytes(pickle.dumps((open_dataset("text"), Loader("text", 16, 4))))
    return seen | run_so_far()


def go_on():
    """Open, append to and resume what `begin` wrote."""
    earlier = open_dataset("text").id
    seen = {
        "check": command("tokenmill check first --tokenizer tokenizer.json --workers 2 --json"),
        "append": command(f"tokenmill pack first second --output text {PACKING} --max-rejected 0.5 --json"),
        "inspect": command(f"tokenmill inspect text#{earlier} --json"),
        "verify": command("tokenmill verify text"),
        "show": command("tokenmill show text --doc 2 --split val"),
        "spared": command("tokenmill gc unfinished --yes"),
        "resume": command(f"tokenmill pack first --output unfinished {PACKING} --max-rejected 0.5 --json"),
        "export": command("tokenmill export text --to megatron --output megatron"),
        "import": command("tokenmill import megatron/train --output back --vocab-size 9999 --eos-id 0 --json"),
    }
    del seen["check"]["projected"]["seconds"]
    command(f"runner train text more {TRAINING} --weights 1,2 --reweight --steps 8 --extend")
    seen |= {
        "eval": command("runner eval run#3 text --json --device cpu"),
        "sample": command("runner sample run --prompt The --max-tokens 8 --device cpu"),
        "batch": command("runner batch run --step 5"),
        "model": command("runner export run --output model"),
        "files": hashes("megatron/*.*") | hashes("model/*.safetensors"),
        "python": in_python(earlier),
    }
    command("tokenmill gc text --keep 1 --grace 0 --yes")
    return seen | run_so_far() | {"shards": hashes("text/shards/*")}


class PromisedNamesOnly(pickle.Unpickler):
    def find_class(self, module, name):
        if name not in ("open_dataset", "Loader", "partial", "_reopened"):
            raise pickle.UnpicklingError(f"{module}.{name}")
        return super().find_class(module, name)


def in_python(earlier):
    data, loader = open_dataset(url="text", split="train"), Loader(["text", "more"], 16, 4, 1, 1, 2, "prefix", "whole")
    batch = loader[len(loader)]
    loader.close()
    old_data, old_loader = PromisedNamesOnly(io.BytesIO(Path("loader.pickle").read_bytes())).load()
    try:
        open_dataset("first")
    except TokenmillError as error:
        refusal = type(error).__name__
    return {
        "types": [isinstance(data, Dataset), isinstance(batch, Batch), refusal],
        "dataset": [len(data), data.num_tokens, data.vocab_size, data.id, data.split],
        "document": [data[-1].tolist(), data.decode(data[0]), list(data.origin(5)), data.document(0).targets is None],
        "batches": [documents.lengths.tolist() for documents in data.batches(tokens=500)],
        "batch": [getattr(batch, name).tolist() for name in ("inputs", "targets", "positions", "segments", "prefix")],
        "loader": [len(loader), loader.vocab_size],
        "unpickled": [old_data.id == earlier, next(iter(old_loader)).inputs.tolist()],
    }


if __name__ == "__main__":
    seen = {"code": pipelines.__file__, "begin": begin()}
    shutil.copytree(".", sys.argv[1])
    print(json.dumps(seen | {"go_on": go_on()}))
