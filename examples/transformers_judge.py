"""A `transformers` classifier as a function for `--score`. Any model for text classification can take its place.

tokenmill annotate DATA --score sentiment=examples.transformers_judge:score --sample 0.05
tokenmill train-scorer DATA --column sentiment --output sentiment.scorer
"""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME, LABEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "POSITIVE"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
AT_ONCE = 16

# Each worker imports this module once.
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME).to(DEVICE).eval()


@torch.inference_mode()
def score(texts: list[str]) -> torch.Tensor:
    """Give the probability of the label, or the one number of a model such as FineWeb-Edu's."""
    scores = torch.empty(len(texts))
    for some in torch.tensor([len(text) for text in texts]).argsort().split(AT_ONCE):  # Like lengths need less padding.
        inputs = tokenizer([texts[number] for number in some], padding=True, truncation=True, return_tensors="pt")
        logits = model(**inputs.to(DEVICE)).logits.float().cpu()
        scores[some] = logits[:, 0] if logits.shape[1] == 1 else logits.softmax(1)[:, model.config.label2id[LABEL]]
    return scores
