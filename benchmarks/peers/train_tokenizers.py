"""A byte-level BPE from JSONL files, with the trainer of `tokenizers` 0.23 on all cores."""

import json
import sys
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

corpus, size, pattern, output = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], Path(sys.argv[4])


def texts():
    for path in sorted(corpus.glob("*.jsonl")):
        with open(path, "rb") as file:
            yield from (json.loads(line)["text"] for line in file)


tokenizer = Tokenizer(models.BPE())
byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), byte_level])
tokenizer.decoder = decoders.ByteLevel()
trainer = trainers.BpeTrainer(
    vocab_size=size, special_tokens=["<|endoftext|>"], initial_alphabet=byte_level.alphabet(), show_progress=False
)
tokenizer.train_from_iterator(texts(), trainer)
output.mkdir(exist_ok=True)
tokenizer.save(str(output / "tokenizer.json"))
