"""Turn flags, keywords and YAML into a typed config.

All take the same road, so `lr: 3e-4` is a number and `text_field: no` is a word:
the field's type decides, where YAML's own rules would guess.
"""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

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
    """Give a field its line of help. `flag` renames its flag; `positional` makes it the command's arguments.

    `names` says what a value leads to, if it is a location: one of the kinds in `pipelines/recipe/sources.py`.
    """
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
            is_several = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
            items = value if is_several else [value]
            if self.scalar is float:
                items = [part for item in items for part in str(item).split(",")]
            value = [self._parse(item) for item in items]
        else:
            value = self._parse(value)
        return msgspec.convert(value, self.annotation)

    def converted(self, value: Any, place: str) -> Any:
        """Convert a value, or refuse it by the `place` where it was given."""
        try:
            return self.convert(value)
        except (ValueError, msgspec.ValidationError) as error:
            reason = str(error).replace("`", "").replace("Expected", "expected")
            raise SettingsError(f"{place} cannot be {value!r}: {reason}.") from None

    def _parse(self, value: Any) -> Any:
        if hasattr(value, "__fspath__"):
            return value.__fspath__()
        if hasattr(value, "tolist"):  # A numpy scalar.
            value = value.tolist()
        if self.scalar is int and isinstance(value, float) and value.is_integer():  # As in `tokens=1e9`.
            return int(value)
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
    return {field.name: _setting(field) for field in msgspec.structs.fields(config)}


def _setting(field: msgspec.structs.FieldInfo) -> Setting:
    """Unwrap a field's annotation down to its scalar type or its choices."""
    inner, repeated, description = field.type, False, ""
    extra: dict[str, Any] = {}
    while (origin := get_origin(inner)) not in (None, Literal):
        if origin is Annotated:
            for meta in get_args(inner)[1:]:
                description = description or meta.description or ""
                extra.update(meta.extra or {})
        repeated = repeated or origin is tuple
        inner = get_args(inner)[0]
    choices = get_args(inner)
    scalar = str if choices else inner
    default = None if field.required else field.default
    return Setting(field.name, field.type, default, scalar, repeated, choices, description, extra)


def field_named(key: str, settings: Mapping[str, Setting]) -> str | None:
    """Find the field that a key means. The key may be the field's name or its flag, with dashes or underscores."""
    name = key.lstrip("-").replace("-", "_")
    by_flag = {setting.flag[2:].replace("-", "_"): setting.name for setting in settings.values()}
    return name if name in settings else by_flag.get(name)


def hint_for(key: str, settings: Mapping[str, Setting]) -> str:
    """Say what an unknown key may have meant."""
    near = difflib.get_close_matches(key.lstrip("-").replace("-", "_").lower(), settings, n=1, cutoff=0.5)
    return f"Did you mean {near[0]!r}?" if near else f"The keys are: {', '.join(settings)}."


class _Given(NamedTuple):
    value: Any
    place: str


def build(config: type[C], flags: Mapping[str, Any], document: bytes = b"", source: str = "") -> C:
    """Make the config that a YAML `document` and `flags` describe together. Flags win."""
    return completed(config, given_values(config, flags, document, source))


def given_values(config: type[Config], flags: Mapping[str, Any], document: bytes, source: str) -> dict[str, Any]:
    """Convert the settings that a YAML `document` and `flags` give."""
    settings = settings_of(config)
    in_file = _given_in_file(document, source, settings) if document else {}
    displaced = displaced_by(flags, settings)
    given = {name: entry for name, entry in in_file.items() if name not in displaced}
    given |= {name: _Given(value, settings[name].flag) for name, value in flags.items()}

    return {name: settings[name].converted(value, place) for name, (value, place) in given.items()}


def displaced_by(names: Collection[str], settings: Mapping[str, Setting]) -> set[str]:
    """Name the settings that these exclude, so that a weaker source's choice among them gives way too."""
    groups = {settings[name].extra.get("one_of") for name in names} - {None}
    return {name for name, setting in settings.items() if setting.extra.get("one_of") in groups}


def completed(config: type[C], values: Mapping[str, Any]) -> C:
    """Make a config of some converted settings, and the defaults of the others."""
    for field in msgspec.structs.fields(config):
        if field.required and field.name not in values:
            setting = _setting(field)
            spelled = setting.extra.get("positional", setting.flag)
            raise SettingsError(f"{spelled} is missing ({field.name!r} in a config file). {setting.description}")
    return config(**values)


def _given_in_file(document: bytes, source: str, settings: Mapping[str, Setting]) -> dict[str, _Given]:
    given = {}
    for key, value, line in read_entries(document, source):
        name = field_named(key, settings)
        if name is None:
            raise SettingsError(f"{source}, line {line}: unknown key {key!r}. {hint_for(key, settings)}")
        if name in given:
            raise SettingsError(f"{source}, line {line}: {key!r} is set twice. Keep one.")
        given[name] = _Given(value, f"{source}, line {line}: {key}")
    return {name: entry for name, entry in given.items() if entry.value is not None}


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """Put the settings that differ side by side. The text is empty when none does."""
    keys = [key for key in {**saved, **current} if saved.get(key) != current.get(key)]
    if not keys:
        return ""
    rows = [("setting", "saved", "current")] + [(key, str(saved.get(key)), str(current.get(key))) for key in keys]
    key_width = max(len(row[0]) for row in rows)
    saved_width = max(len(row[1]) for row in rows)
    return "\n".join(f"  {key:<{key_width}}  {old:<{saved_width}}  {new}" for key, old, new in rows)


def read_entries(document: bytes, source: str) -> list[tuple[str, Any, int]]:
    """Give each top-level key with its value, as text or a list of texts, and its line."""
    root = yaml_tree(document, source)
    if root is None:
        return []
    if root.id != "mapping":
        raise SettingsError(f"{source} does not hold `key: value` lines. Write one setting a line, as in `seed: 1`.")
    return [(str(plain_value(key, source, 1)), plain_value(value, source), line_of(key)) for key, value in root.value]


def line_of(node: Any) -> int:
    return int(node.start_mark.line + 1)


def plain_value(node: Any, source: str, depth: int = 0) -> str | list[Any] | None:
    """Give a YAML node as text, or as a list of texts."""
    if node.id == "scalar":
        return None if not node.style and node.value in ("", "~", "null", "Null", "NULL") else str(node.value)
    if node.id == "sequence" and depth == 0:
        return [plain_value(item, source, 1) for item in node.value]
    raise SettingsError(
        f"{source}, line {line_of(node)}: settings do not nest. Write each as `key: value` or `key: [value, value]`, "
        "and put a value that has `: ` in quotes."
    )


def yaml_tree(document: bytes, source: str) -> Any:
    """Parse YAML into nodes, which know their lines. An empty document gives None."""
    import yaml

    try:
        return yaml.compose(document, Loader=yaml.BaseLoader)
    except yaml.reader.ReaderError as error:
        raise SettingsError(f"{source} is not UTF-8 text (at byte {error.position}). Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = " ".join(part for part in (error.context, error.problem) if part)
        is_pasted = ":\u00a0".encode() in document
        remedy = "A `:` is followed by a no-break space. Type a plain one." if is_pasted else "Mend that line."
        raise SettingsError(f"{source}, line {line}: not valid YAML: {problem}. {remedy}") from None
    except RecursionError:
        raise SettingsError(f"{source} nests too deeply. Write each setting as `key: value`.") from None
