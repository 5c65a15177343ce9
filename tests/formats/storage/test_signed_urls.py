"""URLs whose query is a secret: what is sent, and which of them are one file."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from formats import storage
from formats.storage import urls
from formats.tokenizer.resolve import resolve_tokenizer
from schemas.errors import StorageError
from tests.support.commands import pack
from tests.support.files import TOKENIZER, documents_of, expected_ids, jsonl

SAME_TIME = {"ETag": '"5f3a-1c"', "Last-Modified": "Mon, 05 Oct 2026 10:00:00 GMT"}
PARTS = st.sampled_from([*"aZ0-._~!$&'()*+,;=:@|[]{}^", "%2F", "%2f", "%2B", "%3D", "%3A", "%7E", "%41", "%20", "%25"])
TEXTS = st.lists(PARTS, min_size=1, max_size=12).map("".join)


@pytest.fixture(autouse=True)
def _no_known_credentials(monkeypatch):
    monkeypatch.setattr(urls, "_credentials", {})


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(name=TEXTS, signature=TEXTS, ending=st.sampled_from(["", "/"]), is_absolute=st.booleans())
def test_the_bytes_given_are_the_bytes_sent_and_so_are_a_redirects(gateway, name, signature, ending, is_absolute):
    first, second = (f"/{folder}/x{name}{ending}?sig={signature}&empty=" for folder in ("first", "second"))
    gateway.files = {first: gateway.url * is_absolute + second, second: b"content"}
    gateway.requests.clear()
    assert storage.read(urls.normalize(gateway.url + first)) == b"content"
    assert [path for _, path, _ in gateway.requests] == [first, second]


def test_what_no_request_can_hold_is_quoted(gateway):
    gateway.files = {
        "/%D0%B4%20a/100%25.jsonl?sig=a%20b%2F": "/caf\xc3\xa9 b?sig=%2F",  # UTF-8, as a server writes it.
        "/caf%C3%A9%20b?sig=%2F": b"content",
    }
    assert storage.read(urls.normalize(f"{gateway.url}/\u0434 a/100%.jsonl?sig=a b%2F")) == b"content"


def test_no_part_of_a_query_reaches_a_message(gateway, pauses):
    gateway.fault = lambda method, path: "error"
    with pytest.raises(StorageError, match="500") as raised:
        storage.read(urls.normalize(f"{gateway.url}/it's?key=hunter'hunter\"hunter hunter"))
    assert "hunter" not in str(raised.value)


def read_apart(locations):
    replacements = storage.tell_apart(locations)
    public = [urls.normalize(replacements.get(location, location)) for location in locations]
    return public, list(map(storage.read, public))


@pytest.mark.parametrize("path", ["/", "/get", "/a/b.csv.gz"])
@pytest.mark.parametrize("query", ["key={}", "X-Amz-Signature={}", "part={}&token=hunter", "author={}"])
def test_files_are_told_apart_by_content_whatever_their_size_and_headers(gateway, monkeypatch, path, query):
    monkeypatch.setattr(storage, "_COMPARED_FIRST", 4)
    contents = {"hunter1": b"same, a", "hunter2": b"same, b", "hunter3": b"other c", "hunter4": b"same, a"}
    gateway.files = {f"{path}?{query.format(key)}": data for key, data in contents.items()} | {path: b"bare"}
    gateway.headers = SAME_TIME
    locations = [gateway.url + target for target in gateway.files]
    public, read = read_apart(locations)
    assert read == list(gateway.files.values())
    assert (len(set(public)), public[0]) == (4, public[3])
    assert "hunter" not in str(public)
    assert all(map(urls.holds_credentials, public))
    assert set(map(urls.base_name, public)) == {urls.base_name(urls.normalize(locations[0]))}
    assert read_apart(locations[2::-1])[0] == public[2::-1]


def test_urls_that_cannot_be_confused_cost_no_request(gateway):
    targets = ["/a?key=1", "/a?key=1", "/b?key=2", "/a?page=1", "/a?page=2"]
    assert storage.tell_apart([gateway.url + target for target in targets] + ["s3://bucket/a", "a"]) == {}
    assert gateway.requests == []


def test_a_public_query_gets_no_other_urls_secret(gateway):
    gateway.files = {"/get?key=1": b"one", "/get?page=2": b"two"}
    assert read_apart([gateway.url + target for target in gateway.files])[1] == [b"one", b"two"]


def test_the_url_that_fails_is_named_by_its_place(gateway):
    gateway.files = {"/get?key=hunter1": b"one"}
    with pytest.raises(StorageError, match="/get .number 2 of the 2 URLs") as raised:
        storage.tell_apart([f"{gateway.url}/get?key=hunter{number}" for number in (1, 2)])
    assert "hunter" not in str(raised.value)


def test_a_task_is_reused_for_a_new_signature_and_not_for_another_file(gateway, tmp_path):
    gateway.headers = SAME_TIME
    gateway.files = {"/get?key=1": jsonl(["one"]), "/get?key=2": jsonl(["one"]), "/get?key=3": jsonl(["two"])}
    results = [pack(gateway.url + target, tmp_path, "--overwrite").json for target in gateway.files]
    assert [result["tasks"]["run"] for result in results] == [1, 0, 1]
    assert documents_of(tmp_path) == expected_ids(["two"])


def test_a_tokenizer_is_fetched_with_its_query(gateway):
    gateway.files = {"/get?id=7": TOKENIZER.read_bytes()}
    assert resolve_tokenizer(f"{gateway.url}/get?id=7").files["tokenizer.json"] == TOKENIZER.read_bytes()


def test_a_chat_template_is_fetched_with_its_query(gateway):
    gateway.files = {"/get?id=7": b"{{ messages[0].content }}"}
    tokenizer = resolve_tokenizer(str(TOKENIZER), chat_template=f"{gateway.url}/get?id=7")
    assert tokenizer.chat_template == "{{ messages[0].content }}"


def test_a_job_reads_each_file_that_a_secret_chooses_and_stores_no_secret(gateway, tmp_path):
    gateway.headers = SAME_TIME
    gateway.files = {f"/get?key=hunter{text}": jsonl([text]) for text in "abc"}
    gateway.files["/get?key=hunter-tokenizer"] = TOKENIZER.read_bytes()
    first, second, held_out, tokenizer = (gateway.url + target for target in gateway.files)
    assert pack(first, tmp_path).ok
    assert pack([first, second], tmp_path, "--val", held_out, "--tokenizer", tokenizer).ok
    assert sorted(documents_of(tmp_path)) == sorted(expected_ids("ab"))
    assert documents_of(tmp_path, "val") == expected_ids("c")
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()]


def test_a_public_query_does_not_hide_a_files_suffix(gateway, tmp_path):
    gateway.files = {f"/a.csv?part={text}": f"id,text\n1,{text}\n".encode() for text in "ab"}
    assert pack([gateway.url + target for target in gateway.files], tmp_path).ok
    assert documents_of(tmp_path) == expected_ids("ab")
