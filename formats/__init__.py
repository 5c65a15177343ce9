"""Bytes at rest: the shard, the dataset, storage, the embedded tokenizer and other tools' formats."""
