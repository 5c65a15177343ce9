"""Real servers on loopback: S3 behind a proxy that can fail, GCS, plain HTTP, and a small stand-in for the Hub."""

import contextlib
import hashlib
import http.client
import json
import re
import socket
import subprocess
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from tests.support.commands import wait_for


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def _server_process(*arguments):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", *arguments, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: _listens(port))
            yield port
        finally:
            process.kill()


class _Handler(BaseHTTPRequestHandler):
    """`server.fault(method, path)` may answer "error" (a 503) or "drop" (half a body, then silence)."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        self.server.requests.append((self.command, self.path, self.headers))
        fault = self.server.fault(self.command, self.path)
        status, headers, data = (503, {}, b"") if fault == "error" else self.server.answer(self, body)
        self.send_response_only(status)
        for key, value in (
            {"content-length": len(data)} | {key.lower(): value for key, value in headers.items()}
        ).items():
            if key not in ("connection", "transfer-encoding"):
                self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if fault == "drop" else data)
        self.close_connection = fault == "drop"

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve  # noqa: N815

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def _serving(answer):
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.answer, server.requests, server.fault = answer, [], lambda method, path: None
    server.handle_error = lambda *arguments: None  # Clients hang up at will.
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def _file_answer(request, path, ranges=True):
    if not path.is_file():
        return 404, {"X-Error-Code": "EntryNotFound"}, b""
    data = path.read_bytes()
    headers = {"ETag": hashlib.md5(data).hexdigest()}
    if ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
        return 206, headers, data[int(asked[1]) : int(asked[2] or len(data)) + 1]
    return 200, headers, data


@pytest.fixture
def web(tmp_path):
    """Serves `web.folder`, with no listing. Under /no-ranges/ it ignores Range, as Python's own server does."""

    def answer(request, body):
        path = unquote(urlsplit(request.path).path)
        return _file_answer(request, tmp_path / "web" / path.removeprefix("/no-ranges")[1:], "no-ranges" not in path)

    with _serving(answer) as server:
        server.folder = tmp_path / "web"
        yield server


@pytest.fixture
def fake_hub(tmp_path):
    """The calls that `hf://datasets/org/name` makes, over the files of `fake_hub.folder`."""
    folder = tmp_path / "hub"

    def entry(path):
        name = str(path.relative_to(folder))
        if path.is_dir():
            return {"type": "directory", "path": name, "oid": "0"}
        return {
            "type": "file",
            "path": name,
            "size": path.stat().st_size,
            "oid": hashlib.md5(path.read_bytes()).hexdigest(),
        }

    def answer(request, body):
        path = unquote(urlsplit(request.path).path)
        if "/resolve/main/" in path:
            return _file_answer(request, folder / path.partition("/resolve/main/")[2])
        if "/paths-info/" in path:
            result = [entry(folder / name) for name in parse_qs(body.decode())["paths"] if (folder / name).exists()]
        elif "/tree/main" in path:
            below = folder / path.partition("/tree/main")[2].lstrip("/")
            result = list(map(entry, below.rglob("*") if "recursive=true" in request.path.lower() else below.glob("*")))
        else:
            result = {"id": "org/name", "sha": "0" * 40}
        return 200, {"Content-Type": "application/json"}, json.dumps(result).encode()

    with _serving(answer) as server:
        server.folder, server.env = (
            folder,
            {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf-home"), "HF_TOKEN": ""},
        )
        yield server


@pytest.fixture(scope="session")
def s3_server():
    def forward(request, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream:
            headers = {key: value for key, value in request.headers.items() if key.lower() != "expect"}
            upstream.request(request.command, request.path, body, headers)
            response = upstream.getresponse()
            return response.status, dict(response.getheaders()), response.read()

    with _server_process("moto.server") as port, _serving(forward) as proxy, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture
def s3(s3_server):
    """A new bucket's URL."""
    import boto3

    boto3.client("s3").create_bucket(Bucket=(name := uuid.uuid4().hex))
    yield f"s3://{name}"
    s3_server.fault = lambda method, path: None


@pytest.fixture(scope="session")
def gcs_server():
    script = ("gcp_storage_emulator", "start", "--in-memory", "--default-bucket", "bucket")
    with _server_process(*script) as port, pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        yield


@pytest.fixture
def gcs(gcs_server):
    return f"gs://bucket/{uuid.uuid4().hex}"
