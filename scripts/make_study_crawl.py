"""Generate the crawl of examples/study, whose rubbish and duplicates are planted, and its held-out text."""

import gzip
import json
import random
from collections.abc import Iterator
from pathlib import Path

from scripts.make_sample import story
from scripts.make_sample_crawl import page, response

FOLDER = Path(__file__).parent.parent / "examples" / "study"
GOOD_PAGES, SPAM_PAGES, MIRROR_PAGES, MIRRORED = 1500, 1500, 2500, 4
WARES = ["watches", "loans", "tickets", "coins", "pills", "followers", "flights", "ink", "tyres", "phones"]


def stories(rng: random.Random) -> list[str]:
    return [story(rng)["text"] for _ in range(3)]


def spam(rng: random.Random) -> list[str]:
    """Stories with a fifth of their words swapped for others, as a text spinner makes them, and then advertising."""
    paragraphs = [text.split() for text in stories(rng)]
    words = [word for paragraph in paragraphs for word in paragraph]
    spun = [" ".join(rng.choice(words) if rng.random() < 0.2 else word for word in own) for own in paragraphs]
    return [*spun, " ".join(f"#{ware}" for ware in rng.choices(WARES, k=30))]


def pages(rng: random.Random) -> Iterator[tuple[str, list[str]]]:
    good = [stories(rng) for _ in range(GOOD_PAGES)]
    yield from ((f"https://tales.example/{number}", own) for number, own in enumerate(good))
    yield from ((f"https://deals.example/{number}", spam(rng)) for number in range(SPAM_PAGES))
    for number in range(MIRROR_PAGES):
        yield f"https://mirror-{number}.example/", [*good[number % MIRRORED], f"Shared by mirror {number}."]


def main() -> None:
    rng = random.Random(1)
    crawl = list(pages(rng))
    rng.shuffle(crawl)
    records = (gzip.decompress(response(url, page("Tales", paragraphs).encode())) for url, paragraphs in crawl)
    (FOLDER / "crawl.warc.gz").write_bytes(gzip.compress(b"".join(records), mtime=0))  # As one, it is a tenth as large.
    held_out = ({"text": "\n".join(stories(rng))} for _ in range(100))
    (FOLDER / "held-out.jsonl").write_text("".join(json.dumps(record) + "\n" for record in held_out))


if __name__ == "__main__":
    main()
