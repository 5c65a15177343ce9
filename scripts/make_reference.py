"""Write docs/reference.md from the commands, functions, results and rules themselves. Run it with `make reference`."""

import inspect
import re
import textwrap
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click
import msgspec

import tokenmill
from pipelines.cli import commands as tokenmill_commands
from pipelines.tools.query import QueryResult
from pipelines.view.server import Viewer
from runner.cli import commands as runner_commands
from runner.data.stream import Stream
from schemas.rules import C4_EDITS, DROPPING_RULES, SHORT_LINE

PAGE = Path(__file__).parent.parent / "docs/reference.md"
APPLICATIONS = {"tokenmill": tokenmill_commands.app, "runner": runner_commands.app}
# The functions that are not named as their commands are.
_RENAMED = {
    "tokenmill import": "import_",
    "runner eval": "evaluate",
    "runner find": "find_steps",
    "runner export": "export_model",
}
_LATE_NAMES = {"QueryResult": QueryResult, "Viewer": Viewer}  # Annotations give them as texts.
_STREAM_MEMBERS = ("set_epoch", "state_dict", "load_state_dict", "data_loader")
_OPENING = """\
<!-- Written by `make reference`. Edit the help and the docstrings in the source, and run that. -->

# Reference

This page lists every [command](#commands), [class](#classes), [result](#results) and [filter rule](#filter-rules).
Each command is also a function of `tokenmill`, whose keywords are its flags with `_` for `-`. The names here
[stay compatible](development.md#two-promises)."""


def reference() -> str:
    functions = {name: _function_of(name) for name, _ in _commands()}
    parts = [_OPENING, "## Commands", "\n".join(f"- {_link(name)}" for name in functions)]
    for name, command in _commands():
        parts += _command(name, command, functions[name])
    parts += ["## Classes", "### `open_dataset`", _code(_signature(tokenmill.open_dataset))]
    parts += _described(tokenmill.open_dataset)
    for kind in (tokenmill.Dataset, tokenmill.Loader, tokenmill.Batch, tokenmill.Reporter, tokenmill.TokenmillError):
        parts += _class(kind, _public_members(kind))
    parts += [*_class(Stream, _STREAM_MEMBERS), *_class(QueryResult, ()), *_class(Viewer, ("wait", "close"))]
    parts += ["## Results", "A field is also a key of `--json`, unless it is marked as only in Python."]
    for result in _structs_in(map(_returned, functions.values()), {}):
        parts += _result(result)
    rules = sorted((*DROPPING_RULES, SHORT_LINE, *C4_EDITS), key=lambda rule: rule.name.partition(":")[0])
    rows = [(f"`{rule.name}`", f"{rule.threshold:,}", rule.measure) for rule in rules]
    return "\n\n".join([*parts, "## Filter rules", _table(("Rule", "Default", "Measure"), rows)]) + "\n"


def _commands() -> Iterator[tuple[str, click.Command]]:
    for program, application in APPLICATIONS.items():
        yield from ((f"{program} {name}", command) for name, command in application.commands.items())


def _function_of(command: str) -> Any:
    return getattr(tokenmill, _RENAMED.get(command, command.split()[1].replace("-", "_")))


def _command(name: str, command: click.Command, function: Any) -> list[str]:
    context = click.Context(command, info_name=name)
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    rows = [(f"`{each.make_metavar(context)}`", each.help or "") for each in arguments]
    rows += [_flag(each, context) for each in command.params if isinstance(each, click.Option)]
    returned = _returned(function)
    link = _link((typing.get_args(returned) or [returned])[0].__name__)
    return [
        f"### `{name}`",
        *map(_wrapped, inspect.cleandoc(command.help or "").split("\n\n")),
        _table(("Argument or flag", "Meaning"), rows),
        f"In Python, it {'yields' if typing.get_args(returned) else 'returns'} {link}:",
        _code(_signature(function)),
    ]


def _flag(option: click.Option, context: click.Context) -> tuple[str, str]:
    value = "" if option.is_flag else f" {option.make_metavar(context)}"
    return f"`{option.opts[0]}{value}`", (option.help or "") + " Required." * option.required


def _returned(function: Any) -> Any:
    returned = inspect.unwrap(function).__annotations__["return"]
    return _LATE_NAMES[returned] if isinstance(returned, str) else returned


def _signature(function: Any, name: str = "") -> str:
    """Spell a call with its defaults. Annotations would double its length, and the tables have the flags' types."""
    given = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=inspect.Parameter.empty) for each in given if each.name != "self"]
    return f"{name or function.__name__}{inspect.Signature(bare)}"


def _public_members(kind: type) -> list[str]:
    inherited = dir(Exception) if issubclass(kind, Exception) else []
    return [name for name in dir(kind) if not name.startswith("_") and name not in inherited]


def _class(kind: type, members: Iterable[str]) -> list[str]:
    parts, rows = [f"### `{kind.__name__}`", *_described(kind)], []
    if kind is tokenmill.Loader:
        parts.append(_code(_signature(kind)))
    for name in members:
        member = inspect.getattr_static(kind, name)
        shown = _signature(member, name) if inspect.isfunction(member) else name
        rows.append((f"`{shown}`", " ".join(member.__doc__.split()) if member else "None."))
    return [*parts, *([_table(("Member", "Meaning"), rows)] if rows else [])]


def _structs_in(annotations: Iterable[Any], found: dict[type, None]) -> dict[type, None]:
    """Find the structs in some types and in their fields, each before those that it holds."""
    for annotation in annotations:
        if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct) and annotation not in found:
            found[annotation] = None
            _structs_in((field.type for field in msgspec.structs.fields(annotation)), found)
        _structs_in(typing.get_args(annotation), found)
    return found


def _result(kind: Any) -> list[str]:
    hidden = getattr(kind, "_BEYOND_JSON", ())
    rows = [
        (f"`{field.name}`", f"`{_type_name(field.type)}`" + ", only in Python" * (field.name in hidden))
        for field in msgspec.structs.fields(kind)
    ]
    return [f"### `{kind.__name__}`", *_described(kind), _table(("Field", "Type"), rows)]


def _type_name(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _type_name(arguments[0])
    if origin is typing.Literal:
        return " | ".join(map(repr, arguments))
    if origin in (list, tuple, dict):
        return f"{origin.__name__}[{', '.join(map(_type_name, arguments))}]"
    if arguments:
        return " | ".join(_type_name(each) for each in arguments if each is not msgspec.UnsetType)
    return {type(None): "None", ...: "..."}.get(annotation) or str(annotation.__name__)


def _described(thing: Any) -> list[str]:
    return [_wrapped(paragraph) for paragraph in inspect.cleandoc(thing.__doc__ or "").split("\n\n") if paragraph]


def _link(name: str) -> str:
    return f"[`{name}`](#{name.lower().replace(' ', '-')})"


def _wrapped(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 120, break_long_words=False, break_on_hyphens=False)


def _code(call: str) -> str:
    return f"```\n{textwrap.fill(call, 120, subsequent_indent='    ')}\n```"


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *([re.sub(r"\|", r"\\|", cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


if __name__ == "__main__":
    PAGE.write_text(reference())
