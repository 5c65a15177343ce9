"""What the two commands share: flags made from a config's fields, and errors without a traceback."""

import functools
import io
import json
import sys
from collections.abc import Callable, Collection
from typing import Any, NoReturn, TypeVar

import click

from formats import storage
from formats.console import INTERRUPTED, terminal
from schemas.errors import TokenmillError
from schemas.results import Result
from schemas.settings import Config, Setting, settings_of
from schemas.units import format_size

R = TypeVar("R", bound=Result)
Command = Callable[..., None]
Keywords = dict[str, Any]

json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
text_argument = click.argument("text", help="The text. Put -- before one that starts with a dash.")

_METAVARS = {int: "N", float: "X", str: "TEXT"}


class _Application(click.Group):
    """Lists its commands as they were declared, and ends on Ctrl-C as a shell expects."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)


def application(summary: str) -> click.Group:
    return click.version_option(package_name="tokenmill", message="%(version)s")(_Application(help=summary))


def with_flags(config_type: type[Config], omit: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command `--config FILE` and a flag for each field of a config.

    The command's first parameter gets those that were given, as the keywords of its function in the library.
    """
    settings = {name: setting for name, setting in settings_of(config_type).items() if name not in omit}

    def decorate(command: Command) -> Command:
        @click.option("--config", metavar="FILE", help="A YAML file of these settings. Flags win over it.")
        @functools.wraps(command)
        def run(config: str | None, **values: Any) -> None:
            flags = {name: values.pop(name) for name in settings}
            keywords = {name: value for name, value in flags.items() if value not in (None, ())}
            command(keywords | {"config": config}, **values)

        for setting in reversed(settings.values()):
            _parameter(setting)(run)
        return run

    return decorate


def _parameter(setting: Setting) -> Callable[[Command], Command]:
    """Declare a flag that only collects texts. `Setting.convert` reads them, as it does keywords and YAML."""
    name, text, default = setting.name, setting.description, setting.default
    if "positional" in setting.extra:
        metavar, count = setting.extra["positional"] + "..." * setting.repeated, -1 if setting.repeated else 1
        return click.argument(name, metavar=metavar, nargs=count, required=False, help=text)
    if setting.scalar is bool:
        return click.option(f"{setting.flag}/--no-{setting.flag[2:]}", name, default=None, help=text)
    sized = "unit" in setting.extra
    if default not in (None, (), ""):
        text += f" Default: {format_size(default) if sized else default}."
    metavar = "|".join(setting.choices) or ("SIZE" if sized else _METAVARS[setting.scalar])
    return click.option(setting.flag, name, metavar=metavar, multiple=setting.repeated, help=text)


def print_json(result: Result) -> None:
    terminal.show(json.dumps(result.as_dict(), indent=2))


def show_result(result: R, as_json: bool, as_text: Callable[[R], str]) -> None:
    if as_json:
        print_json(result)
    else:
        terminal.show(as_text(result))


def run_application(app: click.Group, name: str, arguments: list[str], context: Any = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with storage.attended(terminal.note):
            app(arguments, prog_name=name, obj=context)
    except TokenmillError as error:
        terminal.note(f"error: {error}")
        sys.exit(1)
    except BrokenPipeError:
        pass
    finally:
        terminal.drop_unwritten(sys.stdout)
        terminal.drop_unwritten(sys.stderr)
    sys.exit(0)
