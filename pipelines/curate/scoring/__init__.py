"""The three kinds of model that `--score` takes."""

MODELS = "a file of `tokenmill train-scorer`, a fastText model as FILE:LABEL, or your package.module:function"
