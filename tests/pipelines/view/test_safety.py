"""Who may ask, what a filter and a text can do, what is read of a store, and what damage looks like."""

import json
import shutil
import signal
import socket
from urllib.parse import urlencode, urlsplit

import psutil
import pytest

import tokenmill
from formats.storage import faults
from pipelines.tools.browse import conditions
from pipelines.view import server
from tests.support import commands
from tests.support.commands import finish, start, wait_for
from tests.support.curation import made_up
from tests.support.files import flip, put
from tests.support.servers import ask, listens
from tests.support.viewer import MARKUP, viewing
from tests.support.without_beam import pack

SLOW = "levenshtein(repeat('a', 300000 + line), repeat('b', 300000)) > 0"


def test_a_request_needs_the_token_and_a_name_of_loopback(curated):
    port, token = curated.viewer.port, curated.token
    for path in ("/", "/documents", "/style.css", "/none", "/?token=", f"/?token={token[:-1]}", "/?token=%ff"):
        status, _, body = ask(port, "GET", path)
        assert (status, b"token" in body, b"in.jsonl" in body) == (403, True, False)
    for host, status in {"other.example": 403, f"localhost.other.example:{port}": 403, "localhost:9": 200}.items():
        assert ask(port, "GET", f"/?token={token}", headers={"Host": host})[0] == status
    assert ask(port, "POST", f"/?token={token}")[0] == 405
    assert curated("/../rendering.py").status == 404
    listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == port] == ["127.0.0.1"]


def test_texts_fields_and_names_stay_text(tmp_path):
    name = MARKUP.replace("/", "")
    urls = ["javascript:alert(1)", "data:text/html,x", " http://a.example/", "//a.example", 'HTTPS://a.example/"><b>']
    records = [{"text": f"{MARKUP} \x1b[31m\u202e", "url": url, MARKUP: MARKUP, "language": MARKUP} for url in urls]
    records = [record | {"text": f"{record['text']} {number // 2}"} for number, record in enumerate(records)]
    source = put(tmp_path / f"{name}.jsonl", records)
    assert pack(source, tmp_path / name, "--keep-field", "*", "--dedup", "exact").ok
    with viewing(tmp_path / name) as visit:
        pages = [visit(path) for path in ("/", "/documents", "/drops", "/threshold")]
        pages += [visit("/record", file=source.name, line=line) for line in range(1, 6)]
        pages += [visit("/document", borders=1, search="<script>"), visit("/documents", where=MARKUP, sort=MARKUP)]
        pages += [visit("/why", record=MARKUP), visit("/threshold", column=MARKUP, cut=MARKUP)]
    for page in pages:
        assert [script.get("src", "")[:9] for script in page.html.xpath("//script")] == ["/page.js?"]
        assert page.html.xpath("//img|//@onerror|//@style") == []
        assert {link for link in page.html.xpath("//@href|//@src") if link[0] not in "/#"} <= {urls[-1]}
        assert page.html.xpath("//dd/a[contains(., 'javascript:') or contains(., 'data:')]") == []
        assert not {"\x1b", "\u202e"} & {*page.body}
        assert page.headers["Content-Security-Policy"].startswith("default-src 'none'")
        assert page.headers["Referrer-Policy"] == "no-referrer"
    assert pages[4].ok.passages[0].startswith(f"{MARKUP} \\x1b[31m\\u202e")
    assert urls[-1] in pages[8].html.xpath("//@href")


def test_a_filter_reaches_no_file(curated, tmp_path):
    secret, written = put(tmp_path / "secret.txt", b"the secret words"), tmp_path / "written.csv"
    for where in (
        f"(SELECT content FROM read_text('{secret}'))::INT > 0",
        f"EXISTS (FROM '{secret}')",
        f"true; COPY (SELECT 1) TO '{written}'",
        f"true) TO '{written}' --",
        "getenv('HOME') = ''",
    ):
        page = curated("/documents", where=where)
        assert (page.status, "The filter" in page.notices, "secret words" in page.body) == (400, True, False)
    assert not written.exists()


def test_a_slow_or_greedy_filter_is_stopped_and_the_next_one_works(curated, monkeypatch):
    assert "memory" in curated("/documents", where="length(repeat('a', 4000000000 + line)) > 0").notices.lower()
    monkeypatch.setattr(conditions, "SECONDS", 0.5)
    assert "The filter was stopped after" in curated("/documents", where=SLOW).notices
    monkeypatch.undo()
    assert curated("/documents", where="line < 3").lines == [1, 2]


def test_leaving_a_page_ends_its_filter_and_closing_ends_every_process(curated_data, monkeypatch):
    monkeypatch.setattr(conditions, "SECONDS", 1000)
    before = {*psutil.Process().children()}
    with viewing(curated_data) as visit:
        (child,) = wait_for(lambda: {*psutil.Process().children()} - before)
        wait_for(lambda: visit.viewer._browser.conditions._idle)
        assert visit("/documents", where="line < 3").ok
        with socket.create_connection(("127.0.0.1", visit.viewer.port)) as connection:
            spent, query = sum(child.cpu_times()[:2]), urlencode({"where": SLOW, "token": visit.token})
            connection.sendall(f"GET /documents?{query} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            wait_for(lambda: sum(child.cpu_times()[:2]) > spent + 0.2)
            assert visit("/document").ok
        wait_for(lambda: not child.is_running())
    assert {*psutil.Process().children()} <= before
    assert not listens(visit.viewer.port)


@pytest.mark.parametrize(
    ("files", "path", "cause"),
    [
        ("shards/*", "/documents", "is damaged"),
        ("columns/*.parquet", "/document", "fails its checksum"),
        ("columns/*.parquet", "/", "The columns cannot be shown"),
        ("drops/*", "/drops", "fails its checksum"),
        ("receipts/*.uncurated", "/record?file=in.jsonl&line=3&", "fails its checksum"),
        ("tables/*", "/threshold", "fails its checksum"),
        ("tokenizers/*/*", "/document", "fails its checksum"),
        ("manifest.json", "/", "manifest.json"),
    ],
)
def test_damage_gives_a_page_that_names_the_file(files, path, cause, curated_data, tmp_path):
    shutil.copytree(curated_data, data := tmp_path / "data")
    for file in data.glob(files) if files != "manifest.json" else ():
        flip(file, 4100 if "shards" in files else 100)
    with viewing(data) as visit:
        if files == "manifest.json":  # With that damaged, it would not start.
            flip(data / files, 100)
        link = f"{path}{'?' * ('?' not in path)}token={visit.token}"
        page = visit.follow(link)
        assert cause in page.notices
        assert files.startswith(("columns", "receipts")) == (page.status == 200)
        assert f"{data}/{files.partition('/')[0]}" in page.notices
        shutil.rmtree(data)
        assert f"No dataset at {data}" in visit.follow(link).notices


def test_of_a_store_it_reads_what_it_shows_and_it_names_one_that_is_lost(s3, s3_server, tmp_path, monkeypatch):
    records = [{"text": made_up(seed, 400), "score": seed % 7} for seed in range(1200)]
    source = put(tmp_path / "in.jsonl", records)
    shards = pack(source, f"{s3}/data", "--keep-field", "score", "--shard-size", "150kB").json["shards"]
    assert shards > 5

    def reads_of(visit, path, **query):
        s3_server.requests.clear()
        assert visit(path, **query).ok
        assert {method for method, _, _ in s3_server.requests} <= {"GET", "HEAD"}
        ranges = [(path, headers["Range"]) for _, path, headers in s3_server.requests if "/shards/" in path]
        sizes = [abs(int.__sub__(*map(int, text.removeprefix("bytes=").split("-")))) for _, text in ranges]
        return (
            len({path for path, _ in ranges}),
            sum(sizes),
            sum("/columns/" in path for _, path, _ in s3_server.requests),
        )

    with viewing(f"{s3}/data") as visit:
        assert reads_of(visit, "/documents", where="score < 5")[::2] == (1, 2)  # The table of columns, and one file.
        assert reads_of(visit, "/")[:2] == (0, 0)
        opened, size, columns = reads_of(visit, "/document", number=700)
        assert (opened, columns) == (1, 0)
        assert size < 250_000
        monkeypatch.setattr(faults, "RETRY_DELAYS", (0.01,))
        s3_server.fault = lambda method, path: "error"
        page = visit("/documents")
        assert (page.status, f"Cannot read {s3}/data" in page.notices) == (502, True)
        monkeypatch.setattr(server, "PATIENCE", 0)
        monkeypatch.setenv("TOKENMILL_STORE_TIMEOUT", "1")
        s3_server.fault = lambda method, path: "stall"
        assert f"{s3}/data" in visit("/documents").notices
        s3_server.fault = lambda method, path: None
        assert visit("/documents").ok


def test_the_command_prints_its_address_first_and_ends_on_ctrl_c(story_data):
    process = start("tokenmill", "view", story_data, "--json")
    try:
        printed = json.loads(process.stdout.readline())
        address = urlsplit(printed["address"])
        assert (address.hostname, address.port) == ("127.0.0.1", printed["port"])
        assert ask(address.port, "GET", f"/documents?{address.query}")[0] == 200
        commands.tokenmill("view", story_data, "--port", address.port).refused("Address already in use", "--port")
        process.send_signal(signal.SIGINT)
    finally:
        result = finish(process)
    assert (result.code, result.out, "Traceback" in result.err) == (130, "", False)


def test_what_is_no_dataset_or_no_port_is_refused_at_once(story_data, tmp_path):
    commands.tokenmill("view", tmp_path / "none").refused("No dataset at")
    with pytest.raises(tokenmill.TokenmillError, match="--port cannot be 70000"):
        tokenmill.view(story_data, port=70_000)
