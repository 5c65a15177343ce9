"""The matcher against `bytes.find` on the spelled text, for any vocabulary and any split."""

import random

import numpy as np
import pytest

from formats.documents import offsets_of
from formats.search import Pattern
from formats.tokenizer.spelling import Spelling


def plain_matches(query, pieces, documents):
    """The first and the last token of each match, from a byte-by-byte spelling."""
    found, base = [], 0
    for tokens in documents:
        spelled = [pieces[token] or b"|" for token in tokens]
        owners = [base + number for number, piece in enumerate(spelled) for _ in piece]
        text, start = b"".join(spelled), 0
        while (start := text.find(query, start)) >= 0:
            found.append((owners[start], owners[start + len(query) - 1]))
            start += len(query)
        base += len(tokens)
    return found


@pytest.mark.parametrize("alphabet", [b"a", b"ab", b"abc "])
def test_random_tokens_give_the_matches_of_their_bytes(alphabet):
    matches = 0
    for seed in range(150):
        rng = random.Random(seed)
        pieces = [b"", *(bytes(rng.choices(alphabet, k=rng.randint(1, 9))) for _ in range(rng.choice([3, 60])))]
        documents = [rng.choices(range(len(pieces)), k=rng.randint(1, 40)) for _ in range(8)]
        tokens = np.array([token for document in documents for token in document], np.uint16)
        text = b"".join(pieces[token] for token in tokens)
        start = rng.randrange(len(text))
        query = text[start : start + rng.choice([1, 2, 3, 5, 12, 70])]
        pattern = Pattern(query, Spelling(pieces, [0], adds_space=False))
        hits = pattern.find(tokens, offsets_of(list(map(len, documents))), pattern.anchor_for(tokens[: seed + 1]))
        assert list(zip(hits.first, hits.last, strict=True)) == plain_matches(query, pieces, documents)
        matches += len(hits.first)
    assert matches > 1000


def test_a_text_that_no_token_fits_and_ids_beyond_the_vocabulary_match_nothing():
    tokens = np.array([1, 9999, 1], np.uint32)
    for query in (b"x", b"aa"):
        pattern = Pattern(query, Spelling([b"", b"a"], [0], adds_space=False))
        assert len(pattern.find(tokens, np.array([0, 3]), pattern.anchor_for(tokens)).first) == 0
