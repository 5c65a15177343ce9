"""What the two commands share: flags made from a config's fields, and errors without a traceback."""

import inspect
import io
import json
import sys
from collections.abc import Callable, Collection
from typing import Annotated, Any, NoReturn, TypeVar

import typer

from formats import storage
from formats.console import terminal
from schemas.errors import TokenmillError
from schemas.results import Result
from schemas.settings import Config, Setting, settings_of
from schemas.units import format_size

R = TypeVar("R", bound=Result)
Command = Callable[..., None]
Keywords = dict[str, Any]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
SearchText = Annotated[str, typer.Argument(metavar="TEXT", help="The text. Put -- before one that starts with a dash.")]

_METAVARS = {int: "N", float: "X", str: "TEXT"}


def application(summary: str) -> typer.Typer:
    app = typer.Typer(
        help=summary, no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
    )

    def print_version(wanted: bool) -> None:
        if wanted:
            from importlib.metadata import version

            print(version("tokenmill"))
            raise typer.Exit

    @app.callback()
    def root(
        version: Annotated[bool, typer.Option("--version", callback=print_version, is_eager=True)] = False,
    ) -> None:
        pass

    return app


def with_flags(config_type: type[Config], omit: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command `--config FILE` and a flag for each field of a config.

    The command's first parameter gets those that were given, as the keywords of its function in the library.
    """
    settings = {name: setting for name, setting in settings_of(config_type).items() if name not in omit}

    def decorate(command: Command) -> Command:
        def run(config_file: str | None, **values: Any) -> None:
            flags = {name: values.pop(name) for name in settings}
            keywords = {name: value for name, value in flags.items() if value not in (None, [], ())}
            command(keywords | {"config": config_file}, **values)

        option = typer.Option("--config", metavar="FILE", help="A YAML file of these settings. Flags win over it.")
        annotations = {name: _annotation(setting) for name, setting in settings.items()}
        annotations["config_file"] = Annotated[str | None, option]
        keyword_only = inspect.Parameter.KEYWORD_ONLY
        parameters = [
            inspect.Parameter(name, keyword_only, default=None, annotation=annotation)
            for name, annotation in annotations.items()
        ]
        _, *declared = inspect.signature(command).parameters.values()
        parameters += [parameter.replace(kind=keyword_only) for parameter in declared]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        return run

    return decorate


def _annotation(setting: Setting) -> Any:
    text, default = setting.description, setting.default
    if "positional" in setting.extra and not setting.repeated:
        return Annotated[str | None, typer.Argument(metavar=setting.extra["positional"], help=text)]
    if "positional" in setting.extra:
        return Annotated[list[str] | None, typer.Argument(metavar=setting.extra["positional"] + "...", help=text)]
    if setting.scalar is bool:
        return Annotated[
            bool | None, typer.Option(f"{setting.flag}/--no-{setting.flag[2:]}", help=text, show_default=False)
        ]
    sized = "unit" in setting.extra
    if default not in (None, (), ""):
        text += f" Default: {format_size(default) if sized else default}."
    metavar = "|".join(setting.choices) or ("SIZE" if sized else _METAVARS[setting.scalar])
    option = typer.Option(setting.flag, metavar=metavar, help=text, show_default=False)
    return Annotated[list[str] | None, option] if setting.repeated else Annotated[str | None, option]


def print_json(result: Result) -> None:
    terminal.show(json.dumps(result.as_dict(), indent=2))


def show_result(result: R, as_json: bool, as_text: Callable[[R], str]) -> None:
    if as_json:
        print_json(result)
    else:
        terminal.show(as_text(result))


def run_application(app: typer.Typer, name: str, arguments: list[str], context: Any = None) -> NoReturn:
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
