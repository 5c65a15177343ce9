"""fastText with word bigrams, as in DCLM: `train LINES MODEL SETTINGS`, or `score MODEL TEXTS SCORES`."""

import json
import sys
import time
from pathlib import Path

import fasttext


def train(lines, model, settings):
    fasttext.train_supervised(lines, wordNgrams=2, verbose=0, **json.loads(settings)).save_model(model)


def score(model, texts, scores):
    """Print the MB a CPU-second, with the model loaded and the texts in memory."""
    predict = fasttext.load_model(model).f.predict
    texts = [json.loads(line)["text"] for line in Path(texts).read_bytes().splitlines()]
    started = time.process_time()
    found = [predict(" ".join(text.strip().splitlines()) + "\n", 2, 0.0, "replace") for text in texts]
    seconds = time.process_time() - started
    Path(scores).write_text(json.dumps([{label: chance for chance, label in row}["__label__1"] for row in found]))
    print(json.dumps({"rate": sum(len(text.encode()) for text in texts) / 1e6 / seconds}))


globals()[sys.argv[1]](*sys.argv[2:])
