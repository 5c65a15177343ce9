"""One step of datatrove's or gaoya's on texts in memory, on one thread. Prints MB of text for each CPU-second.

The filters also write, to `scratch`, whether each of them keeps each text.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np


def datatrove_minhash(scratch):
    from datatrove.pipeline.dedup import MinhashDedupSignature

    step = MinhashDedupSignature(str(scratch))  # Its defaults: word 5-grams, 14 bands of 8.

    def sign(text):
        shingles = step.get_shingles(text)
        return bool(shingles.size and step.get_signature(shingles))

    return sign


def gaoya_minhash(scratch):
    from gaoya.minhash import MinHashStringIndex

    options = {"hash_size": 32, "num_bands": 14, "band_size": 8, "analyzer": "word", "ngram_range": (5, 5)}
    index = MinHashStringIndex(jaccard_threshold=0.75, lowercase=True, **options)
    return index.query  # On an empty index, that is the signature alone.


def datatrove_filters(scratch):
    from datatrove.data import Document
    from datatrove.pipeline.filters import FineWebQualityFilter, GopherQualityFilter, GopherRepetitionFilter

    filters = [GopherQualityFilter(), GopherRepetitionFilter(), FineWebQualityFilter()]
    return lambda text: [step.filter(Document(text=text, id="")) is True for step in filters]


def datatrove_fineweb(scratch):
    """FineWeb's four filters in its order. C4's edits the document that the last one sees."""
    from datatrove.data import Document
    from datatrove.pipeline import filters

    steps = [
        filters.GopherRepetitionFilter(),
        filters.GopherQualityFilter(),
        filters.C4QualityFilter(filter_no_terminal_punct=False),
        filters.FineWebQualityFilter(),
    ]

    def keeps(text):
        document = Document(text=text, id="")
        return all(step.filter(document) is True for step in steps)

    return keeps


def datatrove_quotes(scratch):
    from datatrove.data import Document
    from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
    from datatrove.utils.text import ngrams, simplify_text

    config = NGramsDecontConfig(n_grams=13)
    step = NGramsDecontFilter(str(scratch), config)
    hashes = set()
    for item in read_texts(scratch / "items.jsonl"):
        words = step.tokenizer.word_tokenize(simplify_text(item, config.norm_config))
        hashes.update(step.hash_func(" ".join(run)) for run in ngrams(words, 13))
    np.array(list(hashes), config.hash_config.np_descr).tofile(scratch / "items.index.hashes")
    return lambda text: step.filter(Document(text=text, id=""))


def read_texts(path):
    return [json.loads(line)["text"] for line in path.read_bytes().splitlines()]


if __name__ == "__main__":
    name, path, scratch = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    work, texts = globals()[name](scratch), read_texts(path)
    work(texts[0])  # It loads what it needs on first use.
    started = time.process_time()
    results = [work(text) for text in texts]
    seconds = time.process_time() - started
    (scratch / f"{name}.json").write_text(json.dumps(results))
    print(json.dumps({"rate": sum(len(text.encode()) for text in texts) / 1e6 / seconds}))
