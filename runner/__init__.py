"""A dataset to a model: order, rows, the model, the loop, checkpoints, and the `runner` command."""
