"""Batches from datasets, for any training loop. Which rows make up a step is a pure function of seed and position.

The package imports without torch, which only a batch's tensors and a stream need.
"""
