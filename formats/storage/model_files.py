"""The files of a Hugging Face model or tokenizer, wherever a user keeps them: a folder, a URL or the Hub."""

import json
import re
from typing import Any

from formats.storage import interface as storage
from formats.storage import urls
from schemas.errors import NotFoundError, StorageError, TokenizerError

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w./-]+))?")
_CACHE_SIGNS = ("config.json", "tokenizer.json", "tokenizer.model", "spiece.model")


class ModelFiles:
    """`file` is set where the user named one file; its folder's other files can still be read."""

    def __init__(self, spec: str, purpose: str) -> None:
        url = urls.normalize(spec)
        found = storage.stat(url)
        self._shown = spec if urls.is_local(url) else url
        self._purpose, self._folder = purpose, url
        self.file: str | None = None
        self._hub = None if found or urls.scheme(spec) else _HUB_ID.fullmatch(spec)
        if found and not found.is_folder:
            self._folder, self.file = urls.parent(url), urls.base_name(url)
        elif not (found or urls.is_http(url)) and (not self._hub or spec.endswith((".json", ".model"))):
            raise NotFoundError(f"No {purpose} at {self}: no such file or folder. Check the path, or give a Hub id.")

    def __str__(self) -> str:
        return self._shown

    def locate(self, name: str) -> str | None:
        """Find where the file can be read, or return None. A Hub file is downloaded into the Hub's cache first."""
        if not self._hub:
            url = urls.join(self._folder, name)
            return url if storage.stat(url) else None
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        repository, revision = self._hub.groups()
        try:
            return str(hf_hub_download(repository, name, revision=revision))
        except errors.LocalEntryNotFoundError as error:
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            # Offline, what the cache holds of a model is all that there is of it.
            cached = (try_to_load_from_cache(repository, main, revision=revision) for main in _CACHE_SIGNS)
            if status == 404 or (status is None and any(isinstance(path, str) for path in cached)):
                return None
            raise self._unreachable(error) from None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # The Hub's client raises its HTTP library's errors too.
            raise self._unreachable(error) from None

    def read(self, name: str) -> bytes | None:
        url = self.locate(name)
        return None if url is None else storage.read(url)

    def text(self, name: str) -> str | None:
        data = self.read(name)
        try:
            return None if data is None else data.decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError:
            raise TokenizerError(f"{name} of {self} is not UTF-8 text. Save it as UTF-8.") from None

    def json(self, name: str) -> dict[str, Any]:
        """Parse a config file. The result is empty where there is no such file."""
        try:
            return dict(json.loads(self.text(name) or "{}"))
        except (ValueError, TypeError) as error:
            raise TokenizerError(
                f"{name} of {self} is not a JSON object ({error}). Mend it or fetch it again."
            ) from None

    def _unreachable(self, error: Exception) -> StorageError:
        cause = urls.redact(str(error)).strip().partition("\n")[0][:200].rstrip(".")
        return StorageError(
            f"No {self._purpose} at {self}: it is not a local path, and the Hugging Face Hub did not give it "
            f"({cause}). "
            "Check the name and the network; a gated model needs `hf auth login`."
        )
