"""A run: its plan, its loop and step, its checkpoints and metrics, and its ranks."""
