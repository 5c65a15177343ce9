"""Trials: train the same model on each dataset, and judge all on the same held-out text."""
