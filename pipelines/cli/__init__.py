"""The `tokenmill` command, which parses flags, calls `pipelines.api` and prints."""

import contextlib

from formats.console import ending_quietly


def main(arguments: list[str] | None = None) -> None:
    """Run the command. Given no `arguments`, it takes the process's, and the process to be its alone."""
    with ending_quietly() if arguments is None else contextlib.nullcontext():
        from pipelines.cli import commands

        commands.main(arguments)
