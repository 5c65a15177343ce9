"""gigatoken's `encode_files` on all cores, a file at a time; then add EOS and write the tokens and their ends."""

import sys
from pathlib import Path

import awkward
import gigatoken
import numpy as np

tokenizer, output = gigatoken.Tokenizer(sys.argv[1]), Path(sys.argv[3])
dtype = np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.uint32
output.mkdir()
for path in sorted(Path(sys.argv[2]).glob("*.jsonl")):
    documents = tokenizer.encode_files(gigatoken.JsonlFileSource([path]))
    ends = np.cumsum(awkward.to_numpy(awkward.num(documents)))
    tokens = awkward.to_numpy(awkward.flatten(documents)).astype(dtype)
    np.insert(tokens, ends, tokenizer.vocab_size - 1).tofile(output / f"{path.stem}.bin")
    (ends + np.arange(1, len(ends) + 1)).tofile(output / f"{path.stem}.idx")
