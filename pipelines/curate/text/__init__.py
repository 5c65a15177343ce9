"""From tokens to their text, and from text to its words, in compiled loops."""
