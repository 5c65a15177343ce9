"""The files of a Hugging Face model or tokenizer, wherever a user keeps them: a folder, a URL or the Hub."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from formats import storage
from formats.storage import faults, urls, waiting
from schemas.errors import GaveUpError, NotFoundError, StorageError, TokenizerError

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w./-]+))?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SLOWEST_DOWNLOAD = 20_000  # Bytes a second.


class ModelFiles:
    """`file` is set where the user named one file; its folder's other files can still be read."""

    def __init__(self, spec: str, purpose: str) -> None:
        url = urls.normalize(spec)
        found = storage.stat(url)
        self._shown = spec if urls.is_local(url) else url
        self._url = self._folder = url
        self.file: str | None = None
        hub_id = None if found or urls.scheme(spec) else _HUB_ID.fullmatch(spec)
        if found and not found.is_folder:
            self._folder, self.file = urls.parent(url), urls.base_name(url)
        elif not (found or urls.is_http(url)) and (not hub_id or spec.endswith((".json", ".model", ".tiktoken"))):
            raise NotFoundError(f"No {purpose} at {self}: no such file or folder. Check the path, or give a Hub id.")
        self._hub = _HubModel(hub_id[1], hub_id[2] or "main", purpose) if hub_id else None

    def __str__(self) -> str:
        return self._shown

    @property
    def assumed_absent(self) -> list[str]:
        """The files asked for so far that the Hub may have, and that count as absent because HF_HUB_OFFLINE is set."""
        return self._hub.assumed_absent if self._hub else []

    def locate(self, name: str) -> str | None:
        """Find where the file can be read, or return None. A Hub file is downloaded into the Hub's cache first."""
        if self._hub:
            return self._hub.locate(name)
        url = self._url if name == self.file else urls.join(self._folder, name)  # A query may choose the file.
        return url if storage.stat(url) else None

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
        self._repository, self._revision, self._purpose = repository, revision, purpose
        self._name = repository if revision == "main" else f"{repository}@{revision}"
        self._cache = _HubCache(repository, revision)
        self._commit = revision if _COMMIT.fullmatch(revision) else None
        self._absent: set[str] = set()
        self._is_hub_down = False
        self.assumed_absent: list[str] = []

    def locate(self, name: str) -> str | None:
        from huggingface_hub import constants

        if name in self._absent:
            return None
        if constants.HF_HUB_OFFLINE:
            return self._locate_offline(name)
        if self._commit and self._cache.path(name):
            return self._cache.path(name)
        if self._is_hub_down and self._cache.knows(name):
            return self._cache.path(name)
        try:
            return faults.attempt(f"fetch {name} of", f"hf://{self._name}", lambda: self._fetch_or_recall(name))
        except (NotFoundError, GaveUpError):
            raise
        except StorageError as error:
            if not self._cache.has_files():
                raise StorageError(f"No {self._purpose} at {self._name}: it is not a local path. {error}") from None
            raise StorageError(f"{error} If the cache has all of the model's files, set HF_HUB_OFFLINE=1.") from None

    def _locate_offline(self, name: str) -> str | None:
        """Take the cache for all that there is of the model, as the user has asked, unless it is known to be not."""
        if self._cache.knows(name):
            return self._cache.path(name)
        if not self._cache.has_files() or self._cache.listing():
            raise self._not_found(f"the Hub's cache lacks its {name}. Run the command once without HF_HUB_OFFLINE.")
        self._absent.add(name)
        self.assumed_absent.append(name)
        return None

    def _fetch_or_recall(self, name: str) -> str | None:
        """Try the Hub once. If that fails, what the cache knows will do."""
        from huggingface_hub import errors

        try:
            return self._fetch(name)
        except Exception as error:  # The Hub's client raises its HTTP library's errors too.
            if self._cache.knows(name):
                self._commit, self._is_hub_down = self._cache.commit, True
                return self._cache.path(name)
            if isinstance(error, errors.RevisionNotFoundError):
                raise self._not_found(f"the Hub has no revision {self._revision} of it. Check the name.") from None
            if isinstance(error, errors.HFValidationError):
                raise self._not_found("no model on the Hub can have that name. Check the name.") from None
            if isinstance(error, OSError) and error.filename:
                raise StorageError(
                    f"Cannot keep {name} of {self._name} at {error.filename}: {faults.cause_of(error)}. "
                    "Set HF_HUB_CACHE to a folder that you can write."
                ) from None
            if (status := faults.status_of(error)) in (401, 403, 404):
                refusal = f"the Hub refuses its {name} ({status}). Check the name. {faults.HUB_ACCESS}"
                raise self._not_found(refusal) from None
            raise

    def _fetch(self, name: str) -> str | None:
        """Ask for the file first. The client's download would take minutes to give up on a Hub that is silent."""
        from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

        timeout = waiting.timeout()
        if name.endswith(".safetensors"):  # A mirror may have to fetch the weights before it answers.
            timeout = max(timeout, constants.HF_HUB_ETAG_TIMEOUT)
        url = hf_hub_url(self._repository, name, revision=self._commit or self._revision)
        try:
            found = get_hf_file_metadata(url, timeout=timeout)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except errors.HfHubHTTPError as error:
            if faults.status_of(error) != 404:
                raise
            self._absent.add(name)
            self._settle(error.response.headers.get("X-Repo-Commit"))
            return None
        deadline = 2 * timeout + (found.size or 0) / _SLOWEST_DOWNLOAD
        path = waiting.within(deadline, lambda: self._download(name, self._commit or found.commit_hash))
        self._settle(found.commit_hash)
        return path

    def _download(self, name: str, commit: str | None) -> str:
        from huggingface_hub import errors, hf_hub_download

        try:
            return str(hf_hub_download(self._repository, name, revision=commit or self._revision))
        except errors.LocalEntryNotFoundError as error:  # The client's wrapping for a request that failed.
            raise error.__cause__ or error from None

    def _settle(self, commit: str | None) -> None:
        """Keep to the first commit that the Hub names, and note what it has said for a later job without it."""
        if self._commit is None and commit and _COMMIT.fullmatch(commit):
            self._commit = commit
        if self._commit:
            self._cache.record(self._commit, self._absent)

    def _not_found(self, reason: str) -> NotFoundError:
        return NotFoundError(f"No {self._purpose} at {self._name}: it is not a local path, and {reason}")


class _HubCache:
    """What the cache of the Hub's client holds of one revision. `commit` is None where it has never seen that."""

    def __init__(self, repository: str, revision: str) -> None:
        from huggingface_hub import constants

        self._repository = repository
        self._folder = Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
        self._ref = None if _COMMIT.fullmatch(revision) else self._folder / "refs" / revision
        self.commit = None if self._ref else revision
        if self._ref:
            with contextlib.suppress(OSError, UnicodeDecodeError):
                self.commit = self._ref.read_text().strip()

    def has_files(self) -> bool:
        return any(self._folder.glob(f"snapshots/{self.commit}/*")) if self.commit else False

    def path(self, name: str) -> str | None:
        path = self._folder / f"snapshots/{self.commit}/{name}"
        return str(path) if self.commit and path.is_file() else None

    def knows(self, name: str) -> bool:
        """Tell whether it has the file, a 404 for it, or a list of the commit's files that lacks it."""
        if self.path(name) or self._marker(name).is_file():
            return True
        listing = self.listing()
        return bool(listing) and name not in listing

    def listing(self) -> list[str]:
        """List the commit's files, where a recent client has noted them in downloading the whole model."""
        import huggingface_hub

        if self.commit is None or not hasattr(huggingface_hub, "get_cached_repo_tree"):
            return []
        try:
            return [file.path for file in huggingface_hub.get_cached_repo_tree(self._repository, revision=self.commit)]
        except huggingface_hub.errors.CachedRepoTreeNotFoundError:
            return []

    def record(self, commit: str, absent: set[str]) -> None:
        """Note the revision's commit and the files that it lacks, as the client would."""
        has_moved, self.commit = commit != self.commit, commit
        with contextlib.suppress(OSError, StorageError):  # A shared cache may be read-only.
            for marker in map(self._marker, absent):
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
            if self._ref and has_moved:
                storage.write(str(self._ref), commit.encode())

    def _marker(self, name: str) -> Path:
        return self._folder / f".no_exist/{self.commit}/{name}"
