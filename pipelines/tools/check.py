"""`tokenmill check`: what a pack would make of a corpus, from a sample, before any of it is written."""

import time
from collections import Counter
from collections.abc import Sequence

from formats.machine import available_cores
from formats.text import bracketed, passages
from formats.tokenizer import Tokenizer
from pipelines.encode import fidelity
from pipelines.encode.choice import choose_accelerator, choose_recipe, choose_tokenizer, make_encoder
from pipelines.encode.encoder import TokenizingEncoder
from pipelines.encode.sample import Sample, draw_sample
from pipelines.read.inputs import find_sources
from pipelines.read.pieces import format_of
from pipelines.read.records import RecordBatch
from schemas.errors import InputError, require_extra
from schemas.pack import PackConfig
from schemas.reporter import WarningKeeper
from schemas.results import CheckResult, Projection, RoundTrip
from schemas.sources import Source

_START_UP = 2.0  # Seconds, about, for Beam and the tokenizer to load.
_READ_RATE = 500e6  # Characters a second, about, that one core reads and parses.


def check(config: PackConfig, reporter: WarningKeeper) -> CheckResult:
    require_extra("pack", "`tokenmill check`", "isal", "pyarrow")
    inputs = find_sources(config.inputs, config.val)
    for message in inputs.warnings:
        reporter.warn(message)
    tokenizer = choose_tokenizer(config, reporter.warn)
    encoder = make_encoder(choose_recipe(config), tokenizer)
    sample = draw_sample(inputs.sources, encoder, config.max_record_size, thorough=True)
    _check_rejects(sample, reporter)
    found = fidelity.measure(tokenizer, sample.texts)
    if warning := fidelity.loss_warning(tokenizer, sample.texts, found):
        reporter.warn(warning)

    size = sum(source.size for source in inputs.sources)
    before, after = fidelity.marked(tokenizer, fidelity.excerpt(tokenizer, found.worst or sample.texts[0]))
    if config.kind == "text":
        example, added_tokens = _text_example(tokenizer, before, after)
    else:
        example, added_tokens = _masked_example(tokenizer, encoder, sample, before, after)
    tokens = round(sample.characters * found.tokens / found.characters + sample.records * added_tokens)
    return CheckResult(
        files=len(inputs.sources),
        bytes=size,
        passed_over=len(inputs.passed_over),
        sampled_records=sample.read,
        fields=_fields(sample.sources),
        example=example,
        unknown_rate=found.unknown_rate,
        lost_share=found.lost_share,
        dropped_characters=_dropped_ascii(tokenizer),
        bytes_per_token=found.bytes / max(found.tokens, 1),
        projected=_projection(config, tokenizer, sample, size, tokens),
        warnings=reporter.warnings,
    )


def _check_rejects(sample: Sample, reporter: WarningKeeper) -> None:
    if not sample.texts:
        cause = sample.first_reject() if sample.rejects else "the sampled records are empty"
        raise InputError(f"No usable record in the sample: {cause}.")
    if sample.rejects:
        reporter.warn(
            f"{len(sample.rejects):,} of {sample.read:,} sampled records are bad, and stop a pack that lacks "
            f"--on-error skip. The first: {sample.first_reject()}."
        )


def _text_example(tokenizer: Tokenizer, before: str, after: str) -> tuple[RoundTrip, float]:
    """Frame a round trip in BOS and EOS, and count the tokens that they add to a document."""
    frame = tokenizer.info.bos_id, tokenizer.info.eos_id
    bos, eos = ("" if token is None else tokenizer.engine.vocabulary[token] for token in frame)
    return RoundTrip(before=before, after=f"{bos}{after}{eos}"), bool(bos) + bool(eos)


def _masked_example(
    tokenizer: Tokenizer, encoder: TokenizingEncoder, sample: Sample, before: str, after: str
) -> tuple[RoundTrip, float]:
    """Add a whole document to a round trip, and measure the tokens that framing or a template adds to one."""
    batch = RecordBatch(values=sample.values, lines=list(range(len(sample.values))))
    documents = encoder.encode(batch)
    if not len(documents):
        raise InputError(f"No sampled record gives a document: {batch.rejects[0][1]}.")
    text_tokens = sum(len(tokenizer.encode(text)) for value in batch.values for text in encoder.texts(value))
    first = documents.slice(0, 1)
    shown = bracketed(passages(tokenizer.decode, first.tokens[:400], first.targets, first.prefix))
    return RoundTrip(before=before, after=after, document=shown), (len(documents.tokens) - text_tokens) / len(documents)


def _dropped_ascii(tokenizer: Tokenizer) -> str:
    characters = map(chr, range(128))
    return "".join(letter for letter in characters if letter in fidelity.measure(tokenizer, [f"a{letter}a"]).lost)


def _projection(config: PackConfig, tokenizer: Tokenizer, sample: Sample, size: int, tokens: int) -> Projection:
    engine = choose_accelerator(config, tokenizer, sample.texts, size) or tokenizer.engine
    started = time.perf_counter()
    engine.encode(sample.texts)
    seconds_a_character = (time.perf_counter() - started) / sum(map(len, sample.texts)) + 1 / _READ_RATE
    cores = config.workers or available_cores()
    return Projection(
        documents=round(sample.records),
        tokens=tokens,
        bytes=round(tokens * tokenizer.info.token_width + 16 * sample.records),
        seconds=_START_UP + sample.characters * seconds_a_character / cores,
        cores=cores,
    )


def _fields(sources: Sequence[Source]) -> list[str]:
    """List the fields of some sources' first records, the commonest first."""
    stride = -(-len(sources) // 16)
    found = Counter(name for source in sources[::stride] for name in format_of(source).fields(source))
    return [name for name, _ in found.most_common(40)]
