"""Stores that never answer, that ask for a pause, or that refuse."""

import email.utils
import itertools
import signal
import threading
import time
from types import SimpleNamespace

import pytest

import tokenmill
from formats import storage
from formats.storage import retries, waiting
from formats.storage.clients import filesystem
from schemas.errors import StorageError
from tests.support.commands import pack, pack_arguments, wait_for
from tests.support.files import TOKENIZER, jsonl, put, stories
from tests.support.forks import fork
from tests.support.reporters import Heard

DATA = jsonl(stories(3))


@pytest.fixture
def store(request):
    """A server, and the `url` of a file on it."""
    if request.param in ("s3", "gcs"):
        url = request.getfixturevalue(request.param) + "/a.jsonl"
        storage.write(url, DATA)
        server = request.getfixturevalue(f"{request.param}_server")
    else:
        server = request.getfixturevalue("hub_here" if request.param == "hub" else "web")
        url = "hf://datasets/org/name/a.jsonl" if request.param == "hub" else f"{server.url}/a.jsonl"
        put(server.folder / "a.jsonl", DATA)
    storage.stat(url)  # The first use of a client may make requests of its own.
    return SimpleNamespace(server=server, url=url)


def on(*stores):
    return pytest.mark.parametrize("store", stores, indirect=True)


@pytest.fixture
def pauses(monkeypatch):
    """The seconds between tries, which are noted and not waited."""
    noted = []
    monkeypatch.setattr(waiting.Wait, "sleep", lambda wait, seconds, cause: noted.append(seconds))
    return noted


def refuse_at_first(server, *refusals):
    waiting_refusals = iter(refusals)
    server.fault = lambda method, path: next(waiting_refusals, None)


@on("s3", "gcs", "web", "hub")
def test_a_silent_store_is_named_and_then_given_up(store, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_STORE_TIMEOUT", "0.25")
    monkeypatch.setattr(waiting, "_FIRST_WORD", 0.0)
    store.server.fault = lambda method, path: "stall"
    pack(store.url, tmp_path / "out").refused(
        f"Still waiting to read {store.url}", "does not answer", "TOKENMILL_STORE_TIMEOUT"
    )


def test_a_reporter_hears_of_a_wait_within_a_task(corpus, s3, s3_server, monkeypatch):
    monkeypatch.setattr(waiting, "_FIRST_WORD", 0.0)
    monkeypatch.setattr(waiting, "_NEXT_WORD", 0.0)
    heard = Heard()

    def hold_a_shard_until_it_is_named(method, path):
        if method == "PUT" and "/shards/" in path:
            wait_for(lambda: any(f"write {s3}/out/shards/" in note for note in heard.of("note")), 10)

    s3_server.fault = hold_a_shard_until_it_is_named
    assert tokenmill.pack(corpus, output=f"{s3}/out", tokenizer=TOKENIZER, reporter=heard).documents == 120


def test_a_write_has_a_deadline_whatever_its_client_does(monkeypatch):
    monkeypatch.setenv("TOKENMILL_STORE_TIMEOUT", "0.01")
    released = threading.Event()
    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.put_file", lambda *_: released.wait(10))
    with pytest.raises(StorageError, match="Cannot write memory://a: the store does not answer"):
        storage.write("memory://a", b"never taken")
    released.set()


@on("s3", "gcs", "web", "hub")
def test_ctrl_c_ends_a_pack_whose_task_waits_for_a_store(store, tmp_path):
    """Only the signal can end it, since the timeout is longer than the test waits."""
    stalled = []

    def stall_once_the_job_is_stored(method, path):
        if any(tmp_path.glob("out/jobs/*.json")):
            stalled.append(path)
            return "stall"
        return None

    store.server.fault = stall_once_the_job_is_stored
    env = getattr(store.server, "env", {}) | {"TOKENMILL_STORE_TIMEOUT": "3600"}
    job = fork("tokenmill", *pack_arguments(store.url, tmp_path / "out"), env=env)
    wait_for(lambda: stalled)
    job.send_signal(signal.SIGINT)
    assert job.finish().refused().code == 130


@on("s3", "web", "hub")
def test_a_busy_store_gets_the_pause_that_it_asks_for(store, pauses):
    """It asks more often than a failing store is tried."""
    asked = range(40, 40 + 2 * len(retries.RETRY_DELAYS))
    for request in (lambda: storage.stat(store.url).size, lambda: len(storage.read(store.url, 0, len(DATA)))):
        pauses.clear()
        refuse_at_first(store.server, *((429, {"Retry-After": seconds}) for seconds in asked))
        assert request() == len(DATA)
        assert pauses == list(asked)


@on("hub")
def test_other_ways_to_ask_for_a_pause(store, pauses):
    in_ten_minutes = email.utils.formatdate(time.time() + 600, usegmt=True)
    headers = [{"RateLimit": '"resolvers";r=0;t=55'}, {"Retry-After": "soon"}, {"Retry-After": in_ten_minutes}]
    refuse_at_first(store.server, *zip(itertools.repeat(429), headers))
    assert storage.read(store.url) == DATA
    assert pauses == [55, 55, pytest.approx(540, abs=60)]


@on("hub")
def test_a_pause_of_hours_is_left_to_the_user(store, pauses):
    store.server.fault = lambda method, path: (429, {"Retry-After": 7200})
    with pytest.raises(StorageError, match="limits the rate.*again in 2.*HF_TOKEN"):
        storage.read(store.url)
    assert pauses == []


@on("s3", "gcs", "web", "hub")
def test_a_403_is_not_tried_again(store, pauses):
    store.server.fault = lambda method, path: (403, {})
    for request in (storage.stat, storage.read):
        with pytest.raises(StorageError, match="HF_TOKEN" if store.url.startswith("hf:") else "permissions"):
            request(store.url)
    assert pauses == []


@on("web")
def test_a_timeout_that_is_no_number_is_refused(store, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_STORE_TIMEOUT", "1min")
    pack(store.url, tmp_path / "out").refused("TOKENMILL_STORE_TIMEOUT cannot be '1min'")


@pytest.mark.parametrize("stop", [None, len(DATA)])
def test_a_read_in_which_the_client_itself_hangs_is_made_again(s3, monkeypatch, stop):
    storage.write(url := f"{s3}/a.jsonl", DATA)
    client, released, hangs = filesystem(url), threading.Event(), [True]
    cat_file = client.cat_file

    def hang_once(*arguments, **options):
        return released.wait(60) if hangs and hangs.pop() else cat_file(*arguments, **options)

    monkeypatch.setattr(client, "cat_file", hang_once)
    monkeypatch.setattr(waiting, "deadline_for", lambda size: 0.2 if hangs else 60)
    assert (storage.read(url, 0, stop), hangs) == (DATA, [])
    released.set()
