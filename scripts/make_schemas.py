"""Write the JSON Schemas and the Flex Template's metadata from the code's own types. Run it with `make schemas`."""

import json
from pathlib import Path
from typing import Any

import msgspec

from formats.storage.secret_manager import SECRET_NAME
from pipelines.curate.curators import PackConfig
from pipelines.recipe.file import COMMANDS, TRIAL, key_of
from schemas.manifest import Manifest
from schemas.recipe import TrialConfig
from schemas.settings import Config, settings_of
from schemas.train import TrainConfig

ROOT = Path(__file__).parent.parent


_DRAFT: dict[str, Any] = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def generate() -> dict[str, str]:
    schemas = {"manifest": _DRAFT | msgspec.json.schema(Manifest), "recipe": _DRAFT | recipe_schema()}
    configs: dict[str, type[Config]] = {"pack": PackConfig, "train": TrainConfig}
    for name, kind in configs.items():
        schemas[name] = schema = _DRAFT | msgspec.json.schema(kind)
        # Flags may supply what a file lacks.
        schema["$defs"][kind.__name__] |= {"properties": _properties(kind), "required": []}
    return {f"{name}.schema.json": json.dumps(schema, indent=2) + "\n" for name, schema in schemas.items()}


def _properties(kind: type[Config]) -> dict[str, Any]:
    """One item may stand for a list of it, and a whole number may be written as in `tokens: 10B`."""
    properties: dict[str, Any] = msgspec.json.schema(kind)["$defs"][kind.__name__]["properties"]
    for key, setting in settings_of(kind).items():
        typed = properties[key].get("anyOf", [properties[key]])[0]
        if setting.repeated or setting.scalar is int:
            typed["type"] = [typed["type"], "string"]
    return properties


def recipe_schema() -> dict[str, Any]:
    def named(step: dict[str, Any]) -> dict[str, Any]:
        return {"type": ["object", "null"], "propertyNames": {"pattern": r"^[^\s/#]+$"}, "additionalProperties": step}

    def reference(name: str) -> dict[str, str]:
        return {"$ref": f"#/$defs/{name}"}

    by_command = [{"if": {"required": [command]}, "then": reference(command)} for command in COMMANDS]
    dataset = {"type": "object", "anyOf": [{"required": [command]} for command in COMMANDS], "allOf": by_command}
    output = {"description": "The folder or URL for all results. A path starts from this file.", "type": "string"}
    return {
        "title": "A recipe for `tokenmill build`",
        "type": "object",
        "properties": {"output": output, "datasets": named(dataset), "trials": named(reference(TRIAL))},
        "required": ["output"],
        "additionalProperties": False,
        "$defs": {command: _step_schema(command, kind) for command, kind in (COMMANDS | {TRIAL: TrialConfig}).items()},
    }


def _step_schema(command: str, kind: type[Config]) -> dict[str, Any]:
    """A key is a flag's name, or else a config file's key, with dashes or underscores."""
    settings, properties = settings_of(kind), _properties(kind)
    settings.pop("output", None)
    keys = {name: key_of(setting, command) for name, setting in settings.items()}
    spellings = {}
    for name, setting in settings.items():
        if setting.scalar is float:  # YAML 1.1 reads 3e-4 as a text.
            typed = properties[name].get("anyOf", [properties[name]])[0]
            typed = typed.get("items", typed)
            typed["type"] = [typed["type"], "string"]
        if "positional" not in setting.extra:
            others = sorted({name, keys[name].replace("-", "_")})
            pattern = "|".join(dict.fromkeys(other.replace("_", "[-_]") for other in others))
            spellings[f"^({pattern})$"] = {"$ref": f"#/$defs/{command}/properties/{keys[name]}"}
    return {
        "type": "object",
        "properties": {keys[name]: properties[name] for name in settings},
        "patternProperties": {
            pattern: same for pattern, same in spellings.items() if pattern[2:-2] not in keys.values()
        },
        "additionalProperties": False,
    }


def template_metadata() -> str:
    parameters = [
        {
            "name": name,
            "label": setting.extra.get("positional", setting.flag),
            "helpText": setting.description.replace("Repeatable.", "").strip()
            + " Separate several by spaces." * setting.repeated,
            "isOptional": name not in ("inputs", "output", "tokenizer"),
        }
        for name, setting in settings_of(PackConfig).items()
        if name != "workers"
    ]
    image = {
        "name": "sdk_container_image",
        "label": "Worker image",
        "helpText": "Default: this template's own image.",
        "isOptional": True,
    }
    secret = {
        "name": "hub_token_secret",
        "label": "Secret with a Hub token",
        "helpText": "For gated or private files on the Hub: projects/PROJECT/secrets/NAME. Never give the token.",
        "isOptional": True,
        "regexes": [f"^(none|{SECRET_NAME.pattern})$"],
    }
    about = {"name": "Tokenmill pack", "description": "Tokenize raw files into a Tokenmill dataset."}
    return json.dumps(about | {"parameters": [*parameters, image, secret]}, indent=2) + "\n"


if __name__ == "__main__":
    for file, text in generate().items():
        (ROOT / "schemas" / file).write_text(text)
    (ROOT / "deploy/dataflow/metadata.json").write_text(template_metadata())
