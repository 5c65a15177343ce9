"""The prefix language model."""

from dataclasses import replace

import numpy as np

from formats.documents import Documents
from runner.data.objectives.base import Objective, Seeds
from runner.data.order import keyed


class PrefixLM(Objective):
    """The prefix is the stored one, or else each document's first 1 to n - 1 tokens. No prefix token is a target."""

    is_causal = False
    is_seeded = True
    needs_document_edges = True

    def __call__(self, documents: Documents, seeds: Seeds) -> Documents:
        prefix = documents.prefix
        if prefix is None:
            choices = np.maximum(documents.lengths - 1, 1).astype(np.uint64)
            splits = 1 + (keyed(*seeds) % choices).astype(np.int64)
            prefix = np.arange(len(documents.tokens)) < np.repeat(documents.offsets[:-1] + splits, documents.lengths)
        return replace(documents, targets=documents.target_flags() & ~prefix, prefix=prefix)
