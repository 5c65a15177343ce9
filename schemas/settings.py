"""Turn flags and YAML into a typed config.

Both arrive as text and take the same road, so `lr: 3e-4` is a number and `text_field: no` is a word:
the field's type decides, where YAML's own rules would guess.
"""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec
from msgspec import Meta

from schemas.errors import SettingsError
from schemas.units import parse_count, parse_size

_INT64 = 2**63 - 1
Size = Annotated[int, Meta(ge=1, le=_INT64, extra={"unit": "bytes"})]
Positive = Annotated[int, Meta(ge=1, le=_INT64)]
Natural = Annotated[int, Meta(ge=0, le=_INT64)]
Share = Annotated[float, Meta(ge=0, le=1)]

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class Config(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base of the configs whose fields are both flags and YAML keys."""


C = TypeVar("C", bound=Config)


def about(description: str, **extra: Any) -> Meta:
    """A field's line of help. `flag` renames its flag; `positional` makes it the command's arguments."""
    return Meta(description=description, extra=extra)


@dataclass(frozen=True)
class Setting:
    """One field of a config, as the flag builder and the converter need it."""

    name: str
    annotation: Any
    default: Any
    scalar: type
    repeated: bool
    choices: tuple[str, ...]
    description: str
    extra: Mapping[str, Any]

    @property
    def flag(self) -> str:
        return str(self.extra.get("flag", "--" + self.name.replace("_", "-")))

    def convert(self, value: Any) -> Any:
        if self.repeated and value is not None:
            items = value if isinstance(value, list | tuple) else [value]
            if self.scalar is float:
                items = [part for item in items for part in str(item).split(",")]
            value = [self._parse(item) for item in items]
        else:
            value = self._parse(value)
        return msgspec.convert(value, self.annotation)

    def _parse(self, value: Any) -> Any:
        if hasattr(value, "__fspath__"):
            return value.__fspath__()
        if not isinstance(value, str):
            return value
        if self.choices and value.lower() not in self.choices:
            raise ValueError(f"expected one of {', '.join(self.choices)}")
        if self.scalar is bool:
            return _BOOLEANS.get(value.lower(), value)
        if self.scalar is int:
            return parse_size(value) if "unit" in self.extra else parse_count(value)
        if self.scalar is float:
            try:
                number = float(value)
            except ValueError:
                number = math.nan
            if not math.isfinite(number):
                raise ValueError("expected a number such as 0.5 or 3e-4")
            return number
        return value.lower() if self.choices else value


def settings_of(config: type[Config]) -> dict[str, Setting]:
    settings = {}
    for field in msgspec.structs.fields(config):
        kind, repeated, description = field.type, False, ""
        extra: dict[str, Any] = {}
        while (origin := get_origin(kind)) not in (None, Literal):
            if origin is Annotated:
                for meta in get_args(kind)[1:]:
                    description = description or meta.description or ""
                    extra.update(meta.extra or {})
            repeated = repeated or origin is tuple
            kind = get_args(kind)[0]
        choices = get_args(kind)
        default = None if field.required else field.default
        settings[field.name] = Setting(
            field.name, field.type, default, str if choices else kind, repeated, choices, description, extra
        )
    return settings


def build(config: type[C], flags: Mapping[str, Any], document: bytes = b"", source: str = "") -> C:
    """The config that a YAML `document` and `flags` describe together. Flags win."""
    settings = settings_of(config)
    spellings = {setting.flag[2:].replace("-", "_"): name for name, setting in settings.items()}
    given: dict[str, tuple[Any, str]] = {}
    for key, value, line in _read_yaml(document, source) if document else []:
        name = key.lstrip("-").replace("-", "_")
        name = spellings.get(name, name)
        if name not in settings:
            near = difflib.get_close_matches(name.lower(), settings, n=1, cutoff=0.5)
            hint = f"Did you mean {near[0]!r}?" if near else f"The keys are: {', '.join(settings)}."
            raise SettingsError(f"{source}, line {line}: unknown key {key!r}. {hint}")
        if name in given:
            raise SettingsError(f"{source}, line {line}: {key!r} is set twice. Keep one.")
        given[name] = value, f"{source}, line {line}: {key}"
    given = {name: entry for name, entry in given.items() if entry[0] is not None}
    # Of settings that exclude each other, a flag displaces the file's choice too.
    displaced = {settings[name].extra.get("one_of") for name in flags} - {None}
    given = {name: entry for name, entry in given.items() if settings[name].extra.get("one_of") not in displaced}
    given |= {name: (value, settings[name].flag) for name, value in flags.items()}

    values = {}
    for name, (value, place) in given.items():
        try:
            values[name] = settings[name].convert(value)
        except (ValueError, msgspec.ValidationError) as error:
            reason = str(error).replace("`", "").replace("Expected", "expected")
            raise SettingsError(f"{place} cannot be {value!r}: {reason}.") from None
    for field in msgspec.structs.fields(config):
        if field.required and field.name not in values:
            setting = settings[field.name]
            spelled = setting.extra.get("positional", setting.flag)
            raise SettingsError(f"{spelled} is missing ({field.name!r} in a config file). {setting.description}")
    return config(**values)


def checked(config: C) -> C:
    """A config made in Python, held to the rules that flags and files are held to."""
    return build(type(config), msgspec.structs.asdict(config))


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """The settings that differ, side by side; empty when none does."""
    keys = [key for key in {**saved, **current} if saved.get(key) != current.get(key)]
    rows = [("setting", "saved", "current")] + [(key, str(saved.get(key)), str(current.get(key))) for key in keys]
    first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
    return "\n".join(f"  {a:<{first}}  {b:<{second}}  {c}" for a, b, c in rows) if keys else ""


def _read_yaml(document: bytes, source: str) -> list[tuple[str, Any, int]]:
    """Each top-level key with its value, as text or a list of texts, and its line."""
    import yaml

    def plain(node: Any, depth: int = 0) -> str | list[Any] | None:
        if isinstance(node, yaml.ScalarNode):
            return None if not node.style and node.value in ("", "~", "null", "Null", "NULL") else str(node.value)
        if isinstance(node, yaml.SequenceNode) and depth == 0:
            return [plain(item, 1) for item in node.value]
        raise SettingsError(
            f"{source}, line {node.start_mark.line + 1}: settings do not nest. Write each as `key: "
            "value` at the margin."
        )

    try:
        root = yaml.compose(document, Loader=yaml.BaseLoader)
    except yaml.reader.ReaderError as error:
        raise SettingsError(f"{source} is not UTF-8 text (at byte {error.position}). Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = " ".join(part for part in (error.context, error.problem) if part)
        raise SettingsError(f"{source}, line {line}: not valid YAML: {problem}. Mend that line.") from None
    except RecursionError:
        raise SettingsError(f"{source} nests too deeply. Write each setting as `key: value`.") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise SettingsError(f"{source} does not hold `key: value` lines. Write one setting a line, as in `seed: 1`.")
    return [(str(plain(key, 1)), plain(value), key.start_mark.line + 1) for key, value in root.value]
