"""What the two commands share: flags made from a config's fields, and errors without a traceback."""

import inspect
import io
import json
import os
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, NoReturn

import typer

from formats import storage, urls
from formats.terminal import note
from schemas.errors import TokenmillError
from schemas.settings import Config, Setting, build, settings_of
from schemas.units import format_size

Command = Callable[..., None]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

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


def configured(config: type[Config], omit: Collection[str] = (), **fixed: Any) -> Callable[[Command], Command]:
    """Give a command `--config FILE` and a flag for each field of `config`. Its first parameter gets the result."""
    settings = {name: setting for name, setting in settings_of(config).items() if name not in {*omit, *fixed}}

    def decorate(command: Command) -> Command:
        def run(config_file: str | None, **values: Any) -> None:
            flags = {name: value for name in settings if (value := values.pop(name)) not in (None, [], ())}
            document = storage.read(urls.normalize(config_file)) if config_file else b""
            command(build(config, flags | fixed, document, config_file or ""), **values)

        option = typer.Option("--config", metavar="FILE", help="A YAML file of these settings. Flags win over it.")
        annotations = {name: _annotation(setting) for name, setting in settings.items()}
        annotations["config_file"] = Annotated[str | None, option]
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [
            inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in annotations.items()
        ]
        parameters += [own.replace(kind=keyword) for own in list(inspect.signature(command).parameters.values())[1:]]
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
    if default not in (None, ()):
        text += f" Default: {format_size(default) if sized else default}."
    metavar = "|".join(setting.choices) or ("SIZE" if sized else _METAVARS[setting.scalar])
    option = typer.Option(setting.flag, metavar=metavar, help=text, show_default=False)
    return Annotated[list[str] | None, option] if setting.repeated else Annotated[str | None, option]


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, indent=2))


def run_application(app: typer.Typer, name: str, arguments: list[str], context: Any = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name=name, obj=context)
    except TokenmillError as error:
        note(f"error: {error}")
        sys.exit(1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(0)
