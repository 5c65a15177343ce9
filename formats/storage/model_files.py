"""The files of a Hugging Face model or tokenizer, wherever a user keeps them: a folder, a URL or the Hub."""

import contextlib
import email.utils
import json
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from formats.storage import interface as storage
from formats.storage import urls
from schemas.errors import NotFoundError, StorageError, TokenizerError

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w./-]+))?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
# The Hub's client would try again by itself, but it waits six minutes on a server that never answers.
_RETRY_DELAYS = (0.5, 1.0, 2.0)
_LONGEST_SILENCE = 15  # Seconds.
_LONGEST_WAIT = 600  # Seconds. The Hub counts requests in windows of 300.


class ModelFiles:
    """`file` is set where the user named one file; its folder's other files can still be read."""

    def __init__(self, spec: str, purpose: str) -> None:
        url = urls.normalize(spec)
        found = storage.stat(url)
        self._shown = spec if urls.is_local(url) else url
        self._folder = url
        self.file: str | None = None
        hub_id = None if found or urls.scheme(spec) else _HUB_ID.fullmatch(spec)
        if found and not found.is_folder:
            self._folder, self.file = urls.parent(url), urls.base_name(url)
        elif not (found or urls.is_http(url)) and (not hub_id or spec.endswith((".json", ".model"))):
            raise NotFoundError(f"No {purpose} at {self}: no such file or folder. Check the path, or give a Hub id.")
        self._hub = _HubModel(hub_id[1], hub_id[2] or "main", purpose) if hub_id else None

    def __str__(self) -> str:
        return self._shown

    def locate(self, name: str) -> str | None:
        """Find where the file can be read, or return None. A Hub file is downloaded into the Hub's cache first."""
        if self._hub:
            return self._hub.locate(name)
        url = urls.join(self._folder, name)
        return url if storage.stat(url) else None

    def first(self, names: Sequence[str]) -> str | None:
        """Find which name a file has, of several that it may have. Without the Hub, the cache can show that."""
        try:
            return next(filter(self.locate, names), None)
        except StorageError:
            if self._hub and (name := next(filter(self._hub.cached, names), None)):
                return name
            raise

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
        except RecursionError:
            raise TokenizerError(f"{name} of {self} nests too deeply. Mend it or fetch it again.") from None
        except (ValueError, TypeError) as error:
            raise TokenizerError(
                f"{name} of {self} is not a JSON object ({error}). Mend it or fetch it again."
            ) from None


class _HubModel:
    """One commit of a model on the Hub. A file is absent only where the Hub says so, or has said so to the cache.

    The first answer fixes the commit. Where the Hub gives none, it is the one that the cache has for the revision.
    """

    def __init__(self, repository: str, revision: str, purpose: str) -> None:
        from huggingface_hub import constants

        self._repository, self._revision, self._purpose = repository, revision, purpose
        self._commit = revision if _COMMIT.fullmatch(revision) else None
        self._cache = Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
        self._absent: set[str] = set()
        self._has_failed = False

    def locate(self, name: str) -> str | None:
        if name in self._absent:
            return None
        if self._commit and self.cached(name):
            return self.cached(name)
        try:
            return self._fetch(name)
        except Exception as error:  # The Hub's client raises its HTTP library's errors too.
            raise self._explain(name, error) from None

    def cached(self, name: str) -> str | None:
        commit = self._known_commit()
        if commit is None:
            return None
        path = self._cache / "snapshots" / commit / name
        return str(path) if path.is_file() else None

    def _known_commit(self) -> str | None:
        ref = self._cache / "refs" / self._revision
        return self._commit or (ref.read_text() if ref.is_file() else None)

    def _cache_knows(self, name: str) -> bool:
        """Tell whether the cache has the file, a 404 for it, or a list of the commit's files that lacks it."""
        import huggingface_hub

        commit = self._known_commit()
        if commit is None:
            return False
        if self.cached(name) or (self._cache / ".no_exist" / commit / name).is_file():
            return True
        try:
            listed = huggingface_hub.get_cached_repo_tree(self._repository, revision=commit)
        except huggingface_hub.errors.CachedRepoTreeNotFoundError:
            return False
        return all(file.path != name for file in listed)

    def _fetch(self, name: str) -> str | None:
        """Ask the Hub, and ask again where that may help. If it fails, what the cache knows will do."""
        delays = list(_RETRY_DELAYS)
        while not (self._has_failed and self._cache_knows(name)):
            try:
                return self._download(name) if self._exists(name) else None
            except Exception as error:
                self._has_failed = True
                if self._cache_knows(name):
                    break
                if not (delays and _may_pass(error)):
                    raise
                time.sleep(max(delays.pop(0), _asked_wait(error)))
        self._commit = self._known_commit()
        return self.cached(name)

    def _exists(self, name: str) -> bool:
        from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self._repository, name, revision=self._commit or self._revision)
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        if not name.endswith(".safetensors"):  # A mirror may have to fetch the weights before it answers.
            timeout = min(timeout, _LONGEST_SILENCE)
        try:
            commit = get_hf_file_metadata(url, timeout=timeout).commit_hash
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except errors.HfHubHTTPError as error:
            if _status(error) != 404:
                raise
            self._absent.add(name)
            commit = error.response.headers.get("X-Repo-Commit")
        if self._commit is None and commit and _COMMIT.fullmatch(commit):
            self._commit = commit
        if self._commit:
            self._remember(self._commit)
        return name not in self._absent

    def _remember(self, commit: str) -> None:
        """Note the revision's commit and the 404s in the cache, in the client's layout, for a later job offline."""
        with contextlib.suppress(OSError, StorageError):  # A shared cache may be read-only.
            for name in self._absent:
                marker = self._cache / ".no_exist" / commit / name
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
            if commit != self._revision:
                storage.write(str(self._cache / "refs" / self._revision), commit.encode())

    def _download(self, name: str) -> str:
        from huggingface_hub import hf_hub_download

        return str(hf_hub_download(self._repository, name, revision=self._commit))

    def _explain(self, name: str, error: Exception) -> StorageError:
        from huggingface_hub import constants

        model = self._repository if self._revision == "main" else f"{self._repository}@{self._revision}"
        cause = urls.redact(str(error)).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
        if constants.is_offline_mode():
            cause, remedy = "HF_HUB_OFFLINE is set", "Run the command once without it."
        elif _status(error) in (401, 403, 404):
            remedy = "Check the name. A private or gated model needs a token with access: set HF_TOKEN."
        elif _status(error) == 429:
            remedy = "It limits requests: wait, or set HF_TOKEN for a higher limit, and run the same command again."
        else:
            remedy = "Check the name and the network, then run the same command again."
        commit = self._known_commit()
        if commit is None or not (snapshot := self._cache / "snapshots" / commit).is_dir():
            return StorageError(
                f"No {self._purpose} at {model}: it is not a local path, and the Hugging Face Hub did not give "
                f"its {name} ({cause}). {remedy}"
            )
        return StorageError(
            f"The Hugging Face Hub did not give {name} of {model} ({cause}), and its cache neither has the file "
            f"nor knows that there is none. {remedy} To do with the cached files alone, give their folder in place "
            f"of the id: {snapshot}"
        )


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _may_pass(error: Exception) -> bool:
    """Tell whether to ask again. Where the client raises an error of its own, as when offline, that is final."""
    status = _status(error)
    if status is None:
        return not isinstance(error, OSError | ValueError)
    return (status in (408, 429) or status >= 500) and _asked_wait(error) <= _LONGEST_WAIT


def _asked_wait(error: Exception) -> float:
    """Give the seconds that an answer asks for: in Retry-After, as a number or a date, or in the Hub's RateLimit."""
    headers = getattr(getattr(error, "response", None), "headers", {})
    asked = headers.get("Retry-After", "").strip()
    if asked.isdecimal():
        return int(asked)
    if date := email.utils.parsedate_tz(asked):
        return email.utils.mktime_tz(date) - time.time()
    exhausted = re.search(r"\br=0;\s*t=([0-9]+)", headers.get("RateLimit", ""))
    return int(exhausted[1]) if exhausted else 0
