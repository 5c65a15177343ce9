"""The three kinds of model that `--score` takes."""
