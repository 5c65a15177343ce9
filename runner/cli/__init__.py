"""The `runner` command, which parses flags, calls `runner.api` and prints."""

import contextlib

from formats.console import ending_quietly


def main(arguments: list[str] | None = None) -> None:
    """Run the command. Given no `arguments`, it takes the process's, and the process to be its alone."""
    with ending_quietly() if arguments is None else contextlib.nullcontext():
        from runner.cli import commands

        commands.main(arguments)
