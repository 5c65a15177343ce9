"""Records to documents: an encoder for each kind of record, and what a tokenizer does to a sample."""
