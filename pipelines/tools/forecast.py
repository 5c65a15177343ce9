"""Project, from a sample, what curation would drop."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from formats.tokenizer import Tokenizer
from pipelines.curate.choice import Curation
from pipelines.encode.encoder import TokenizingEncoder
from pipelines.encode.sample import Sample
from pipelines.read.records import RecordBatch
from schemas.rules import REASONS, in_order_of_reasons


class Forecast(NamedTuple):
    """The records that go, by reason, and the shares of the documents and of their tokens that the scan leaves."""

    dropped_by: dict[str, int]
    documents_left: float
    tokens_left: float


def forecast(sample: Sample, encoder: TokenizingEncoder, tokenizer: Tokenizer, curation: Curation) -> Forecast:
    dropped_by = defaultdict(float, sample.dropped_by)
    documents_left = tokens_left = 1.0
    if curation.recipe.judges and sample.picks:
        from pipelines.curate.judge import Judge  # It brings numba.
        from pipelines.curate.text.reading import Reading, TextReader

        batch = RecordBatch(values=[pick.value for pick in sample.picks], lines=list(range(len(sample.picks))))
        documents = encoder.encode(batch)
        reading = Reading(documents, TextReader(tokenizer))
        going = Judge(curation.recipe, curation.items).judge(reading, 0, is_training=True).rows
        weights = np.array([sample.picks[number].weight for number in batch.lines])
        for document, code in zip(going["document"].tolist(), going["reason"].tolist(), strict=True):
            dropped_by[REASONS[code]] += weights[document]
        if len(going):
            tokens = weights * documents.lengths
            documents_left = 1 - weights[going["document"]].sum() / weights.sum()
            tokens_left = 1 - tokens[going["document"]].sum() / tokens.sum()
    counts = {reason: max(round(count), 1) for reason, count in dropped_by.items()}
    return Forecast(in_order_of_reasons(counts), max(float(documents_left), 0), max(float(tokens_left), 0))
