"""Examples with a known difference, and a plain reference for a scorer's file."""

import json
import random

import numpy as np

import tokenmill
from tests.support.curation import VOCABULARY
from tests.support.files import put
from tests.support.without_beam import pack
from tests.support.without_beam import tokenmill as command

LIKED, DISLIKED = VOCABULARY[0:40:2], VOCABULARY[1:40:2]


def leaning(seed, words, share=0.15, size=60):
    """A text of which a share is of some words."""
    chance = random.Random(seed)
    return " ".join(chance.choice(words if chance.random() < share else VOCABULARY) for _ in range(size))


def packed(folder, records, *flags, **options):
    assert pack(put(folder.with_suffix(".jsonl"), records), folder, *flags, **options).ok
    return folder


def train(folder, good, bad, *flags, **options):
    """Pack two lists of texts, and train `folder/scorer` on them."""
    sides = ("--good", packed(folder / "good", good, **options), "--bad", packed(folder / "bad", bad, **options))
    return command("train-scorer", *sides, "--output", folder / "scorer", *flags)


def annotate(url, *scores, flags=()):
    return command("annotate", url, *(part for score in scores for part in ("--score", score)), "--json", *flags)


def column(url, name, split="train"):
    return tokenmill.open_dataset(url, split).columns(name)[0].to_pylist()


def plain_scores(path, documents):
    """Score lists of ids, without their special tokens, as docs/format.md says."""
    _, line, weights = path.read_bytes().split(b"\n", 2)
    header, weights = json.loads(line), np.frombuffer(weights, "<i2").tolist()
    bits, scores = header["pair_bits"], []
    for ids in documents:
        pairs = zip([2**32 - 1, *ids], ids, strict=False)
        last = {(before * 0x85EBCA6B + token) * 0x9E3779B1 % 2**32 >> 32 - bits: token for before, token in pairs}
        total = sum(weights[slot] + weights[2**bits + token] for slot, token in last.items())
        raw = total / max(len(last), 1) ** 0.5 * header["scale"] + header["bias"]
        knots = header["knots"]
        scores.append(np.interp(raw, *zip(*knots, strict=True)) if knots else 0.5 + raw / (1 + 4 * raw**2) ** 0.5)
    return scores
