"""A dataset to a model: rows, models, training, evaluation, and the `runner` command."""
