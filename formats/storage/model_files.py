"""The files of a Hugging Face model or tokenizer, wherever a user keeps them: a folder, a URL or the Hub."""

import contextlib
import json
import os
import re
from typing import Any

from formats import storage
from formats.storage import faults, urls, waiting
from schemas.errors import GaveUpError, NotFoundError, StorageError, TokenizerError

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w./-]+))?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SLOWEST_DOWNLOAD = 20_000  # Bytes a second.
_UNREADABLE_CACHE = OSError, UnicodeDecodeError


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
    def hub_id(self) -> str | None:
        """The model's name on the Hub, if it is there. Once a file was located, this names its very commit."""
        return self._hub.pinned_name if self._hub else None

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
    """One commit of a model on the Hub. Only `huggingface_hub` reads and writes the cache that holds its files.

    The Hub's first answer fixes the commit. If the Hub gives none, it is the cache's commit for the revision. A file is
    absent only if the Hub says so, or if the cache has recorded that.
    """

    def __init__(self, repository: str, revision: str, purpose: str) -> None:
        self._repository, self._revision, self._purpose = repository, revision, purpose
        self._name = repository if revision == "main" else f"{repository}@{revision}"
        self._commit = revision if _COMMIT.fullmatch(revision) else None
        self._located: dict[str, str | None] = {}
        self._is_hub_down = False
        self.assumed_absent: list[str] = []

    @property
    def pinned_name(self) -> str:
        return f"{self._repository}@{self._commit}" if self._commit else self._name

    def locate(self, name: str) -> str | None:
        if name not in self._located:
            self._located[name] = self._locate(name)
        return self._located[name]

    def _locate(self, name: str) -> str | None:
        from huggingface_hub import constants, errors

        try:
            if constants.HF_HUB_OFFLINE:
                self._commit = self._commit or self._cached_commit()
            is_known, path = self._look_in_cache(name)
        except errors.HFValidationError:
            raise self._not_found("no model on the Hub can have that name. Check the name.") from None
        if (path and self._commit) or (is_known and (self._is_hub_down or constants.HF_HUB_OFFLINE)):
            return path
        if constants.HF_HUB_OFFLINE:
            if not self._cached_commit() or self._cached_listing():
                raise self._not_found(f"the Hub's cache lacks its {name}. Run the command once without HF_HUB_OFFLINE.")
            self.assumed_absent.append(name)
            return None
        try:
            return faults.attempt(f"fetch {name} of", f"hf://{self._name}", lambda: self._fetch_or_use_cache(name))
        except (NotFoundError, GaveUpError):
            raise
        except StorageError as error:
            if not self._cached_commit():
                raise StorageError(f"No {self._purpose} at {self._name}: it is not a local path. {error}") from None
            raise StorageError(f"{error} If the cache has all of the model's files, set HF_HUB_OFFLINE=1.") from None

    def _fetch_or_use_cache(self, name: str) -> str | None:
        from huggingface_hub import errors

        try:
            return self._fetch(name)
        except Exception as error:  # The Hub's client raises its HTTP library's errors too.
            is_known, path = self._look_in_cache(name)
            if is_known:
                self._commit, self._is_hub_down = self._commit or self._cached_commit(), True
                return path
            if isinstance(error, errors.RevisionNotFoundError):
                raise self._not_found(f"the Hub has no revision {self._revision} of it. Check the name.") from None
            if (status := faults.status_of(error)) in (401, 403, 404):
                refusal = f"the Hub refuses its {name} ({status}). Check the name. {faults.HUB_ACCESS}"
                raise self._not_found(refusal) from None
            raise

    def _fetch(self, name: str) -> str | None:
        """Ask whether the Hub has the file before downloading it. A download takes minutes to notice a silent Hub."""
        from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

        timeout, revision = waiting.timeout(), self._commit or self._revision
        if name.endswith(".safetensors"):  # A mirror may have to fetch the weights before it answers.
            timeout = max(timeout, constants.HF_HUB_ETAG_TIMEOUT)
        try:
            found = get_hf_file_metadata(hf_hub_url(self._repository, name, revision=revision), timeout=timeout)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except errors.HfHubHTTPError as error:
            if faults.status_of(error) != 404:
                raise
            if not (self._commit and self._look_in_cache(name)[0]):
                with contextlib.suppress(Exception):  # It fails with the same 404, which the client then records.
                    self._download(name, revision, 2 * timeout)
            self._commit = self._commit or error.response.headers.get("X-Repo-Commit")
            return None
        deadline = 2 * timeout + (found.size or 0) / _SLOWEST_DOWNLOAD
        if self._commit is None and self._cached_commit() != found.commit_hash:
            self._download(name, revision, deadline)  # Given a branch or a tag, the client records its commit.
        self._commit = self._commit or found.commit_hash
        return self._download(name, self._commit or revision, deadline)

    def _download(self, name: str, revision: str, deadline: float) -> str:
        """Put a file in the cache. The client's retries cannot be turned off, so what it has retried is final."""
        from huggingface_hub import errors, hf_hub_download

        try:
            return waiting.within(deadline, lambda: str(hf_hub_download(self._repository, name, revision=revision)))
        except (TimeoutError, errors.HfHubHTTPError):  # It does not retry a 5xx of the transfer.
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.filename:
                raise StorageError(
                    f"Cannot keep {name} of {self._name} at {error.filename}: {faults.cause_of(error)}. "
                    "Set HF_HUB_CACHE to a folder that you can write."
                ) from None
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
            failure = cause if isinstance(cause, Exception) else error
            if faults.is_throttling(failure):  # The client gives up sooner than a rate limit ends.
                raise failure from None
            raise faults.explain(f"fetch {name} of", f"hf://{self._name}", failure) from None

    def _look_in_cache(self, name: str) -> tuple[bool, str | None]:
        """Tell whether the cache has the file or knows it to be absent, and give its path."""
        from huggingface_hub import try_to_load_from_cache

        try:
            found = try_to_load_from_cache(self._repository, name, revision=self._commit or self._revision)
        except _UNREADABLE_CACHE:
            return False, None
        if found is not None:  # A path, or the client's mark for a 404.
            return True, found if isinstance(found, str) else None
        listing = self._cached_listing()
        return bool(listing) and name not in listing, None

    def _cached_commit(self) -> str | None:
        """Give the revision's commit according to the cache, if that has any of the commit's files."""
        from huggingface_hub import snapshot_download

        revision = self._commit or self._revision
        try:
            folder = snapshot_download(self._repository, revision=revision, local_files_only=True, allow_patterns=[])
            return os.path.basename(folder) if os.listdir(folder) else None
        except _UNREADABLE_CACHE:
            return None

    def _cached_listing(self) -> list[str]:
        """List the commit's files, which recent clients record when they download a whole model."""
        import huggingface_hub

        if hasattr(huggingface_hub, "get_cached_repo_tree"):
            with contextlib.suppress(huggingface_hub.errors.CachedRepoTreeNotFoundError, *_UNREADABLE_CACHE):
                files = huggingface_hub.get_cached_repo_tree(self._repository, revision=self._commit or self._revision)
                return [file.path for file in files]
        return []

    def _not_found(self, reason: str) -> NotFoundError:
        return NotFoundError(f"No {self._purpose} at {self._name}: it is not a local path, and {reason}")
