"""From the inputs to a tokenizer's files and its report."""

import json
from collections.abc import Callable, Mapping, Sequence

import xxhash

from formats import storage
from formats.dataset.layout import Layout
from formats.dataset.manifest import parse_location
from formats.storage import urls
from formats.tokenizer import Tokenizer
from formats.tokenizer.chat import CHATML, CHATML_MARKERS
from formats.tokenizer.engines import HuggingFace
from formats.tokenizer.export import transformers_files
from formats.tokenizer.resolve import resolve_tokenizer
from formats.tokenizer.tiktoken import tokenizer_json
from pipelines.encode import fidelity
from pipelines.learn.vocabulary.config import TokenizerConfig
from pipelines.learn.vocabulary.folder import CONFIG_FILE, TRAINING_KEY, settings_key
from pipelines.learn.vocabulary.held_out import Group
from pipelines.learn.vocabulary.merges import learn_tokens
from pipelines.learn.vocabulary.pattern import choose_pattern
from pipelines.learn.vocabulary.sample import draw_sample
from pipelines.read.inputs import find_sources
from schemas.errors import InputError, TokenizerError, TokenmillError
from schemas.reporter import Reporter, WarningKeeper
from schemas.sources import Source
from schemas.units import format_size
from schemas.vocabulary import SourceCompression, TokenizerResult

_LEAST_BYTES_AN_ID = 100
_NOTABLE_LOSS = 0.01


def train(
    config: TokenizerConfig, reporter: WarningKeeper, sampled: Callable[[dict[str, str]], None]
) -> tuple[TokenizerResult, dict[str, str]]:
    """Give the result and the files. `sampled` gets the hashes of all that decides them, before the training."""
    pattern = choose_pattern(config.split_pattern)
    others = {_shown(name): _other_tokenizer(name, reporter) for name in config.compare}
    sources = _sources(config, reporter)
    sample = draw_sample(config, sources, reporter)
    hashes = sum(map(xxhash.xxh3_128_intdigest, sample.passages)) % 2**128  # Their order decides nothing.
    sampled(training := settings_key(config) | {"sample": f"{hashes:032x}"})

    tokens = learn_tokens(sample.passages, config.vocab_size, pattern, config.specials, reporter)
    specials = {token: number for number, token in enumerate(config.specials, len(tokens))}
    tokenizer = _tokenizer(config, tokens, pattern, specials)
    size = sum(group.sample_bytes for group in sample.groups)
    if size < _LEAST_BYTES_AN_ID * (len(tokens) - 256):
        reporter.warn(
            f"{format_size(size)} of text is little for {config.vocab_size:,} ids, so many tokens are of words that "
            "it has only once or twice. Give more text, or a smaller --vocab-size."
        )
    rows = _measure(sample.groups, tokenizer, others, reporter)
    weights = [group.estimated for group in sample.groups]
    result = TokenizerResult(
        url=urls.normalize(config.output),
        vocab_size=tokenizer.info.vocab_size,
        special_tokens=specials,
        eos=config.eos,
        split_pattern=pattern,
        files=len(sources),
        records=sample.records,
        rejected=sample.rejected,
        dropped_by=sample.dropped_by,
        sample_bytes=size,
        held_out_bytes=sum(row.held_out_bytes for row in rows),
        bytes_per_token=_overall([row.bytes_per_token for row in rows], weights),
        compared={
            name: rate for name in others if (rate := _overall([row.compared.get(name) for row in rows], weights))
        },
        sources=rows,
        warnings=reporter.warnings,
    )
    return result, _files(tokenizer, training, reporter)


def _shown(name: str) -> str:
    return name if storage.is_local(name) else urls.public_url(name)


def _other_tokenizer(name: str, reporter: Reporter) -> Tokenizer:
    try:
        return resolve_tokenizer(name, bos="none", eos="none", warn=reporter.warn)
    except TokenmillError as error:
        raise TokenizerError(f"--compare {_shown(name)}: {error}") from None


def _sources(config: TokenizerConfig, reporter: Reporter) -> list[Source]:
    try:
        inputs = find_sources(config.inputs, config.val, reading=config.as_pack.reading)
    except InputError:
        for root, _ in map(parse_location, (*config.inputs, *config.val)):
            if (found := storage.stat(root)) and found.is_folder and storage.stat(Layout(root).manifest()):
                raise InputError(
                    f"{root} is a packed dataset, and a tokenizer is trained on text. Give its raw files, or run "
                    f"`tokenmill export {root} --to jsonl --output TEXT` and give TEXT/train as INPUT."
                ) from None
        raise
    for warning in inputs.warnings:
        reporter.warn(warning)
    return inputs.sources


def _tokenizer(config: TokenizerConfig, tokens: list[bytes], pattern: str, specials: Mapping[str, int]) -> Tokenizer:
    data = tokenizer_json({token: rank for rank, token in enumerate(tokens)}, pattern, specials)
    frame = {"eos_id": specials[config.eos], "bos_id": specials.get(config.start_token or "")}
    return Tokenizer.create({"tokenizer.json": data}, HuggingFace(data, (), lowercase=False), **frame)


def _files(tokenizer: Tokenizer, training: Mapping[str, str], reporter: Reporter) -> dict[str, str]:
    files = {name: data.decode() for name, data in transformers_files(tokenizer, reporter.warn).items()}
    config = json.loads(files[CONFIG_FILE]) | {TRAINING_KEY: training}
    if tokenizer.engine.specials.keys() >= {*CHATML_MARKERS}:
        config["chat_template"] = CHATML
    return files | {CONFIG_FILE: json.dumps(config, indent=2) + "\n"}


def _measure(
    groups: Sequence[Group], tokenizer: Tokenizer, others: Mapping[str, Tokenizer], reporter: Reporter
) -> list[SourceCompression]:
    texts = [[passage.decode() for passage in group.held_out] for group in groups]
    if not any(texts):
        reporter.warn("The inputs are too short to hold text out, so nothing was measured. Give some with --val.")
    for name, other in others.items():
        found = fidelity.measure(other, [text for own in texts for text in own[:16]])
        if found.lost_share > _NOTABLE_LOSS:
            reporter.warn(f"{name} loses {found.lost_share:.0%} of the characters, which raises its bytes a token.")
    return [
        SourceCompression(
            source=group.name,
            files=len(group.sources),
            sample_bytes=group.sample_bytes,
            held_out_bytes=sum(map(len, group.held_out)),
            bytes_per_token=_bytes_per_token(tokenizer, own) if own else None,
            compared={name: _bytes_per_token(other, own) for name, other in others.items() if own},
        )
        for group, own in zip(groups, texts, strict=True)
    ]


def _bytes_per_token(tokenizer: Tokenizer, texts: list[str]) -> float:
    return sum(len(text.encode()) for text in texts) / max(sum(map(len, tokenizer.engine.encode(texts))), 1)


def _overall(rates: Sequence[float | None], sizes: Sequence[float]) -> float | None:
    """Give the bytes a token of all sources together. Small ones have more than their share of the held-out text."""
    measured = [(size, size / rate) for rate, size in zip(rates, sizes, strict=True) if rate]
    return sum(size for size, _ in measured) / sum(tokens for _, tokens in measured) if measured else None
