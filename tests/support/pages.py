"""Web pages with fields, as FineWeb has them, and ways to look at all that a dataset's folder stores."""

import json
import random

import numpy as np
import pyarrow.parquet

import tokenmill
from formats.shard.reader import Shard
from tests.support.curation import made_up
from tests.support.files import TOKENIZER, parquet_of, put
from tests.support.without_beam import loop_for_graph

HOSTS = ("acme.example", "WWW.Acme.Example", "notacme.example", "acme.example.org", "news.example", "blog.example")


def pages(count=120, seed=0):
    chance = random.Random(seed)
    return [
        {
            "text": made_up(seed * 1000 + number, chance.randint(10, 90)),
            "url": f"https://{HOSTS[number % len(HOSTS)]}/{number}",
            "language": chance.choice(["en", "de", "ja"]),
            "score": chance.randint(0, 50) / 10,
        }
        for number in range(count)
    ]


def as_parquet(path, records):
    return put(path, parquet_of(**{key: [record[key] for record in records] for key in records[0]}))


def packed(source, output, **settings):
    with loop_for_graph():
        tokenmill.pack(source, output=output, tokenizer=TOKENIZER, **settings)
    return output


def rows(url, sql):
    return [tuple(row.values()) for row in tokenmill.query(url, sql)]


def column(url, name):
    return tokenmill.open_dataset(url).columns(name)[name].to_pylist()


def stored_text(folder):
    """All that the files of a folder say: their bytes, and their tokens and columns decoded."""
    decode, found = tokenmill.open_dataset(folder).decode, []
    for path in folder.rglob("*"):
        if path.is_file():
            found.append(path.read_bytes().decode(errors="replace"))
        if path.suffix == ".tok":
            shard = Shard(str(path))
            found.append(decode(shard.documents(0, len(shard)).tokens))
        if path.suffix == ".parquet":
            found.append(str(pyarrow.parquet.read_table(path).to_pylist()))
        if path.parent.name == "drops":
            found += [decode(np.array(json.loads(line).get("opening", []))) for line in path.read_text().splitlines()]
    return "\n".join(found)
