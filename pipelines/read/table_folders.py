"""Folders that hold one table in many files: their partitions, and their own lists of files.

A partition is a folder such as `lang=en/`, as Hive, Spark and pyarrow write it. It gives a field to each record in it.

A folder that lists its files may also hold old ones, which are no longer part of the data. `save_to_disk`, Delta Lake
and Spark's streaming sink are read by their lists. Iceberg, Hudi and Paimon tables are refused.
"""

import contextlib
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from formats import storage
from formats.storage import FileInfo, urls
from pipelines.read.arrow_rows import Cell, kept_keys
from pipelines.read.records import Page, ParserWrapper, RecordParser, paths_to_read
from schemas.errors import InputError, StorageError
from schemas.sources import PartitionFields, Source

_PARTITION = re.compile(r"([^=]+)=([^=]*)", re.DOTALL)
_NULL = "__HIVE_DEFAULT_PARTITION__"
# What marks a folder, with the folder as the first group.
_MARKER = re.compile(
    r"(.*?)/(state\.json|dataset_dict\.json|(_delta_log|_spark_metadata|\.hoodie)/.*|metadata/v?\d[^/]*\.metadata\.json.*"
    r"|snapshot/snapshot-\d+)",
    re.DOTALL,
)
_TABLE_FILE = re.compile(r"\.(parquet|orc|avro)$")
_ICEBERG_VERSION = re.compile(r"/metadata/(v\d+|\d+-[^/]+?)(\.gz)?\.metadata\.json(\.gz)?$")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_DELTA_FILE = re.compile(r"(\d{20})\.(?:json|(checkpoint)(?:\.\d{10}\.(\d{10}))?\.parquet)")
_DELTA_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "vacuumProtocolCheck"}
_BY_SPARK = (
    "Have Spark write its rows anew, and give that folder: spark.read.format({!r}).load({!r}).write.parquet(NEW)"
)
_BY_PYICEBERG = (
    "Write its current rows to a new file, and give that. With pyiceberg: "
    "pyarrow.parquet.write_table(catalog.load_table(NAME).scan().to_arrow(), 'rows.parquet')"
)


def partition_fields(root: str, name: str) -> PartitionFields:
    """Give the fields of the folders in a file's `name` below `root`, and of the partitions that `root` ends in."""
    if "=" not in name and "=" not in root:
        return ()
    above = root.split("/")
    first = len(above)
    while first and _PARTITION.fullmatch(above[first - 1]):
        first -= 1
    matches = filter(None, map(_PARTITION.fullmatch, [*above[first:], *name.split("/")[:-1]]))
    return tuple({unquote(match[1]): None if match[2] == _NULL else unquote(match[2]) for match in matches}.items())


def with_partition(parser: RecordParser, source: Source) -> RecordParser:
    """Give a parser that adds the source's fields to each record, or the same one if it wants none of them."""
    fields = dict(source.partition)
    wanted = {name: fields[name] for name in paths_to_read(parser, fields) if name in fields}
    return _PartitionParser(parser, wanted) if wanted else parser


class _PartitionParser(ParserWrapper):
    """A record's own field of the same name comes first."""

    def __init__(self, inner: RecordParser, fields: dict[str, str | None]) -> None:
        super().__init__(inner)
        kept = kept_keys(inner, fields)
        self._fields = {name: value and Cell(value) if name in kept else value for name, value in fields.items()}

    def parse(self, record: Mapping[str, Any]) -> Any:
        return self.inner.parse({**self._fields, **record})

    def parse_page(self, page: Page) -> Any:
        return self.inner.parse_page(page._replace(fields={**self._fields, **page.fields}))


class FileList(NamedTuple):
    """`files` has the URL of each file of the `folder`, with its partition's fields where the list gives them."""

    folder: str
    title: str
    files: dict[str, PartitionFields | None]


def find_lists(root: str, files: Sequence[str], is_listed_whole: bool) -> list[FileList]:
    """Find the lists that these files below `root` come under, the outermost first."""
    marked = {match[1] for match in map(_MARKER.fullmatch, files) if match and len(match[1]) >= len(root)}
    # A glob may hide the markers, and so does an INPUT inside a table. Each look at a remote folder is some requests,
    # which only files that are named as a table's are worth.
    is_local = storage.is_local(root)
    tables = {urls.parent(url) for url in files if _TABLE_FILE.search(url) and (is_local or _UUID.search(url))}
    likely = {above for folder in tables for above in _possible_tables(folder, root)}
    likely |= {urls.parent(url) for url in files if url.endswith(".arrow")}
    if not is_listed_whole and any(url.endswith(".arrow") for url in files):
        likely.add(root)
    unseen = {folder for folder in likely if not is_listed_whole or len(folder) < len(root)}

    def look(folder: str) -> FileList | None:
        with contextlib.suppress(*[StorageError] * (len(folder) < len(root))):  # A user may lack the right to look up.
            return _list_of(folder)
        return None

    return list(filter(None, storage.in_parallel(look, sorted(marked | unseen), root)))


def _possible_tables(folder: str, root: str) -> Iterator[str]:
    """Yield the folder and those above it: up to `root`, and on while they are named as a part of a table."""
    while not folder.endswith("/"):
        name = urls.base_name(folder)
        if not _PARTITION.fullmatch(name):
            yield folder
            if len(folder) <= len(root) and name != "data" and not name.startswith("bucket-"):
                return
        folder = urls.parent(folder)


def refuse_in_archive(url: str, paths: Iterable[str]) -> None:
    """Refuse an archive of such a folder, whose list is not read there."""
    names = [f"/{path}" for path in paths]
    has_arrow = any(name.endswith(".arrow") for name in names)
    for match in filter(None, map(_MARKER.fullmatch, names)):
        if has_arrow or not match[2].endswith(("state.json", "dataset_dict.json")):
            raise InputError(
                f"{url} holds a folder that lists its own files, in {match[0][1:]}. Unpack it, and give the folder."
            )


def _list_of(folder: str) -> FileList | None:
    def below(name: str, glob: str = "") -> list[FileInfo]:
        return storage.walk(f"{folder}/{name}", glob)

    if log := below("_delta_log"):
        return _explaining(_delta, folder, log)
    if any(_ICEBERG_VERSION.search(file.url) for file in below("metadata", "*.metadata.json*")):
        raise _refusal(folder, "an Iceberg table", _BY_PYICEBERG)  # Only its catalog knows the current version.
    if storage.stat(f"{folder}/.hoodie") or storage.stat(f"{folder}/.hoodie_partition_metadata"):
        raise _refusal(folder, "a Hudi table", _BY_SPARK.format("hudi", folder))
    if storage.stat(f"{folder}/schema/schema-0") and below("snapshot"):
        raise _refusal(folder, "a Paimon table", _BY_SPARK.format("paimon", folder))
    if log := below("_spark_metadata"):
        return _explaining(_spark_sink, folder, log)
    return _explaining(_saved_dataset, folder) or _explaining(_saved_splits, folder)


def _explaining(read: Callable[..., FileList | None], folder: str, *arguments: Any) -> FileList | None:
    try:
        return read(folder, *arguments)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OSError) as error:
        raise InputError(
            f"{folder} lists its own files, and the list is cut short or damaged ({error!r}). Copy or save it again."
        ) from None


def _refusal(folder: str, what: str, remedy: str) -> InputError:
    return InputError(f"{folder} is {what}, whose files also hold rows that were deleted or replaced. {remedy}")


def _json_with(url: str, key: str) -> Any:
    """Give a key's value in a JSON file, or None where there is no such file or it is another program's."""
    found = storage.stat(url)
    if found is None or found.is_folder or found.size > 64 << 20:
        return None
    data = storage.read(url)
    return json.loads(data).get(key) if f'"{key}"'.encode() in data else None


def _saved_dataset(folder: str) -> FileList | None:
    entries = _json_with(f"{folder}/state.json", "_data_files")
    if entries is None:
        return None
    return FileList(folder, "state.json", {f"{folder}/{entry['filename']}": None for entry in entries})


def _saved_splits(folder: str) -> FileList | None:
    splits = _json_with(f"{folder}/dataset_dict.json", "splits")
    if splits is None:
        return None
    files: dict[str, PartitionFields | None] = {}
    for split in splits:
        saved = _saved_dataset(f"{folder}/{split}")
        files |= saved.files if saved else {f"{folder}/{split}/state.json": None}  # It is then reported as missing.
    return FileList(folder, "dataset_dict.json", files)


def _spark_sink(folder: str, log: list[FileInfo]) -> FileList:
    """Each batch lists the files that it added, by the URLs that they had then. So only their ends are compared."""
    batches = [file.url for file in log if re.fullmatch(r"\d+(\.compact)?", urls.base_name(file.url))]
    files: dict[str, PartitionFields | None] = {}
    for data in storage.in_parallel(storage.read, batches, folder):
        for line in filter(None, data.splitlines()[1:]):
            *above, name = unquote(json.loads(line)["path"]).split("/")
            while above and _PARTITION.fullmatch(above[-1]) and not folder.endswith(f"/{above[-1]}"):
                name = f"{above.pop()}/{name}"
            files[f"{folder}/{name}"] = None
    return FileList(folder, "_spark_metadata", files)


def _delta(folder: str, log: list[FileInfo]) -> FileList:
    """Replay the log from its last checkpoint."""
    live: dict[str, dict[str, Any]] = {}
    protocol: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    for actions in storage.in_parallel(_delta_actions, _delta_steps(folder, log), folder):
        for action in actions:  # One version may remove a file, and add it again with some rows deleted.
            if removed := action.get("remove"):
                live.pop(unquote(removed["path"]), None)
        for action in actions:
            if added := action.get("add"):
                live[unquote(added["path"])] = added
            protocol, metadata = action.get("protocol") or protocol, action.get("metaData") or metadata
    if unknown := sorted(set(protocol.get("readerFeatures") or ()) - _DELTA_FEATURES):
        raise _unread_delta(folder, f"the feature {unknown[0]}")
    if dict(metadata.get("configuration") or {}).get("delta.columnMapping.mode", "none") != "none":
        raise _unread_delta(folder, "column mapping")
    if any(added.get("deletionVector") for added in live.values()):
        raise _unread_delta(folder, "deletion vectors")
    if any(re.match(r"/|[\w+.-]+:/", path) for path in live):
        raise _unread_delta(folder, "files outside its folder")
    files: dict[str, PartitionFields | None] = {}
    for path, added in live.items():
        values = dict(added.get("partitionValues") or {})
        files[f"{folder}/{path}"] = tuple((name, values[name] or None) for name in sorted(values))
    return FileList(folder, "_delta_log", files)


def _unread_delta(folder: str, feature: str) -> InputError:
    return _refusal(folder, f"a Delta table with {feature}", _BY_SPARK.format("delta", folder))


def _delta_steps(folder: str, log: list[FileInfo]) -> list[str]:
    """List the parts of the last whole checkpoint, and each commit after it."""
    commits: dict[int, str] = {}
    checkpoints: dict[tuple[int, int], list[str]] = {}
    for file in log:
        if match := _DELTA_FILE.fullmatch(file.url.removeprefix(f"{folder}/_delta_log/")):
            if match[2]:
                checkpoints.setdefault((int(match[1]), int(match[3] or 1)), []).append(file.url)
            else:
                commits[int(match[1])] = file.url
    start = max((key for key, parts in checkpoints.items() if len(parts) == key[1]), default=(-1, 0))
    versions = range(start[0] + 1, max([*commits, start[0], 0]) + 1)
    if (missing := next((version for version in versions if version not in commits), None)) is not None:
        raise InputError(
            f"{folder} is a Delta table whose log lacks version {missing}, or has a kind of checkpoint that is not "
            f"read. Copy the table again. Or else: {_BY_SPARK.format('delta', folder)}"
        )
    return [*checkpoints.get(start, ()), *(commits[version] for version in versions)]


def _delta_actions(url: str) -> list[dict[str, Any]]:
    if url.endswith(".json"):
        return [json.loads(line) for line in storage.read(url).splitlines() if line.strip()]
    import pyarrow.parquet

    checkpoint = pyarrow.parquet.ParquetFile(io.BytesIO(storage.read(url)))
    columns = ["add.path", "add.partitionValues", "add.deletionVector", "protocol", "metaData.configuration"]
    actions: list[dict[str, Any]] = checkpoint.read(columns).to_pylist()
    return actions
