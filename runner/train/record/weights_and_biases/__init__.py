"""Weights & Biases, from a process of its own: its client may wait for a server, and it changes its whole process."""
