"""The `runner` command, which parses flags, calls `runner.api` and prints."""

from runner.cli.commands import app, main

__all__ = ["app", "main"]
