"""Generate examples/sample/crawl.warc.gz: the sample's stories as a small site, with what else a crawl brings."""

import gzip
import json
import uuid
from collections.abc import Iterator
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "examples" / "sample"
STORIES_A_PAGE = 2
PAGE = """<!DOCTYPE html>
<html><head><title>{title}</title><script>var visits = 0;</script></head>
<body><nav><a href="/">Home</a> <a href="/archive">Archive</a> <a href="/shop">Shop</a></nav>
<article><h1>{title}</h1>
{paragraphs}
</article>
<footer><a href="/privacy">Privacy</a> <a href="/contact">Contact</a></footer></body></html>
"""
GERMAN = [
    "Der geduldige Otter wohnte am Mühlteich. Eines Morgens blieb das Rad stehen, und er bat den Reiher um Hilfe.",
    "Zusammen trugen sie ein hölzernes Zahnrad über die Brücke. Am Abend drehte sich das Rad wieder.",
]
JAPANESE = [
    "我慢強いカワウソは水車小屋の池のそばに住んでいました。ある朝、水車が止まったので、サギに助けを頼みました。",
    "二匹は木の歯車を石の橋の向こうまで運びました。夕方には水車がまた回り始めました。",
]


def page(title: str, paragraphs: list[str]) -> str:
    return PAGE.format(title=title, paragraphs="\n".join(f"<p>{text}</p>" for text in paragraphs))


def response(url: str, body: bytes, content_type: str = "text/html; charset=utf-8", status: str = "200 OK") -> bytes:
    block = f"HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\n\r\n".encode() + body
    headers = {
        "WARC-Type": "response",
        "WARC-Date": "2026-01-15T09:00:00Z",
        "WARC-Record-ID": f"<urn:uuid:{uuid.uuid5(uuid.NAMESPACE_URL, url)}>",
        "WARC-Target-URI": url,
        "Content-Type": "application/http; msgtype=response",
        "Content-Length": len(block),
    }
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return gzip.compress(f"WARC/1.0\r\n{head}\r\n".encode() + block + b"\r\n\r\n", mtime=0)


def responses() -> Iterator[bytes]:
    stories = [json.loads(line)["text"] for line in (FOLDER / "stories.jsonl").read_text().splitlines()]
    pages = [stories[start : start + STORIES_A_PAGE] for start in range(0, len(stories), STORIES_A_PAGE)]
    pages[0].append("Send your own story to the miller at miller@tales.example.")
    for number, paragraphs in enumerate(pages, 1):
        yield response(f"https://tales.example/{number}", page("Tales from the mill", paragraphs).encode())
    yield response(
        "https://mirror.example/2", page("Tales from the mill", [*pages[1], "Share this tale with a friend!"]).encode()
    )
    yield response(
        "https://tales.example/de", page("Geschichten", GERMAN).encode("cp1252"), "text/html; charset=latin1"
    )
    yield response("https://tales.example/ja", page("物語", JAPANESE).encode("sjis"), "text/html; charset=Shift_JIS")
    yield response("https://tales.example/shop", page("Shop", ["The shop is closed until the harvest is in."]).encode())
    yield response("https://tales.example/old", b"", status="301 Moved Permanently")
    yield response("https://tales.example/lost", page("Not found", ["No such story."]).encode(), status="404 Not Found")
    yield response("https://tales.example/map.pdf", b"%PDF-1.4\n%%EOF\n", "application/pdf")


if __name__ == "__main__":
    (FOLDER / "crawl.warc.gz").write_bytes(b"".join(responses()))
