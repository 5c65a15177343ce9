"""The batches that the release gave, to the bit. A released run resumes rightly only while these hold."""

import hashlib
import itertools
import json

import pytest

from tests.support.files import ROOT
from tokenmill import Loader

GOLDEN = ROOT / "tests/golden/batches"
FIELDS = ("inputs", "targets", "positions", "segments", "prefix")

# Each case is its datasets and `Loader`'s options. `reweight` is a step and the weights from there on.
CASES = {
    **{
        f"{dataset}, {objective}, {packing}": ([dataset], {"objective": objective, "packing": packing})
        for dataset, objective, packing in itertools.product(
            ("text", "pairs", "chat"), ("causal", "prefix", "span"), ("concat", "whole")
        )
        if dataset == "text" or objective != "span"
    },
    "document mask": (["text"], {"document_mask": True}),
    "document mask, prefix": (["text"], {"document_mask": True, "objective": "prefix"}),
    "dense noise": (["text"], {"objective": "span", "noise_density": 0.5, "mean_span": 2}),
    "overlong pairs dropped": (["pairs"], {"seq_len": 20, "overlong": "drop"}),
    "overlong pairs truncated": (["pairs"], {"seq_len": 20, "overlong": "truncate"}),
    "validation": (["text"], {"split": "val"}),
    "another seed": (["text"], {"seed": 2**40 + 1}),
    "small windows": (["text"], {"shuffle_window": 12_000}),
    "mixture by size": (["text", "pairs", "chat"], {}),
    "mixture by weight": (["text", "pairs"], {"weights": [0.3, 0.7], "objective": "prefix"}),
    "reweighted": (["text", "pairs"], {"weights": [3, 1], "reweight": (7, [1, 4])}),
    **{f"rank {rank} of 3": (["text", "chat"], {"rank": rank, "world_size": 3}) for rank in range(3)},
    "a rank with no rows": (["text"], {"rank": 7, "world_size": 8}),
}


def hashes_of(datasets, options):
    """A hash of each field over two epochs and one far step."""
    options = {"seq_len": 48, "batch_size": 5, "seed": 3} | options
    stages = dict([options.pop("reweight")]) if "reweight" in options else None
    loader = Loader([GOLDEN / name for name in datasets], stages=stages, **options)
    digests = {field: hashlib.sha256() for field in FIELDS}
    for step in [*range(2 * len(loader)), 10**7]:
        batch = loader[step]
        for field, digest in digests.items():
            values = getattr(batch, field).numpy()
            digest.update(f"{values.dtype} {values.shape}".encode() + values.tobytes())
    return {"steps": len(loader)} | {field: digest.hexdigest()[:16] for field, digest in digests.items()}


@pytest.mark.parametrize("case", CASES)
def test_batches_are_the_releases(case):
    assert hashes_of(*CASES[case]) == json.loads((GOLDEN / "hashes.json").read_text())[case]
