"""What decides that a record or a document goes. Only `selection/` works without numba, and nothing here is a stage."""
