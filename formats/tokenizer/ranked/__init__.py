"""tiktoken's encodings. Each becomes a tokenizer.json with the same ids, which is all that a dataset stores."""
