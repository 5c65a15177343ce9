"""Find and recognise the files that are given to `tokenmill import`, and cut them into pieces."""

import re
from collections.abc import Iterable, Sequence

from formats import storage
from formats.peers import datatrove, llmc, megatron, modalities
from formats.peers.parquet import KIND_KEY
from formats.sniff import HEAD_SIZE, Content, sniff
from formats.storage import FileInfo, urls
from pipelines.read import parquet
from pipelines.read.file_format import FileRank
from pipelines.read.folders import rank_of
from pipelines.read.inputs import Inputs, find_sources
from pipelines.read.pieces import cut_records, format_of
from schemas.errors import InputError
from schemas.manifest import Kind, TokenizerInfo
from schemas.sources import DEFAULT_READING, Piece, ReadingOptions, Source

_TOKEN_SUFFIXES = (".bin", ".pbin", ".ds")
_KINDS: dict[bytes, Kind] = {b"chat": "chat", b"pairs": "pairs"}
_INPUTS_ENDING, _TARGETS_ENDING = megatron.INPUTS + ".bin", megatron.TARGETS + ".bin"


def find_token_files(inputs: Iterable[str], val: Iterable[str], reading: ReadingOptions = DEFAULT_READING) -> Inputs:
    train_urls = [url for pattern in inputs for url in _spelled_out(pattern)]
    val_urls = [url for pattern in val for url in _spelled_out(pattern)]
    found = find_sources(train_urls, val_urls, _rank_for_tokens, reading)
    raw: set[Source] = set()
    if any(source.url.endswith(_TOKEN_SUFFIXES) for source in found.sources):
        # In a folder of token files, JSONL is the raw text that they were made from.
        named = {*train_urls, *val_urls}
        others = (source for source in found.sources if not source.url.endswith(_TOKEN_SUFFIXES))
        raw = {source for source in others if source.url not in named}
    sources = [source for source in found.sources if source not in raw]
    names = {source.name for source in sources}
    unused = [*found.passed_over, *sorted(source.name for source in raw)]
    return Inputs(sources, [name for name in unused if _main_file(name) not in names], found.warnings)


def _main_file(path: str) -> str:
    """Name the file of tokens that an index, or another companion, belongs to."""
    return re.sub(r"\.idx$", ".bin", re.sub(r"\.ds\.(index|loss|metadata)$", ".ds", path))


def companions_of(url: str) -> list[str]:
    """Name the indexes and other files that a file of tokens may have beside it."""
    if url.endswith(".ds"):
        return [f"{url}.{suffix}" for suffix in ("index", "loss", "metadata")]
    return [url.removesuffix(".bin") + ".idx"] if url.endswith(".bin") else []


def _spelled_out(pattern: str) -> list[str]:
    """List the files that an INPUT stands for: Megatron's users name a dataset by its index or by a prefix."""
    url = urls.normalize(pattern)
    for candidates in ([_main_file(url)], [url + ".bin"], [url + _INPUTS_ENDING, url + _TARGETS_ENDING]):
        if all(map(storage.stat, candidates)):
            return candidates
    return [_main_file(url)]


def _rank_for_tokens(file: FileInfo, name: str) -> FileRank | None:
    if name.endswith(_TOKEN_SUFFIXES):
        return FileRank.RECORDS
    return rank_of(file, name) if _main_file(name) == name else None


class TokenSources:
    """The sources of an import, among which a pair of Megatron datasets counts as one: its inputs."""

    def __init__(self, found: Sequence[Source], tokenizer: TokenizerInfo) -> None:
        self._tokenizer = tokenizer
        self._targets = _targets_by_inputs(found)
        absorbed = set(self._targets.values())
        self.sources = [source for source in found if source not in absorbed]
        alone = [source.url for source in self.sources if source.url not in self._targets]
        if self._targets and alone:
            raise InputError(
                f"{alone[0]} is not half of an inputs and targets pair, as other sources are. Import it on its own."
            )

    def kind(self) -> Kind:
        if self._targets:
            return "pairs"
        if isinstance(format_of(self.sources[0]), parquet.Parquet):
            return _KINDS.get(parquet.metadata(self.sources[0]).get(KIND_KEY, b""), "text")
        return "text"

    def cut(self, source: Source, task_size: int) -> list[Piece]:
        if source.member:
            return cut_records(source, task_size)
        content = sniff(storage.read(source.address, 0, HEAD_SIZE), source.name)
        if content is Content.LLMC:
            return llmc.cut(source, task_size, self._tokenizer)
        if source.url.endswith(".bin"):
            return megatron.cut(source, task_size, self._targets.get(source.url))
        if source.url.endswith(".ds"):
            return datatrove.cut(source, task_size)
        if source.url.endswith(".pbin") or content is Content.BINARY:
            return modalities.cut(source, task_size)
        return cut_records(source, task_size)


def _targets_by_inputs(sources: Sequence[Source]) -> dict[str, Source]:
    """Map the URL of each Megatron dataset of inputs to the dataset of its targets, where that is a source too."""
    by_url = {source.url: source for source in sources}
    stems = [url.removesuffix(_INPUTS_ENDING) for url in by_url if url.endswith(_INPUTS_ENDING)]
    return {stem + _INPUTS_ENDING: by_url[stem + _TARGETS_ENDING] for stem in stems if stem + _TARGETS_ENDING in by_url}
