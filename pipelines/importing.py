"""Recognise the files given to `tokenmill import`, and plan their pieces. The graph is that of `pack`."""

import re
from collections.abc import Callable, Sequence

from formats import storage, urls
from formats.peers import datatrove, llmc, megatron, modalities, read_documents
from formats.peers.parquet import KIND_KEY
from formats.sniff import HEAD_SIZE, Content, sniff
from formats.storage import FileInfo
from formats.tokenizer import Tokenizer
from formats.tokenizer.resolve import resolve_tokenizer
from pipelines import parquet
from pipelines.inputs import Inputs, find_sources, holds_records
from pipelines.plan import Cutter, cut_records
from pipelines.reading import is_parquet
from schemas.errors import InputError
from schemas.job import Piece, Recipe, Source
from schemas.manifest import Kind, TokenizerInfo
from schemas.pack import ImportConfig

_TOKEN_SUFFIXES = (".bin", ".pbin", ".ds")
_KINDS: dict[bytes, Kind] = {b"chat": "chat", b"pairs": "pairs"}


def _main_file(path: str) -> str:
    """The file of tokens that an index, or another companion, belongs to."""
    return re.sub(r"\.idx$", ".bin", re.sub(r"\.ds\.(index|loss|metadata)$", ".ds", path))


def _spelled_out(pattern: str) -> list[str]:
    """What a SOURCE stands for: Megatron's users name a dataset by its index or by a prefix."""
    url = urls.normalize(pattern)
    for suffixes in ([], [".bin"], [megatron.INPUTS + ".bin", megatron.TARGETS + ".bin"]):
        candidates = [url + suffix for suffix in suffixes] or [_main_file(url)]
        if all(map(storage.stat, candidates)):
            return candidates
    return [_main_file(url)]


def find_token_files(config: ImportConfig) -> Inputs:
    def wanted(file: FileInfo, name: str) -> bool:
        return name.endswith(_TOKEN_SUFFIXES) or (_main_file(name) == name and holds_records(file, name))

    inputs, val = ([url for pattern in group for url in _spelled_out(pattern)] for group in (config.inputs, config.val))
    found = find_sources(inputs, val, wanted)
    if any(source.url.endswith(_TOKEN_SUFFIXES) for source in found.sources):
        # In a folder of token files, JSONL is the raw text that they were made from.
        raw = {s for s in found.sources if not s.url.endswith(_TOKEN_SUFFIXES) and s.url not in (*inputs, *val)}
        found.sources = [source for source in found.sources if source not in raw]
        found.passed_over += sorted(source.name for source in raw)
    names = {source.name for source in found.sources}
    found.passed_over = [name for name in found.passed_over if _main_file(name) not in names]
    return found


def import_tokenizer(config: ImportConfig) -> Tokenizer:
    if config.tokenizer is not None:
        return resolve_tokenizer(config.tokenizer, eos=config.eos)
    assert config.vocab_size is not None
    return Tokenizer.stand_in(config.vocab_size, config.eos_id)


def plan_import(
    config: ImportConfig, sources: Sequence[Source], tokenizer: TokenizerInfo
) -> tuple[Recipe, list[Source], Cutter]:
    """The recipe, the sources (a pair of Megatron datasets counts as one), and what cuts each into pieces."""
    by_url = {source.url: source for source in sources}
    ending = megatron.INPUTS + ".bin"
    twins = {s.url: s.url.removesuffix(ending) + megatron.TARGETS + ".bin" for s in sources if s.url.endswith(ending)}
    targets = {url: by_url[twin] for url, twin in twins.items() if twin in by_url}
    absorbed = {source.url for source in targets.values()}
    sources = [source for source in sources if source.url not in absorbed]
    if targets and (alone := [source.url for source in sources if source.url not in targets]):
        raise InputError(
            f"{alone[0]} is not half of an inputs and targets pair, as other sources are. Import it on its own."
        )
    kind: Kind = "pairs" if targets else "text"
    if not targets and is_parquet(sources[0]):
        kind = _KINDS.get(parquet.metadata(sources[0]).get(KIND_KEY, b""), "text")

    def cut(source: Source, task_size: int) -> list[Piece]:
        content = sniff(storage.read(source.url, 0, HEAD_SIZE), source.name)
        if content is Content.LLMC:
            return llmc.cut(source, task_size, tokenizer)
        if source.url.endswith(".bin"):
            return megatron.cut(source, task_size, targets.get(source.url))
        if source.url.endswith(".ds"):
            return datatrove.cut(source, task_size)
        if source.url.endswith(".pbin") or content is Content.BINARY:
            return modalities.cut(source, task_size)
        return cut_records(source, task_size)

    shared = {name: getattr(config, name) for name in ("task_size", "shard_size", "val_fraction", "append_eos")}
    return Recipe(command="import", kind=kind, fields=(config.ids_field,), **shared), sources, cut


def warn_if_open_ended(config: ImportConfig, piece: Piece, eos: int | None, warn: Callable[[str], None]) -> None:
    """A token file does not say whether its documents end in EOS, and a model that sees none never learns to stop."""
    if config.append_eos or eos is None or piece.layout is None or piece.layout["format"] == "llmc":
        return
    for documents in read_documents(piece, config.max_record_size):
        if len(documents.tokens) and not (documents.tokens[documents.offsets[1:] - 1] == eos).any():
            warn(f"The first documents of {piece.source.name} do not end in EOS (id {eos}). --append-eos adds it.")
        return
