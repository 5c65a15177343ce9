"""Write the JSON Schemas in schemas/ from the types that the code itself uses. Run it with `make schemas`."""

import json
from pathlib import Path

import msgspec

from schemas.manifest import Manifest
from schemas.pack import PackConfig
from schemas.settings import Config, settings_of
from schemas.train import TrainConfig

FOLDER = Path(__file__).parent.parent / "schemas"


def generate() -> dict[str, str]:
    files = {}
    for name, kind in {"manifest": Manifest, "pack": PackConfig, "train": TrainConfig}.items():
        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(kind)}
        if issubclass(kind, Config):  # Flags may supply what a file lacks, and one item may stand for a list of it.
            own = schema["$defs"][kind.__name__]
            own["required"] = []
            for key, setting in settings_of(kind).items():
                if setting.repeated:
                    own["properties"][key]["type"] = ["array", "string"]
        files[f"{name}.schema.json"] = json.dumps(schema, indent=2) + "\n"
    return files


if __name__ == "__main__":
    for file, text in generate().items():
        (FOLDER / file).write_text(text)
