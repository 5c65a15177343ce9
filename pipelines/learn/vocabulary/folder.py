"""The tokenizer's folder: what may be replaced there, and the order of writing."""

import contextlib
import json
import uuid
from collections.abc import Mapping

from formats import storage
from formats.hashes import hash_json
from formats.storage import urls
from pipelines.learn.vocabulary.config import TokenizerConfig
from schemas.errors import NotFoundError, SettingsError

MAIN_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
TRAINING_KEY = "tokenmill_training"  # In the config: hashes of the settings and of the sample.
# `pack` or `transformers` would read these as parts of the tokenizer. Those that can be a whole one come first.
_FILES = (
    *(MAIN_FILE, "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
    *("additional_chat_templates/tool_use.jinja", CONFIG_FILE),
)


def settings_key(config: TokenizerConfig) -> dict[str, str]:
    return {"settings": hash_json([config.vocab_size, config.specials, config.start_token, config.split_pattern])}


class Folder:
    def __init__(self, location: str, overwrite: bool) -> None:
        self.url, self._overwrite = urls.normalize(location), overwrite

    def check_writable(self) -> None:
        place = self.url
        while (found := storage.stat(place)) is None and storage.is_local(place):  # A refusal then leaves no folder.
            place = urls.parent(place)
        if found and not found.is_folder:
            raise SettingsError(f"{place} is a file, and --output must be a folder. Give another.")
        probe = urls.join(place, storage.PARTIAL_PREFIX + uuid.uuid4().hex)
        storage.write(probe, b"")
        storage.delete(probe)

    def check_free(self, training: Mapping[str, str]) -> None:
        """Refuse to replace a tokenizer unless it came of the same `training`, as far as that is known yet."""
        if self._overwrite or not (found := self._found()):
            return
        earlier = self._earlier_training()
        is_unfinished = found == [CONFIG_FILE]
        is_same = found == [MAIN_FILE, CONFIG_FILE] and training.items() <= earlier.items()
        if not (earlier and (is_unfinished or is_same)):
            raise self._taken(found[0])

    def write(self, files: Mapping[str, str]) -> None:
        """Write tokenizer.json last, since only that makes the folder a tokenizer."""
        self.check_free(json.loads(files[CONFIG_FILE])[TRAINING_KEY])
        found = self._found()
        if MAIN_FILE in found and not self._overwrite:
            if storage.read(urls.join(self.url, MAIN_FILE)) != files[MAIN_FILE].encode():
                raise self._taken(MAIN_FILE)
            return
        for name in found:
            storage.delete(urls.join(self.url, name))
        for name in (CONFIG_FILE, MAIN_FILE):
            storage.write(urls.join(self.url, name), files[name].encode())

    def _found(self) -> list[str]:
        states = storage.in_parallel(lambda name: storage.stat(urls.join(self.url, name)), _FILES, self.url)
        return [name for name, state in zip(_FILES, states, strict=True) if state]

    def _earlier_training(self) -> dict[str, str]:
        with contextlib.suppress(NotFoundError, ValueError, KeyError, TypeError):
            return dict(json.loads(storage.read(urls.join(self.url, CONFIG_FILE)))[TRAINING_KEY])
        return {}

    def _taken(self, name: str) -> SettingsError:
        return SettingsError(
            f"{urls.join(self.url, name)} is of another tokenizer. Give another --output, or replace it with "
            "--overwrite."
        )
