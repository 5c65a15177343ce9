"""A SentencePiece `.model`, and what the configs beside it add to it."""
