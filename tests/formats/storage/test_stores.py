"""S3, GCS, HTTP and the Hub, through their real clients."""

import gzip
import itertools
import os
import pickle
import shutil

import pyarrow
import pyarrow.parquet
import pytest

from formats import storage
from formats.storage import urls
from tests.support.commands import pack, tokenmill
from tests.support.files import STORIES, documents_of, expected_ids, jsonl, put, stories
from tokenmill import open_dataset

FLAGS = ("--task-size", "8kB")
NAMES = ["a b.jsonl", "sub/b.json.gz", "sub/c.parquet"]

pytestmark = pytest.mark.usefixtures("pauses")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("stores"), stories(150)
    put(folder / "in" / NAMES[0], texts[:50])
    put(folder / "in" / NAMES[1], gzip.compress(jsonl(texts[50:100])))
    pyarrow.parquet.write_table(pyarrow.table({"text": texts[100:]}), folder / "in" / NAMES[2], row_group_size=10)
    return folder / "in", folder / "out", pack(folder / "in", folder / "out", *FLAGS).json


def upload(folder, url):
    for name in NAMES:
        storage.write(f"{url}/{name}", (folder / name).read_bytes())
    return url


@pytest.mark.parametrize("store", ["s3", pytest.param("gcs", marks=pytest.mark.slow)])
def test_an_object_store_holds_inputs_and_datasets(corpus, store, request):
    root = request.getfixturevalue(store)
    source, out = upload(corpus[0], f"{root}/in"), f"{root}/out"
    assert pack(source, out, *FLAGS).json == corpus[2]
    assert documents_of(out) == expected_ids(stories(150))
    assert open_dataset(out).origin(149) == (NAMES[2], 50)
    storage.write(f"{source}/z.jsonl", jsonl(stories(5)))
    assert pack(f"{source}/**/*.*", out, *FLAGS).json["tasks"] == {"run": 1, "reused": corpus[2]["tasks"]["run"]}
    assert "1 retired" in tokenmill("gc", out, "--keep", 1).ok.out
    assert tokenmill("verify", out).ok
    tokenmill("inspect", f"{out}#{corpus[2]['id']}").refused("has no version")
    tokenmill("inspect", source).refused("tokenmill pack")
    assert not any(b"test-secret-value" in storage.read(file.url) for file in storage.walk(out))


@pytest.mark.slow
def test_a_store_that_fails_now_and_then_changes_nothing(corpus, s3, s3_server):
    source, turns = upload(corpus[0], f"{s3}/in"), itertools.count()
    s3_server.fault = lambda method, path: {5: "error", 17: "drop"}.get(next(turns) % 31)
    assert pack(source, f"{s3}/out", *FLAGS).json["id"] == corpus[2]["id"]
    assert next(turns) > 62


def test_a_store_that_stays_down_commits_nothing_and_a_rerun_resumes(corpus, s3, s3_server):
    s3_server.fault = lambda method, path: "error" if method == "PUT" and "/tables/" in path else None
    pack(corpus[0], f"{s3}/out", *FLAGS).refused("Cannot write", "run the same command again")
    tokenmill("inspect", f"{s3}/out").refused("never finished")
    s3_server.fault = lambda method, path: None
    found = pack(corpus[0], f"{s3}/out", *FLAGS).json
    assert (found["id"], found["tasks"]["run"]) == (corpus[2]["id"], 0)


@pytest.mark.parametrize("prefix", ["", "/no-ranges"])
def test_http_serves_inputs_and_datasets_without_a_listing(corpus, web, tmp_path, prefix):
    shutil.copytree(corpus[0].parent, web.folder)
    turns = itertools.count()
    web.fault = lambda method, path: {2: "error", 5: "drop"}.get(next(turns) % 7)
    assert pack([f"{web.url}{prefix}/in/{name}" for name in NAMES], tmp_path / "out", *FLAGS, "--workers", 1).ok
    assert (
        documents_of(tmp_path / "out")
        == documents_of(f"{web.url}{prefix}/out#{corpus[2]['id']}")
        == documents_of(corpus[1])
    )
    assert all(
        (web.folder / path.removeprefix(prefix)[1:].replace("%20", " ")).is_file() for _, path, _ in web.requests
    )
    tokenmill("inspect", f"{web.url}/in/{NAMES[0]}").refused("raw JSONL")
    pack(corpus[0], f"{web.url}/new").refused("read-only")


def test_credentials_in_a_url_reach_the_server_and_nothing_else(corpus, web, tmp_path):
    put(web.folder / "a.jsonl", stories(3))
    url = web.url.replace("://", "://user:hunter2@") + "/{}.jsonl?X-Amz-Signature=hunter3"
    results = [
        pack(url.format("a"), tmp_path / "out").ok,
        pack(url.format("missing"), tmp_path / "other").refused("missing.jsonl"),
    ]
    web.fault = lambda method, path: "error"
    results.append(pack(url.format("a"), tmp_path / "other").refused("500"))
    assert all("hunter3" in path and headers["Authorization"] for _, path, headers in web.requests)
    assert not any("hunter" in result.out + result.err for result in results)
    assert not any(b"hunter" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    pack(url.format("a"), tmp_path / "out", "--", "--runner=dask", "--dask_client_address=127.0.0.1:9").refused(
        "holds credentials"
    )


@pytest.mark.slow
def test_hundreds_of_presigned_urls_reach_the_workers(web, tmp_path):
    """Together they are far more than an environment variable can hold. The large file calls for worker processes."""
    put(web.folder / "large.jsonl", STORIES.read_bytes() * 25)
    names = ["large", *(put(web.folder / f"{number}.jsonl", [f"text {number}"]).stem for number in range(150))]
    signed = [f"{web.url}/{name}.jsonl?X-Amz-Signature={name}-{'s' * 1500}" for name in names]
    web.fault = lambda method, path: None if f"Signature={path[1:].partition('.')[0]}-" in path else "error"
    assert pack(signed, tmp_path / "out", "--workers", 1).json["documents"] == 25_150
    assert not any("Signature" in value for value in os.environ.values())


def test_credentials_follow_a_pickled_dataset(corpus, web, monkeypatch):
    shutil.copytree(corpus[0].parent, web.folder)
    web.fault = lambda method, path: None if "sig=secret" in path else "error"
    pickled = pickle.dumps(open_dataset(f"{web.url}/out?sig=secret"))
    monkeypatch.setattr(urls, "_credentials", {})
    assert pickle.loads(pickled)[0].tolist() == expected_ids(stories(1))[0]


@pytest.mark.slow
def test_credentials_follow_a_job_on_beams_local_processes(corpus, web, tmp_path):
    shutil.copytree(corpus[0].parent, web.folder)
    web.fault = lambda method, path: None if "sig=secret" in path else "error"
    beam = ("--", "--direct_num_workers=1", "--direct_running_mode=multi_processing")
    assert pack(f"{web.url}/in/{NAMES[1]}?sig=secret", tmp_path / "out", *beam).json["documents"] == 50


def test_the_hub_serves_inputs_and_datasets(corpus, hub_here, tmp_path):
    shutil.copytree(corpus[0].parent, hub_here.folder)
    assert pack("hf://datasets/org/name/in", tmp_path / "out", *FLAGS).json["id"] == corpus[2]["id"]
    hub_here.requests.clear()
    assert tokenmill("verify", "hf://datasets/org/name/out").ok
    assert [path for _, path, _ in hub_here.requests if "/tree/" in path] == []


def test_locations_that_cannot_be_used(corpus, s3, tmp_path):
    pack(corpus[0], "s3://no-such-bucket/out").refused("no such file, folder or bucket")
    pack(corpus[0], "nonsense://a/b").refused("scheme")
    pack(corpus[0], put(tmp_path / "a-file", b"")).refused("a-file", "Check the location")
