"""What reading Parquet costs: memory whatever the encoding, and requests."""

import io
import random

import pyarrow
import pyarrow.parquet
import pytest

from formats import storage
from pipelines.read.inputs import find_sources
from pipelines.read.pieces import cut_records, read_piece
from pipelines.read.records import lookup
from tests.support.files import documents_of, expected_ids, jsonl, put, stories
from tests.support.without_beam import pack, tokenmill

LONG = "The hare ran. " * 10_000


class Field:
    def __init__(self, path="text"):
        self.paths, self.further_paths = (path,), ()

    def parse(self, record):
        return lookup(record, self.paths[0], "--text-field")


def parquet(columns, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, **options)
    return file.getvalue()


def coded(numbers, texts=("a", LONG)):
    return pyarrow.DictionaryArray.from_arrays(pyarrow.array(numbers, pyarrow.int32()), pyarrow.array(texts))


def turns(texts):
    inner = pyarrow.StructArray.from_arrays([texts], ["content"])
    return pyarrow.ListArray.from_arrays(list(range(len(texts) + 1)), inner)


def source_at(location):
    return find_sources([str(location)], []).sources[0]


DELTA = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY", "write_batch_size": 10}
SMALL_PAGES = {"use_dictionary": False, "write_batch_size": 2}
# For each way to store text: the column, and the writer's options.
REPEATED = {
    "a dictionary in Arrow too": lambda: (coded([1] * 400), {}),
    "a dictionary": lambda: (coded([1] * 400), {"store_schema": False}),
    "after short rows": lambda: (coded([0] * 5003 + [1] * 400 + [0] * 9), {"store_schema": False}),
    "in a list of turns": lambda: (turns(coded([1] * 400)), {}),
    "shared prefixes": lambda: (pyarrow.array([f"{LONG}{number}" for number in range(400)]), DELTA),
    "plain, after short rows": lambda: (coded([0] * 50_000 + [1] * 400).dictionary_decode(), SMALL_PAGES),
    "all different": lambda: (coded(range(150), [f"{number}{LONG}" for number in range(150)]), SMALL_PAGES),
}


@pytest.mark.parametrize("name", REPEATED)
def test_memory_follows_the_records_not_the_footer(tmp_path, name):
    column, options = REPEATED[name]()
    (piece,) = cut_records(source_at(put(tmp_path / "a.parquet", parquet({"text": column}, **options))), 10**9)
    before, held, rows = pyarrow.total_allocated_bytes(), [], 0
    for batch in read_piece(piece, Field(), 1 << 28):
        held.append(pyarrow.total_allocated_bytes() - before)
        assert batch.lines == list(range(rows, rows + len(batch.values)))
        assert batch.values == column.slice(rows, len(batch.values)).to_pylist()
        rows += len(batch.values)
    assert rows == len(column)
    assert max(held) < 12_000_000


def test_short_rows_are_decoded_several_at_a_time_and_long_ones_singly(tmp_path, monkeypatch):
    counts, iter_batches = [], pyarrow.parquet.ParquetFile.iter_batches

    def counting(*arguments, **options):
        for rows in iter_batches(*arguments, **options):
            counts.append(rows.num_rows)
            yield rows

    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", counting)
    path = put(tmp_path / "a.parquet", parquet({"text": coded([1] * 4 + [0] * 17 + [1] * 10)}))
    (piece,) = cut_records(source_at(path), 10**9)
    list(read_piece(piece, Field(), 1 << 28))
    assert counts == [1] * 5 + [8] * 3 + [1] * 2


def test_ids_whose_masks_are_mostly_null_keep_the_releases_id(tmp_path):
    """The id is what the release gives. Which shards get a mask depends on where the batches end."""
    masks = [[False] * 500 if number % 700 == 0 else None for number in range(1400)]
    ids = [[(number + place) % 50 for place in range(500)] for number in range(1400)]
    path = put(tmp_path / "a.parquet", parquet({"input_ids": ids, "loss_mask": masks}))
    flags = ("--vocab-size", 50, "--eos-id", 0, "--shard-size", "50kB", "--json")
    assert (
        tokenmill("import", path, "--output", tmp_path / "out", *flags).json["id"] == "61c7a0fa8131b24dec4b33ef1448d6f0"
    )


@pytest.fixture(scope="module")
def wide():
    """36 MB in 12 row groups, of which the text is a third."""
    rng = random.Random(0)
    texts = [rng.randbytes(50_000).hex() for _ in range(120)]
    columns = {"text": texts, "image": [rng.randbytes(200_000) for _ in texts]}
    return texts, parquet(columns, row_group_size=10, compression="none")


def requests_to_read(location, server, task_size):
    """Give the texts, the requests made to plan, and those of each piece."""
    source, texts, counts = source_at(location), [], []
    server.requests.clear()
    pieces = cut_records(source, task_size)
    planning = len(server.requests)
    for piece in pieces:
        server.requests.clear()
        texts += [text for batch in read_piece(piece, Field(), 1 << 28) for text in batch.values]
        counts.append(len(server.requests))
    return texts, planning, counts


def test_over_http_a_plan_takes_one_request_and_a_task_two(web, wide):
    texts, data = wide
    put(web.folder / "a.parquet", data)
    assert requests_to_read(f"{web.url}/a.parquet", web, 17_000_000) == (texts, 1, [2, 2])
    assert requests_to_read(f"{web.url}/a.parquet", web, 64_000_000) == (texts, 0, [2])


def test_a_connection_that_drops_in_a_gap_or_in_a_page_costs_no_row(web, wide):
    texts, data = wide
    put(web.folder / "a.parquet", data)
    source = source_at(f"{web.url}/a.parquet")
    web.requests.clear()
    web.fault = lambda method, path: "drop" if len(web.requests) in (1, 3, 4) else None
    (piece,) = cut_records(source, 64_000_000)
    assert [text for batch in read_piece(piece, Field(), 1 << 28) for text in batch.values] == texts
    assert len(web.requests) == 5


def test_on_s3_a_task_takes_one_request_for_the_footer_and_one_for_each_8_mib(s3, s3_server, wide):
    texts, data = wide
    storage.write(f"{s3}/a.parquet", data)
    assert requests_to_read(f"{s3}/a.parquet", s3_server, 17_000_000) == (texts, 1, [3, 3])
    storage.write(f"{s3}/small.parquet", parquet({"text": texts[:3]}))
    assert requests_to_read(f"{s3}/small.parquet", s3_server, 17_000_000) == (texts[:3], 0, [1])


def test_a_small_file_takes_one_request_and_a_long_footer_one_more(web):
    put(web.folder / "a.parquet", parquet({"text": stories(400)}, row_group_size=1))
    texts, planning, counts = requests_to_read(f"{web.url}/a.parquet", web, 200_000)
    assert (texts, planning, set(counts)) == (stories(400), 2, {1})


def test_a_pack_from_the_hub_takes_one_request_to_sample_one_to_plan_and_one_a_task(hub_here, tmp_path):
    put(hub_here.folder / "a.parquet", parquet({"text": stories()}, row_group_size=100, compression="none"))
    tasks = pack("hf://datasets/org/name/a.parquet", tmp_path / "out", "--task-size", "90kB").json["tasks"]["run"]
    assert documents_of(tmp_path / "out") == expected_ids(stories())
    assert sum("/resolve/" in path for _, path, _ in hub_here.requests) == 2 + tasks > 4


@pytest.mark.parametrize("task_size", [100_000, 10**9])
def test_the_content_decides_where_the_name_misleads(web, task_size):
    files = {"text.parquet": jsonl(stories()), "table.jsonl": parquet({"text": stories()}, row_group_size=100)}
    for name, data in files.items():
        put(web.folder / name, data)
        for location in (web.folder / name, f"{web.url}/{name}"):
            assert requests_to_read(location, web, task_size)[0] == stories()


@pytest.mark.parametrize("trailer", [b"", b"\xff\xff\xff\x7fPAR1", b"\0\0\0\0PAR1", b"\x09\0\0\0PAR1"])
def test_a_damaged_trailer_is_named(tmp_path, trailer):
    path = put(tmp_path / "a.parquet", parquet({"text": stories()}, compression="none")[:-8] + trailer)
    for task_size in ("1kB", "1MB"):
        pack(path, tmp_path / "out", "--task-size", task_size).refused("a.parquet", "cut short or damaged")
