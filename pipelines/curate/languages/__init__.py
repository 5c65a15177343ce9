"""Languages: their codes, the models that identify them, and the quality rules of each."""
