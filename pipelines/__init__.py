"""Raw files to a dataset: planning, reading, one task, the Beam graph, and the `tokenmill` command."""
