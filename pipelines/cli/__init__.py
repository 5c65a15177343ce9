"""The `tokenmill` command, which parses flags, calls `pipelines.api` and prints."""

from pipelines.cli.commands import app, main

__all__ = ["app", "main"]
