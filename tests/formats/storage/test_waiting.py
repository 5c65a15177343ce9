"""Stores that never answer, that ask for a pause, or that refuse."""

import email.utils
import functools
import itertools
import json
import re
import signal
import threading
import time
from types import SimpleNamespace

import pytest

import tokenmill
from formats import storage
from formats.storage import faults, waiting
from formats.storage.object_store import filesystem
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
    # The first use of a client may make requests of its own. A `stat` on GCS would leave one in flight.
    storage.read(url, 0, 1)
    return SimpleNamespace(server=server, url=url)


def on(*stores):
    return pytest.mark.parametrize("store", stores, indirect=True)


def refuse_at_first(server, *refusals):
    waiting_refusals = iter(refusals)
    server.fault = lambda method, path: next(waiting_refusals, None)


@on("s3", "gcs", "web", "hub")
def test_a_silent_store_is_named_and_then_given_up(store, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_STORE_TIMEOUT", "0.15")
    monkeypatch.setattr(waiting, "_FIRST_NOTE", 0.0)
    store.server.fault = lambda method, path: "stall"
    pack(store.url, tmp_path / "out").refused(
        f"Still waiting to read {store.url}", "does not answer", "TOKENMILL_STORE_TIMEOUT"
    )


def test_a_reporter_hears_of_a_wait_within_a_task(corpus, s3, s3_server, monkeypatch):
    monkeypatch.setattr(waiting, "_FIRST_NOTE", 0.0)
    monkeypatch.setattr(waiting, "_NOTE_INTERVAL", 0.0)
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


@on("web", *(pytest.param(store, marks=pytest.mark.slow) for store in ("s3", "gcs", "hub")))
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


@on("s3", "gcs", "web", "hub")
@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_store_gets_the_pause_that_it_asks_for(store, pauses, status):
    """It asks more often than a failing store is tried."""
    asked = range(40, 40 + 2 * len(faults.RETRY_DELAYS))

    def refuse(method, path):
        return (status, {"Retry-After": asked[len(pauses)]}) if len(pauses) < len(asked) else None

    for request in (lambda: storage.stat(store.url).size, lambda: len(storage.read(store.url, 0, len(DATA)))):
        pauses.clear()
        store.server.fault = refuse
        assert request() == len(DATA)
        assert list(map(int, pauses)) == list(asked)


@pytest.mark.parametrize(
    ("store", "refusal"),
    [("s3", "slow down"), ("web", "slow down"), ("gcs", (429, {})), ("gcs", (503, {})), ("web", (429, {}))],
    indirect=["store"],
)
def test_throttling_is_outwaited_in_every_kind_of_request(store, refusal, pauses):
    url, folder = store.url, store.url.rpartition("/")[0]
    requests = [
        lambda: storage.stat(url).size == len(DATA),
        lambda: storage.read(url) == DATA,
        lambda: storage.reader(url, len(DATA)).read() == DATA,
    ]
    if not url.startswith("http"):
        requests += [
            lambda: [file.url for file in storage.walk(folder)] == [url],
            lambda: [file.url for file in storage.files_in(folder)] == [url],
            lambda: storage.write(url, b"new") or storage.read(url) == b"new",
            lambda: storage.replace_if(url, b"newer", b"new".__eq__) or storage.read(url) == b"newer",
            lambda: storage.delete(url) or storage.stat(url) is None,
        ]
    store.server.fault = lambda method, path: refusal if len(pauses) < 8 else None
    first_pauses = set()
    for request in requests:
        pauses.clear()
        assert request()
        assert len(pauses) == 8
        assert pauses[0] <= 1.5 < pauses[-1] <= 90
        first_pauses.add(pauses[0])
    assert len(first_pauses) == len(requests)


@on("s3", "web")
def test_throttling_without_end_is_named(store, pauses):
    store.server.fault = lambda method, path: "slow down"
    with pytest.raises(StorageError, match=r"limits the rate of requests \(503\).*again later"):
        storage.read(store.url)
    assert 800 < sum(pauses) <= 900


@on("s3", "gcs", "web", "hub")
def test_a_failing_request_is_sent_five_times_so_no_client_retries_it_too(store, pauses, monkeypatch):
    url, folder = store.url, store.url.rpartition("/")[0]
    if url.startswith("s3:"):  # A new client, which the environment asks to retry.
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
        filesystem(url).clear_instance_cache()
    requests = [lambda: storage.read(url, 0, 10), lambda: storage.reader(url, len(DATA)).read()]
    if not url.startswith("gs:"):  # gcsfs asks for an object and for a folder at once.
        requests += [lambda: storage.stat(url)]
    if not url.startswith("http"):
        requests += [lambda: storage.files_in(folder)]
    if url.startswith(("s3:", "gs:")):
        requests += [lambda: storage.write(url, b"new"), lambda: storage.delete(url)]
    store.server.fault = lambda method, path: "error"
    for request in requests:
        pauses.clear()
        store.server.requests.clear()
        with pytest.raises(StorageError, match="Check the store"):
            request()
        assert (len(store.server.requests), len(pauses)) == (5, 4)


@on("s3", "gcs", "web", "hub")
def test_a_read_whose_body_is_cut_off_is_sent_five_times(store, pauses):
    store.server.fault = lambda method, path: "drop"
    store.server.requests.clear()
    with pytest.raises(StorageError, match="Check the store"):
        storage.read(store.url, 0, len(DATA))
    assert (len(store.server.requests), len(pauses)) == (5, 4)


@on("gcs")
def test_a_token_that_has_just_expired_is_tried_again(store, pauses, monkeypatch):
    answer, refusal = store.server.answer, (401, {}, b'{"error": {"message": "Invalid Credentials"}}')
    monkeypatch.setattr(store.server, "answer", lambda *request: answer(*request) if pauses else refusal)
    assert (storage.read(store.url), len(pauses)) == (DATA, 1)


@on("hub")
def test_the_hubs_listing_waits_at_the_page_that_is_throttled(store, pauses, monkeypatch):
    put(store.server.folder / "b.jsonl", DATA)
    answer = store.server.answer

    def in_two_pages(request, body):
        status, headers, data = answer(request, body)
        first, second = json.loads(data)
        if "cursor" in request.path:
            return status, headers, json.dumps([second]).encode()
        link = {"Link": f'<{store.server.url}{request.path}&cursor=2>; rel="next"'}
        return status, headers | link, json.dumps([first]).encode()

    monkeypatch.setattr(store.server, "answer", in_two_pages)
    store.server.fault = lambda method, path: (429, {"Retry-After": 200}) if "cursor" in path and not pauses else None
    store.server.requests.clear()
    assert [file.size for file in storage.walk(store.url.rpartition("/")[0])] == [len(DATA)] * 2
    assert ["cursor" in path for _, path, _ in store.server.requests] == [False, True, True]
    assert list(map(int, pauses)) == [200]


@on("web")
@pytest.mark.parametrize(("status", "tries"), [(500, 5), (503, 29)])
def test_a_503_that_gives_no_cause_is_tried_for_longer_than_other_faults(store, pauses, status, tries):
    store.server.fault = lambda method, path: (status, {})
    with pytest.raises(StorageError, match=f"{status}.*Check the store"):
        storage.read(store.url)
    assert len(set(pauses)) == tries - 1


@on("s3", "gcs")
def test_a_throttled_part_or_page_is_repeated_alone(store, pauses, monkeypatch):
    """Parts and pages are made small, and the first that continues an upload or a listing is refused."""
    client, folder, data = filesystem(store.url), store.url.rpartition("/")[0], bytes(range(256)) * 41_000
    is_s3 = store.url.startswith("s3:")
    if is_s3:
        monkeypatch.setattr(client, "put_file", functools.partial(client.put_file, chunksize=5 << 20))
    refusals = []
    store.server.fault = lambda method, path: (
        refusals.pop() if refusals and re.search("partNumber=2|upload_id|continuation-token", path) else None
    )
    refusals += [*["slow down"] * 4, "error"] if is_s3 else [(429, {}), "error"]
    storage.write(f"{folder}/large", data)
    assert (storage.read(f"{folder}/large"), refusals, pauses) == (data, [], [])
    if is_s3:  # The emulator of GCS lists all in one page.
        answer = store.server.answer

        def in_pages_of_one(request, body):
            request.path += "&max-keys=1"
            return answer(request, body)

        monkeypatch.setattr(store.server, "answer", in_pages_of_one)
        refusals += ["slow down"] * 4
        assert (len(storage.walk(folder)), refusals, pauses) == (2, [], [])


@on("hub")
def test_other_ways_to_ask_for_a_pause(store, pauses):
    in_ten_minutes = email.utils.formatdate(time.time() + 600, usegmt=True)
    headers = [{"RateLimit": '"resolvers";r=0;t=55'}, {"Retry-After": "soon"}, {"Retry-After": in_ten_minutes}]
    refuse_at_first(store.server, *zip(itertools.repeat(429), headers))
    assert storage.read(store.url) == DATA
    assert pauses == [pytest.approx(55.5, abs=0.5), pytest.approx(55.5, abs=28.5), pytest.approx(541, abs=60)]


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
