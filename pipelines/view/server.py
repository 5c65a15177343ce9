"""Serve a dataset's pages on loopback, to those who have the token, from a thread of its own.

aiohttp tells when a browser has left a page, which ends that page's work. The token is in each address and in no
cookie, since a browser sends a cookie to every port of localhost, and so to other users' servers there.
"""

import asyncio
import logging
import os
import re
import secrets
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from aiohttp import web

from formats import storage
from pipelines.tools.browse.browser import DatasetBrowser
from pipelines.view import pages
from pipelines.view.rendering import Address, Page, render
from schemas.errors import GaveUpError, SettingsError, StorageError, TokenmillError
from schemas.reporter import Reporter

_LOOPBACK = "127.0.0.1"
# With any port, since `ssh -L` may give another. A page of another site can reach loopback only under its own name.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",  # An address has the token.
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
}
_STATIC = Path(__file__).with_name("static")
_STATIC_TYPES = {"style.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}
_PAGES_AT_ONCE = 4
_LONGEST_ADDRESS = 64 << 10  # Bytes. A search may have 10,000, each of them escaped.
PATIENCE = 30.0  # The seconds after which a page waits no longer for its store.


class Viewer:
    """A running server. It serves `url` on a `port`. `address` has the token too. A `with` block closes it."""

    def __init__(self, url: str | os.PathLike[str], port: int, reporter: Reporter) -> None:
        self._browser, self._reporter, self._token = DatasetBrowser(url), reporter, secrets.token_urlsafe(18)
        listener = _listen(port)
        self.url, self.port = self._browser.root, int(listener.getsockname()[1])
        self.address = f"http://{_LOOPBACK}:{self.port}/?token={self._token}"
        self._threads = ThreadPoolExecutor(_PAGES_AT_ONCE)
        self._loop, self._is_closed = asyncio.new_event_loop(), asyncio.Event()
        self._server = threading.Thread(target=self._run, args=(listener,), daemon=True)
        self._server.start()
        self._threads.submit(self._prepare)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Viewer of {self.url} at {self.address}>"

    def as_dict(self) -> dict[str, Any]:
        return {"address": self.address, "port": self.port, "url": self.url}

    def wait(self) -> None:
        """Wait until another thread closes it, or for Ctrl-C."""
        while self._server.is_alive():
            self._server.join(1.0)

    def close(self) -> None:
        """Stop serving."""
        if self._server.is_alive():
            self._loop.call_soon_threadsafe(self._is_closed.set)
            self._server.join()
        self._threads.shutdown(cancel_futures=True)
        self._browser.close()

    def _prepare(self) -> None:
        with storage.attended(self._reporter.note, self._is_closed.is_set):
            self._browser.prepare()

    def _run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        silent = logging.Logger(__name__)  # Not the caller's, and with no requests in it, since they have the token.
        silent.addHandler(logging.NullHandler())
        server = web.Server(
            self._answer, handler_cancellation=True, logger=silent, access_log=None, max_line_size=_LONGEST_ADDRESS
        )
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        await self._is_closed.wait()
        await runner.cleanup()

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        if not _LOOPBACK_HOST.fullmatch(request.headers.get("Host", "")):
            return _plain(403, "The viewer answers only as 127.0.0.1 or localhost. From another machine, use `ssh -L`.")
        if not secrets.compare_digest(request.query.get("token", "").encode(errors="replace"), self._token.encode()):
            return _plain(
                403,
                "This address lacks the viewer's token. Open the one that `tokenmill view` printed, or put its "
                "token=... into this one. Each start has a new token.",
            )
        if request.method not in ("GET", "HEAD"):
            return _plain(405, "The viewer only reads.", Allow="GET, HEAD")
        if kind := _STATIC_TYPES.get(name := request.path[1:]):
            headers = _HEADERS | {"Cache-Control": "private, max-age=86400"}
            return web.Response(body=(_STATIC / name).read_bytes(), content_type=kind, headers=headers)
        address, is_left = Address(request.path, dict(request.query)), threading.Event()
        try:
            return await self._loop.run_in_executor(self._threads, self._page, address, is_left)
        finally:  # Also when the browser has gone on to another page.
            is_left.set()

    def _page(self, address: Address, is_left: threading.Event) -> web.Response:
        ends, notes = time.monotonic() + PATIENCE, list[str]()
        try:
            with storage.attended(notes.append, lambda: is_left.is_set() or time.monotonic() > ends):
                page = pages.page_at(address, self._browser)
                if isinstance(page, str):
                    return web.Response(status=303, headers=_HEADERS | {"Location": page})
                return self._html(page, address)
        except GaveUpError as error:
            cause = str(error).rpartition(", and the work")[0]
            message = " ".join([f"{cause}.", *notes[-1:], "Check the store and the network, then reload."])
            return self._html(pages.failure(StorageError(message)), address)
        except TokenmillError as error:
            return self._html(pages.failure(error), address)
        except Exception:
            self._reporter.warn(f"The page {address.path} failed.\n{traceback.format_exc()}")
            message = "This is a fault in Tokenmill. Please report it, with what the viewer's terminal shows."
            return self._html(pages.failure(TokenmillError(message)), address)

    def _html(self, page: Page, address: Address) -> web.Response:
        text, headers = render(page, address, self.url), _HEADERS | {"Cache-Control": "no-store"}
        return web.Response(status=page.status, text=text, content_type="text/html", headers=headers)


def _listen(port: int) -> socket.socket:
    if not 0 <= port < 1 << 16:
        raise SettingsError(f"--port cannot be {port}. Give one up to 65535, or leave it out for a free one.")
    try:
        return socket.create_server((_LOOPBACK, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise SettingsError(f"Cannot listen on port {port}: {cause}. Leave out --port for a free one.") from None


def _plain(status: int, text: str, **headers: str) -> web.Response:
    return web.Response(status=status, text=text + "\n", headers=_HEADERS | headers)
