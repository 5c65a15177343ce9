"""The example of a `transformers` classifier as a function for `--score`."""

import pytest
import transformers

import tokenmill
from tests.support.files import ROOT, TOKENIZER, put

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.mark.hub
def test_the_example_gives_the_scores_of_the_librarys_pipeline(tmp_path, hub, monkeypatch):
    hub(NAME, "config.json")
    monkeypatch.chdir(ROOT)
    texts = ["What a fine day it has been. " * 200, "A dull, dreadful film.", "Quelle belle journée !", "Lovely."]
    settings = {"tokenizer": TOKENIZER, "score": "sentiment=examples.transformers_judge:score"}
    tokenmill.pack(put(tmp_path / "a.jsonl", texts), output=tmp_path / "data", **settings)
    labels = transformers.pipeline("text-classification", NAME, device="cpu")(texts, top_k=None, truncation=True)
    expected = [next(entry["score"] for entry in row if entry["label"] == "POSITIVE") for row in labels]
    found = tokenmill.open_dataset(tmp_path / "data").columns("sentiment")[0].to_pylist()
    assert found == pytest.approx(expected, abs=1e-4)
