"""What of the inputs' locations reaches a dataset's id: the order of the sources, and their names."""

import pytest

from formats.dataset import Snapshot
from tests.support.files import put
from tests.support.without_beam import pack

TEXTS = ["The hare.", "The mill."]


def packed(root, paths, inputs):
    """Put the two texts at `paths`, pack `inputs`, and give the id with the sources' names."""
    for path, text in zip(paths, TEXTS, strict=True):
        put(root / path, [text])
    found = pack([root / pattern for pattern in inputs], root / "out").json
    return found["id"], list(Snapshot.open(root / "out").sources.name)


@pytest.mark.parametrize(
    ("paths", "inputs"),
    [
        (["x/a.jsonl", "x/b.jsonl"], ["x"]),
        (["far/down/a.jsonl", "far/down/b.jsonl"], ["far/down/*.jsonl"]),
        (["x/a.jsonl", "x/b.jsonl"], ["x/b.jsonl", "x/a.jsonl"]),
        (["x/a.jsonl", "y/b.jsonl"], ["y", "x"]),
        (["Z/a.jsonl", "a/b.jsonl"], ["a", "Z"]),
        (["x-1/a.jsonl", "x/b.jsonl"], ["x", "x-1"]),
    ],
)
def test_neither_the_folders_above_nor_the_order_of_inputs_count_while_the_locations_sort_alike(
    tmp_path, paths, inputs
):
    """The id is what the release gives."""
    assert packed(tmp_path, paths, inputs) == ("34e28ef99c20a65a994a15f67228dd10", ["a.jsonl", "b.jsonl"])


def test_sources_go_by_the_bytes_of_their_whole_locations_not_by_their_names(tmp_path):
    """The release gave this id too, so the two orders cannot become one."""
    assert packed(tmp_path, ["y/a.jsonl", "x/b.jsonl"], ["y", "x"]) == (
        "c9179306444ec418fdb0b9b199030f5e",
        ["b.jsonl", "a.jsonl"],
    )


def test_folders_that_tell_equal_names_apart_are_part_of_the_names(tmp_path):
    first_id, names = packed(tmp_path / "1", ["x/a.jsonl", "y/a.jsonl"], ["x", "y"])
    assert names == ["x/a.jsonl", "y/a.jsonl"]
    assert packed(tmp_path / "2", ["x/a.jsonl", "y/a.jsonl"], ["."]) == (first_id, names)
    assert packed(tmp_path / "3", ["x/a.jsonl", "z/a.jsonl"], ["x", "z"])[0] != first_id
