"""`--where` and `--map`: the choice among records, before they are tokenized."""
