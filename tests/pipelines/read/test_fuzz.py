"""Mutated files may be read or refused, but only with this project's own errors. `make fuzz` runs it for minutes."""

import contextlib
import random
import time

import pytest
import xxhash

from formats.dataset.tables import ShardTable, SourceTable
from formats.shard.reader import Shard
from formats.tokenizer import Tokenizer
from pipelines.encode.pretokenized import TokenEncoder
from pipelines.read.pieces import read_piece
from pipelines.read.token_files import TokenSources, find_token_files
from schemas.errors import TokenmillError
from schemas.stages import DatasetRecipe
from tests.support.files import ROOT, jsonl
from tests.support.peer_files import DOCUMENTS, FORMS, megatron
from tests.support.without_beam import tokenmill

GOLDEN = ROOT / "tests/golden/dataset"
RECIPE = {"command": "import", "task_size": 1, "shard_size": 1, "fields": ("input_ids",), "append_eos": True}
EDGES = [(value % 2**64).to_bytes(8, "little") for value in (0, 1, -1, 2**31, 2**32, 2**62, 2**63, 2**63 - 1)]


def mutated(data, rng, focus=None):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = rng.randrange(min(len(data), focus or len(data)) + 1)
        size = rng.choice([1, 1, 2, 4, 8])
        kept, new = rng.choices(
            [
                (size, rng.randbytes(size)),
                (size, rng.choice(EDGES)[-size:]),
                (size, b""),
                (0, rng.randbytes(size)),
                (len(data), b""),
            ],
            [6, 6, 1, 1, 1],
        )[0]
        data[at : at + kept] = new
    return bytes(data)


@pytest.fixture
def rounds(request):
    """Seeded generators: a fixed few, or as many as fit in --fuzz-seconds."""
    deadline = time.monotonic() + request.config.getoption("--fuzz-seconds")

    def generate():
        seed = 0
        while seed < 300 or time.monotonic() < deadline:
            yield random.Random(seed := seed + 1)
        print(f"{request.node.name}: {seed:,} files")

    return generate()


def test_shards_with_checksums_made_to_agree(tmp_path, rounds):
    (original,) = (path.read_bytes() for path in GOLDEN.glob("shards/*"))
    opened = 0
    for rng in rounds:
        page, body = original[:4080], original[4096:-8]
        page, body = (mutated(page, rng, 230), body) if rng.random() < 0.5 else (page, mutated(body, rng))
        table = xxhash.xxh3_64_intdigest(body).to_bytes(8, "little")
        page = (page[:56] + xxhash.xxh3_128_digest(table) + page[72:]).ljust(4080, b"\0")[:4080]
        (path := tmp_path / "a.tok").unlink(missing_ok=True)
        path.write_bytes(page + xxhash.xxh3_128_digest(page) + body + table)
        with contextlib.suppress(TokenmillError):
            shard = Shard(str(path))
            opened += 1
            assert len(shard.documents(0, len(shard)).tokens) == shard.header.tokens
            shard.line(len(shard) - 1)
            shard.verify(5)
        for decode in (ShardTable.decode, SourceTable.decode):  # `Snapshot.table` turns a ValueError into ours.
            with contextlib.suppress(ValueError):
                decode(mutated(rng.choice(sorted(GOLDEN.glob("tables/*"))).read_bytes(), rng))
    assert opened > 30


@pytest.mark.parametrize("family", ["megatron", "modalities", "datatrove", "llmc", "records"])
def test_token_files(tmp_path, tmp_path_factory, rounds, family):
    seeds = [files for name, files in FORMS.items() if name.startswith(family)]
    if family == "megatron":
        seeds.append(
            megatron(DOCUMENTS, name="x_inputs_document") | megatron(DOCUMENTS, "<i4", name="x_targets_document")
        )
    if family == "datatrove":
        seeds.append(seeds[0] | {"a.ds.loss": bytes(15), "a.ds.metadata": b"t|2\n15\n15"})
    if family == "records":
        exported = tmp_path_factory.mktemp("export")
        assert tokenmill("export", GOLDEN, "--to", "parquet", "--output", exported).ok
        seeds = [{"a.parquet": (exported / "train/train.parquet").read_bytes()}]
        seeds.append({"a.jsonl": jsonl({"input_ids": ids, "labels": ids} for ids in DOCUMENTS)})
    tokenizer, outcomes = Tokenizer.stand_in(200, 0).info, set()
    for rng in rounds:
        for path in tmp_path.iterdir():
            path.unlink()
        files = rng.choice(seeds)
        victim = rng.choice(list(files))
        for name, data in files.items():
            (tmp_path / name).write_bytes(mutated(data, rng, rng.choice([16, None])) if name == victim else data)
        try:
            found = TokenSources(find_token_files([str(tmp_path)], []).sources, tokenizer)
            encoder = TokenEncoder(DatasetRecipe(kind=found.kind(), **RECIPE), tokenizer)
            for piece in (piece for source in found.sources for piece in found.cut(source, rng.choice([16, 10**6]))):
                for batch in read_piece(piece, encoder, 1 << 20):
                    documents = encoder.encode(batch)
                    assert (len(documents), documents.lengths.sum()) == (len(batch.lines), len(documents.tokens))
                    assert (documents.tokens < 200).all()
            outcomes.add("read")
        except TokenmillError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
