"""WARC files as crawlers write them, and short texts in several languages to put into their pages."""

import gzip
import random

from tests.support.curation import made_up

PROSE = {
    "en": [
        "The ferry leaves the harbour at seven, and most of the passengers are on their way to work in the city.",
        "In winter the crossing takes longer, because the captain has to steer around the ice on the river.",
        "A small kitchen on the lower deck sells coffee and bread, which the crew bakes before the first trip.",
        "Children like to stand at the rail and count the gulls that follow the boat from one shore to the other.",
        "When the new bridge opens next year, the company plans to keep one boat for visitors and to sell the rest.",
        "Many people who live by the water have signed a letter that asks the council to think again.",
    ],
    "de": [
        "Die Fähre verlässt den Hafen um sieben Uhr, und die meisten Fahrgäste sind auf dem Weg zur Arbeit.",
        "Im Winter dauert die Überfahrt länger, weil der Kapitän dem Eis ausweichen muss, das auf dem Fluss treibt.",
        "Eine kleine Küche auf dem unteren Deck verkauft Kaffee und Brot, das die Mannschaft am frühen Morgen bäckt.",
        "Kinder stehen gern an der Reling und zählen die Möwen, die dem Schiff von einem Ufer zum anderen folgen.",
        "Wenn nächstes Jahr die neue Brücke öffnet, will die Firma nur noch ein Boot für Besucher behalten.",
        "Viele Anwohner haben einen Brief unterschrieben, der den Stadtrat um eine andere Entscheidung bittet.",
    ],
    "ja": [
        "連絡船は七時に港を出ます。乗客のほとんどは町の会社へ向かう人たちです。",
        "冬になると、川を流れてくる氷を船長が避けるので、渡るのに時間がかかります。",
        "下の甲板には小さな台所があり、乗組員が朝早く焼いたパンを売っています。",
        "子どもたちは手すりのそばに立って、後を追ってくる鳥を数えるのが好きです。",
        "来年新しい橋ができたら、会社は観光客のために一隻だけ残す予定だそうです。",
        "水辺に住む多くの人が、考え直すよう議会に求める手紙に署名しました。",
    ],
    "ru": [
        "Паром выходит из гавани в семь часов, и большинство пассажиров едет на работу в город.",
        "Зимой переправа длится дольше, потому что капитану приходится обходить лёд, плывущий по реке.",
    ],
}


def prose(language):
    return "\n".join(PROSE[language])


def html(text, head=""):
    paragraphs = "".join(f"<p>{line}</p>" for line in text.splitlines())
    menu = '<nav><a href="/">Start</a> <a href="/menu">Menu</a></nav>'
    return f"<!DOCTYPE html><html><head>{head}</head><body>{menu}<article>{paragraphs}</article></body></html>"


def words_of(texts):
    """Texts without the white space, which is the extractor's to choose."""
    return [" ".join(text.split()) for text in texts]


def record(kind, url, content_type, block, **others):
    headers = {"WARC-Type": kind, "WARC-Date": "2026-03-01T12:00:00Z", "WARC-Target-URI": url}
    headers |= {name.replace("_", "-"): value for name, value in others.items()}
    headers |= {"Content-Type": content_type, "Content-Length": len(block)}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"WARC/1.0\r\n{head}\r\n".encode() + block + b"\r\n\r\n"


def response(url, body, content_type="text/html; charset=utf-8", status="200 OK", headers=(), **others):
    lines = [f"HTTP/1.1 {status}", *([f"Content-Type: {content_type}"] if content_type else []), *headers, "", ""]
    block = "\r\n".join(lines).encode() + (body.encode() if isinstance(body, str) else body)
    return record("response", url, "application/http; msgtype=response", block, **others)


def fetched(url, text):
    """The three records that Common Crawl has of a page."""
    return [
        record("request", url, "application/http; msgtype=request", b"GET / HTTP/1.1\r\n\r\n"),
        response(url, html(text)),
        record("metadata", url, "application/warc-fields", b"fetchTimeMs: 12\r\n"),
    ]


def gzipped(records):
    return b"".join(gzip.compress(each, 1, mtime=0) for each in records)


def crawl_of(texts, host="site.example"):
    return [each for number, text in enumerate(texts) for each in fetched(f"https://{host}/{number}", text)]


def made_up_texts(count, seed=0):
    chance = random.Random(seed)
    return words_of(made_up(seed * 1000 + number, chance.randint(20, 200)) for number in range(count))
