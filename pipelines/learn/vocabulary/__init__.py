"""`tokenmill train-tokenizer`: a byte-level BPE from a sample of raw files."""
