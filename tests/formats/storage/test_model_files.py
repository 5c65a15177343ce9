"""A model on the Hub, through the Hub's real client and a small Hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from formats.storage import waiting
from formats.storage.model_files import ModelFiles
from formats.tokenizer.resolve import resolve_tokenizer
from schemas.errors import StorageError
from tests.support.commands import pack
from tests.support.files import TOKENIZER, put, stories

MODEL, COMMIT, LATER_COMMIT = "org/name", "a" * 40, "b" * 40
CONFIG, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
FILES = {"tokenizer.json": TOKENIZER.read_bytes(), CONFIG: b'{"eos_token": "a"}', TEMPLATE: b"{{ messages }}"}


class Handler(BaseHTTPRequestHandler):
    """`server.fault(name)` may give "drop", "stall", or a status with its headers."""

    def serve(self):
        hub = self.server
        *_, revision, name = self.path.partition("?")[0].split("/")
        hub.requests.append(name)
        fault = hub.fault(name)
        if fault == "drop":
            return
        if fault == "stall":
            hub.has_stalled = True
            hub.is_over.wait()
            fault = None
        status, headers, data = (*fault, b"") if fault else self.answer(revision, name)
        self.send_response_only(status)
        for key, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def answer(self, revision, name):
        hub = self.server
        if self.path.startswith("/api/"):
            listing = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in hub.commits[COMMIT]]
            return 200, {}, json.dumps(listing if revision == "tree" else {"id": MODEL, "sha": COMMIT}).encode()
        commit = hub.main if revision == "main" else revision
        if commit not in hub.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if (data := hub.commits[commit].get(name)) is None:
            return 404, {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}, data

    do_GET = do_HEAD = serve  # noqa: N815


@pytest.fixture
def model_hub(tmp_path, monkeypatch, pauses):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.commits, hub.main, hub.is_mirror = {COMMIT: dict(FILES)}, COMMIT, False
        hub.fault, hub.requests = failing(None), []
        hub.has_stalled, hub.is_over = False, threading.Event()
        hub.url, hub.cache = f"http://127.0.0.1:{hub.server_port}", tmp_path / "cache"
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(hub.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # Its thread never ends.
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        earlier_threads = set(threading.enumerate())
        yield hub
        if hub.has_stalled:  # A download that was left behind must end while the client still points here.
            hub.is_over.set()
            for thread in set(threading.enumerate()) - earlier_threads:
                thread.join(2)
        hub.shutdown()


def failing(fault, *names):
    return lambda name: fault if name in names or not names else None


def as_a_folder(files, folder):
    for name, data in files.items():
        put(folder / name, data)
    return resolve_tokenizer(str(folder)).info


@pytest.mark.parametrize("name", [CONFIG, TEMPLATE])
@pytest.mark.parametrize("fault", ["drop", (503, {})])
def test_an_optional_file_that_cannot_be_fetched_is_not_taken_as_absent(model_hub, tmp_path, name, fault):
    model_hub.fault = failing(fault, name)
    with pytest.raises(StorageError, match=f"{name} of hf://{MODEL}.*the same command again"):
        resolve_tokenizer(MODEL)
    model_hub.fault = failing(None)
    assert resolve_tokenizer(MODEL).info == as_a_folder(FILES, tmp_path / "folder")


def test_a_404_means_absent_and_is_remembered_for_when_the_hub_is_down(model_hub, tmp_path, monkeypatch):
    del model_hub.commits[COMMIT][TEMPLATE]
    expected = as_a_folder(model_hub.commits[COMMIT], tmp_path / "folder")
    assert resolve_tokenizer(MODEL).info == expected

    model_hub.fault = failing("drop")
    model_hub.requests.clear()
    assert resolve_tokenizer(MODEL).info == resolve_tokenizer(f"{MODEL}@{COMMIT}").info == expected
    assert model_hub.requests == ["tokenizer.json", TEMPLATE]

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    files = ModelFiles(MODEL, "tokenizer")
    assert (resolve_tokenizer(files).info, files.assumed_absent) == (expected, [])


def test_a_mirrors_bare_404_means_absent_although_the_cache_does_not_record_it(model_hub, tmp_path, monkeypatch):
    model_hub.is_mirror = True
    del model_hub.commits[COMMIT][TEMPLATE]
    expected = as_a_folder(model_hub.commits[COMMIT], tmp_path / "folder")
    assert resolve_tokenizer(MODEL).info == expected

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    files = ModelFiles(MODEL, "tokenizer")
    assert (resolve_tokenizer(files).info, files.assumed_absent) == (expected, [TEMPLATE])


def test_offline_a_cache_that_another_program_filled_serves_with_a_warning(model_hub, tmp_path, monkeypatch):
    for name in ("tokenizer.json", CONFIG):
        huggingface_hub.hf_hub_download(MODEL, name)
    model_hub.fault = failing("drop")
    with pytest.raises(StorageError, match=f"{TEMPLATE}.*HF_HUB_OFFLINE=1"):
        resolve_tokenizer(MODEL)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    result = pack(put(tmp_path / "a.jsonl", stories(2)), tmp_path / "out", tokenizer=MODEL)
    assert f"whether {MODEL} has {TEMPLATE}" in " ".join(result.ok.err.split())
    shutil.rmtree(model_hub.cache)
    with pytest.raises(StorageError, match="not a local path.*once without HF_HUB_OFFLINE"):
        resolve_tokenizer(MODEL)


def test_the_listing_of_a_whole_download_says_what_is_absent_and_what_is_missing(model_hub, monkeypatch):
    huggingface_hub.snapshot_download(MODEL, endpoint=model_hub.url, allow_patterns="tokenizer.json")
    model_hub.fault = failing("drop")
    assert ModelFiles(MODEL, "tokenizer").read("added_tokens.json") is None
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StorageError, match=f"cache lacks its {CONFIG}"):
        resolve_tokenizer(MODEL)


def test_all_files_come_from_one_commit_and_a_later_job_sees_the_next(model_hub):
    files = ModelFiles(MODEL, "tokenizer")
    assert files.read("tokenizer.json") == FILES["tokenizer.json"]
    model_hub.commits[LATER_COMMIT], model_hub.main = {CONFIG: b"{}"}, LATER_COMMIT
    assert files.read(CONFIG) == FILES[CONFIG]
    assert ModelFiles(MODEL, "tokenizer").read(CONFIG) == b"{}"
    model_hub.fault = failing("drop")
    assert ModelFiles(MODEL, "tokenizer").read(CONFIG) == b"{}"


def test_a_job_that_began_on_the_cache_keeps_its_commit_when_the_hub_returns(model_hub):
    assert ModelFiles(MODEL, "tokenizer").read("tokenizer.json")
    model_hub.commits[LATER_COMMIT], model_hub.main = {CONFIG: b"{}"}, LATER_COMMIT
    model_hub.fault = failing("drop", "tokenizer.json")
    files = ModelFiles(MODEL, "tokenizer")
    assert [files.read(name) for name in FILES] == list(FILES.values())


def test_a_cached_model_costs_one_request_and_none_if_its_commit_is_pinned(model_hub):
    resolve_tokenizer(MODEL)
    model_hub.requests.clear()
    assert resolve_tokenizer(MODEL).info == resolve_tokenizer(f"{MODEL}@{COMMIT}").info
    assert model_hub.requests == ["tokenizer.json"]


@pytest.mark.parametrize(
    ("status", "code"), [(401, "RepoNotFound"), (404, "RepoNotFound"), (403, "GatedRepo"), (403, "")]
)
def test_a_private_or_gated_model_is_asked_for_once_and_gets_a_word_of_the_token(model_hub, status, code):
    model_hub.fault = failing((status, {"X-Error-Code": code}))
    with pytest.raises(StorageError, match=f"No tokenizer at {MODEL}.*{status}.*HF_TOKEN"):
        resolve_tokenizer(MODEL)
    assert len(model_hub.requests) == 1


@pytest.mark.parametrize(("spec", "words"), [(f"{MODEL}@v9", "no revision v9"), ("a--b", "can have that name")])
def test_a_wrong_name(model_hub, spec, words):
    with pytest.raises(StorageError, match=f"not a local path.*{words}"):
        resolve_tokenizer(spec)


def test_a_429_is_waited_out_as_told(model_hub, pauses):
    model_hub.fault = lambda name: (429, {"Retry-After": 40}) if len(model_hub.requests) == 1 else None
    assert ModelFiles(MODEL, "tokenizer").read(CONFIG) == FILES[CONFIG]
    assert list(map(int, pauses)) == [40]


@pytest.mark.parametrize(
    ("answered", "fault", "requests", "our_retries"),
    [(0, (500, {}), 5, 4), (1, (500, {}), 1 + 7, 0), (2, "drop", 2 + 6, 0)],
    ids=["asking for the file", "the download's HEAD", "the transfer"],
)
def test_either_we_retry_a_request_or_the_client_does(
    model_hub, pauses, monkeypatch, answered, fault, requests, our_retries
):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client's delays.
    model_hub.fault = lambda name: fault if len(model_hub.requests) > answered else None
    with pytest.raises(StorageError, match=f"{CONFIG}.*the same command again"):
        ModelFiles(MODEL, "tokenizer").read(CONFIG)
    assert (len(model_hub.requests), len(pauses)) == (requests, our_retries)


def test_we_retry_a_transfers_500_since_the_client_does_not(model_hub, pauses):
    model_hub.fault = lambda name: (500, {}) if len(model_hub.requests) == 3 else None
    assert ModelFiles(MODEL, "tokenizer").read(CONFIG) == FILES[CONFIG]
    assert len(pauses) == 1


@pytest.mark.parametrize("answered", [0, 1, 2])
def test_a_hub_that_falls_silent_at_any_request_times_out(model_hub, monkeypatch, answered):
    monkeypatch.setenv(waiting.TIMEOUT_VARIABLE, "0.1")
    model_hub.fault = lambda name: "stall" if len(model_hub.requests) > answered else None
    with pytest.raises(StorageError, match=f"{CONFIG}.*does not answer"):
        ModelFiles(MODEL, "tokenizer").read(CONFIG)


def test_a_cache_that_cannot_be_written_is_named(model_hub):
    put(model_hub.cache, b"a file")
    with pytest.raises(StorageError, match=f"{model_hub.cache}.*HF_HUB_CACHE"):
        resolve_tokenizer(MODEL)
