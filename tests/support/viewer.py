"""Read the viewer's pages over HTTP, and datasets that have something of each kind to show."""

import contextlib
import datetime
import decimal
import random
from urllib.parse import parse_qsl, urlencode, urlsplit

import lxml.html
import pyarrow as pa

import tokenmill
from tests.support.curation import made_up, made_up_chinese
from tests.support.files import parquet_of, put
from tests.support.reporters import Heard
from tests.support.servers import ask
from tests.support.without_beam import pack

ARABIC = "كان ثعلب الماء الصبور يعيش قرب بركة الطاحونة، وفي الصباح توقفت العجلة عن الدوران فطلب المساعدة من مالك الحزين"
MARKUP = '</div></title><script>window.struck = 1</script><img src=x onerror="window.struck = 1">{{ 7 * 7 }}\'"'
HOSTS = ["https://me@A.example:80", "http://a.example", "b.example", "https://[::1]", "none"]
QUESTION = made_up(7000, 20)


class Page:
    def __init__(self, status, headers, body):
        self.status, self.headers, self.body = status, headers, body.decode()
        self.html = lxml.html.fromstring(self.body or "<p></p>")
        self.text = " ".join(self.html.text_content().split())

    @property
    def ok(self):
        assert self.status == 200, self.text
        return self

    def of_class(self, name, within=""):
        return self.html.xpath(f"{within}//*[contains(concat(' ', @class, ' '), ' {name} ')]")

    def texts(self, path):
        return [element.text_content() for element in self.html.xpath(path)]

    @property
    def items(self):
        return self.texts("//a[@data-item]")

    @property
    def lines(self):
        return [int(item.rpartition(":")[2]) for item in self.items]

    @property
    def total(self):
        return int(self.texts("//p[@class='count']/b")[0].split()[0].replace(",", ""))

    @property
    def passages(self):
        return ["".join(text.text_content() for text in each.xpath("div")) for each in self.of_class("passage")]

    @property
    def marks(self):
        return [[mark.text_content() for mark in each.xpath(".//mark")] for each in self.of_class("passage")]

    @property
    def notices(self):
        return " ".join(element.text_content() for element in self.of_class("notice"))

    def link(self, label):
        return self.html.xpath("//a[normalize-space() = $label]/@href", label=label)[0]


class Visitor:
    def __init__(self, viewer):
        self.viewer, self.token = viewer, dict(parse_qsl(urlsplit(viewer.address).query))["token"]

    def __call__(self, path="/", **query):
        return self.follow(f"{path}?{urlencode(query | {'token': self.token})}")

    def follow(self, link):
        page = Page(*ask(self.viewer.port, "GET", link))
        return self.follow(page.headers["Location"]) if page.status == 303 else page

    def all_lines(self, path="/documents", **query):
        """Turn the pages of a list to its end."""
        page, lines = self(path, **query).ok, []
        while True:
            lines += page.lines
            if not page.html.xpath("//a[@rel='next']"):
                return lines
            page = self.follow(page.link("Next")).ok


@contextlib.contextmanager
def viewing(url):
    heard = Heard()
    with tokenmill.view(url, reporter=heard) as viewer:
        yield Visitor(viewer)
    assert heard.of("warn") == []


def typed_dataset(folder, rows=240):
    """Pack a table with a column of each type, into many shards and two splits."""
    chance = random.Random(0)

    def column(make, value_type=None):
        return pa.array([None if chance.random() < 0.1 else make() for _ in range(rows)], value_type)

    start = datetime.datetime(2021, 3, 4, 5, tzinfo=datetime.UTC)
    labels = ["en", "de", "日本語", "it's", "", "two\nlines", "long " * 300]
    columns = {
        "text": [made_up(seed, chance.randint(2, 40)) for seed in range(rows)],
        "url": column(lambda: f"{chance.choice(HOSTS)}/{chance.random()}"),
        "language": column(lambda: chance.choice(labels)),
        "score": column(lambda: chance.choice([chance.random(), chance.random() * 5, float("nan"), 0.7, float("inf")])),
        "narrow": column(lambda: chance.randint(-9, 9) / 10, pa.float32()),
        "tiny": column(lambda: chance.random() * 1e-9),
        "views": column(lambda: int(chance.paretovariate(0.6))),
        "id": column(lambda: 2**62 + chance.randrange(9)),
        "price": column(lambda: decimal.Decimal(chance.randrange(1000)) / 100, pa.decimal128(9, 2)),
        "wide": column(lambda: decimal.Decimal(10**30 + chance.randrange(9)), pa.decimal128(38, 0)),
        "epoch": column(lambda: 1.7e9 + chance.random() * 100),
        "constant": [1.5] * rows,
        "nothing": pa.nulls(rows, pa.float64()),
        "flag": column(lambda: chance.random() < 0.3),
        "date": column(lambda: start + datetime.timedelta(hours=chance.randrange(20_000))),
        "day": column(lambda: start.date() + datetime.timedelta(chance.randrange(9))),
        "tags": column(lambda: chance.choices(labels, k=chance.randrange(4)), pa.list_(pa.string())),
        "meta": column(lambda: {"stars": chance.randint(0, 5), "Kind": chance.choice("xy")}),
        'odd "name" <b>': column(lambda: chance.randint(0, 99)),
        "order by": column(chance.random),
        "bytes": column(lambda: chance.randbytes(3)),
    }
    put(folder / "in.parquet", parquet_of(**columns))
    flags = ("--keep-field", "*", "--val-fraction", 0.1, "--shard-size", "2kB")
    assert pack(folder / "in.parquet", folder / "data", *flags).json["shards"] > 4
    return folder / "data"


def records_to_curate():
    """The comments give the lines."""
    first, chinese = made_up(1, 150), made_up_chinese(2)
    words = first.split()
    return [
        {"text": first, "url": "https://a.example/1"},  # 1
        {"text": chinese, "url": "https://a.example/2"},
        {"text": " ".join([*words[:90], "REPLACED", *words[91:], "and", "more"]), "url": "https://b.example/1"},
        {"text": chinese[:150] + "猫" + chinese[151:], "url": "https://b.example/2"},
        {"text": first, "url": "https://b.example/1"},  # 5
        {"text": f"{made_up(3, 60)}\n{QUESTION.upper()}!\n{made_up(4, 20)}"},
        {"text": "again and " * 40},
        {"text": "short"},
        {"text": f"Write to miller@tales.example about {made_up(5, 30)}"},
        {"text": ""},  # 10
        {"text": f"{MARKUP} {made_up(6, 30)}", "url": "javascript:window.struck=1", MARKUP: MARKUP},
        {"text": f"مرحبا\n{ARABIC}\n{ARABIC[::-1]}\n{ARABIC.replace(' ', 'ة ')}"},
        *({"text": made_up(seed, 60), "score": seed % 50 / 10} for seed in range(100, 160)),
    ]


def curated_dataset(folder, *more_flags):
    source = put(folder / "in.jsonl", records_to_curate())
    source.write_bytes(source.read_bytes() + b"{oops\n")
    bench = put(folder / "bench.jsonl", [{"question": f"Tell me: {QUESTION}? Be brief."}])
    flags = (
        "--dedup",
        "near",
        "--decontaminate",
        bench,
        "--filter",
        "repetition",
        "--min-tokens",
        10,
        "--mask",
        "email",
    )
    skipping = ("--on-error", "skip", "--max-rejected", 0.1)
    assert pack(source, folder / "data", *flags, "--keep-field", "*", *skipping, *more_flags).ok
    return folder / "data"
