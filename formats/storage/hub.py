"""`hf://datasets/`: the Hub's file system, but read by plain HTTP, since it lists a folder to open a file."""

from typing import IO

from formats.storage import object_store, web

PREFIX = "hf://datasets/"

stat = object_store.stat
walk = object_store.walk
put = object_store.put
delete = object_store.delete


def read(url: str, start: int, stop: int | None) -> bytes:
    return web.read(url, start, stop, _resolve)


def open_file(url: str, size: int, buffered: bool) -> IO[bytes]:
    return web.open_file(url, size, buffered, _resolve)


def _resolve(url: str) -> tuple[str, dict[str, str]]:
    from huggingface_hub import hf_hub_url, utils

    found = object_store.filesystem(url).resolve_path(url.removeprefix("hf://"))
    address = hf_hub_url(found.repo_id, found.path_in_repo, repo_type=found.repo_type, revision=found.revision)
    return address, utils.build_hf_headers()  # type: ignore[attr-defined]
