"""Raw files to a dataset: reading, encoding, jobs of stages, their execution, and the `tokenmill` command."""
