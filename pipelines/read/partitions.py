"""Fields that a file has from its folders' names, as Hive, Spark and pyarrow write them: `lang=en/`."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from pipelines.read.records import RecordParser, paths_to_read
from schemas.sources import PartitionFields, Source

PARTITION = re.compile(r"([^=]+)=([^=]*)", re.DOTALL)
_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_fields(root: str, name: str) -> PartitionFields:
    """Give the fields of the folders in a file's `name` below `root`, and of the partitions that `root` ends in."""
    if "=" not in name and "=" not in root:
        return ()
    above = root.split("/")
    first = len(above)
    while first and PARTITION.fullmatch(above[first - 1]):
        first -= 1
    matches = filter(None, map(PARTITION.fullmatch, [*above[first:], *name.split("/")[:-1]]))
    return tuple({unquote(match[1]): None if match[2] == _NULL else unquote(match[2]) for match in matches}.items())


def with_partition(parser: RecordParser, source: Source) -> RecordParser:
    """Give a parser that adds the source's fields to each record, or the same one if it wants none of them."""
    fields = dict(source.partition)
    wanted = {name: fields[name] for name in paths_to_read(parser, fields) if name in fields}
    return _PartitionParser(parser, wanted) if wanted else parser


class _PartitionParser(RecordParser):
    """A record's own field of the same name comes first."""

    def __init__(self, inner: RecordParser, fields: dict[str, str | None]) -> None:
        self._inner, self._fields = inner, fields
        self.paths, self.further_paths = inner.paths, inner.further_paths
        self.compared_paths = getattr(inner, "compared_paths", inner.further_paths or ())

    def parse(self, record: Mapping[str, Any]) -> Any:
        return self._inner.parse({**self._fields, **record})
