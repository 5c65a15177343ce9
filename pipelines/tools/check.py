"""`tokenmill check`: what a pack would make of a corpus, from a sample, before any of it is written."""

import contextlib
import time

from formats.machine import available_cores
from formats.tokenizer import Tokenizer
from pipelines.curate.choice import choose_curation, require_numba
from pipelines.curate.selection.functions import UserFunction
from pipelines.curate.selection.selector import Selector, absence_message, idle_warnings
from pipelines.encode import fidelity
from pipelines.encode.choice import choose_accelerator, choose_recipe, choose_tokenizer, make_encoder
from pipelines.encode.sample import Sample, draw_sample
from pipelines.job.packing.process import MapProcesses, Send
from pipelines.read.inputs import find_sources
from pipelines.read.pieces import common_fields
from pipelines.tools.forecast import Forecast, forecast
from pipelines.tools.trial import try_picks
from schemas.errors import InputError, require_extra
from schemas.pack import PackConfig
from schemas.reporter import Relay, WarningKeeper
from schemas.results import CheckResult, Projection, RoundTrip
from schemas.rules import most_dropped_warning

_START_UP = 2.0  # Seconds, about, for Beam and the tokenizer to load.
_READ_RATE = 500e6  # Characters a second, about, that one core reads and parses.


def check(config: PackConfig, reporter: WarningKeeper) -> CheckResult:
    require_extra("pack", "`tokenmill check`", "isal", "pyarrow")
    require_numba(config)
    if not config.maps:
        return _check(config, reporter)
    with contextlib.closing(MapProcesses()) as processes:
        return processes.call(_check_mapped, config, hear=reporter.warn)


def _check_mapped(config: PackConfig, warn: Send) -> CheckResult:
    return _check(config, WarningKeeper(Relay(lambda method, message: warn(message))))


def _check(config: PackConfig, reporter: WarningKeeper) -> CheckResult:
    inputs = find_sources(config.inputs, config.val, reading=config.reading)
    for message in inputs.warnings:
        reporter.warn(message)
    tokenizer = choose_tokenizer(config, reporter.warn)
    curation = choose_curation(config, tokenizer, reporter.warn)
    recipe = choose_recipe(config, (UserFunction(name).identity for name in config.maps))
    encoder = make_encoder(recipe, tokenizer)
    selector = Selector.of(encoder, recipe)
    sample = draw_sample(inputs.sources, encoder, selector.parser, config.max_record_size, thorough=True)
    if selector.absent_fields and sample.read:
        raise InputError(absence_message(selector.absent_fields, "in the sample", inputs.sources, encoder.paths))
    _check_rejects(sample, reporter)
    for message in idle_warnings(recipe.where, selector.idle_conditions, "in the sample"):
        reporter.warn(message)
    found = fidelity.measure(tokenizer, sample.texts)
    if warning := fidelity.loss_warning(tokenizer, sample.texts, found):
        reporter.warn(warning)

    size = sum(source.size for source in inputs.sources)
    before, after = fidelity.marked(tokenizer, fidelity.excerpt(tokenizer, found.worst or sample.texts[0]))
    if config.kind == "text":
        if warning := sample.spelled_warning(encoder):
            reporter.warn(warning)
        example, added_tokens = _text_example(tokenizer, before, after)
        tokens = round(sample.characters * found.tokens / found.characters + sample.records * added_tokens)
        seconds = _seconds_to_tokenize(config, tokenizer, sample, size)
    else:
        trial = try_picks(sample.picks, encoder, tokenizer, config.on_dropped_content == "fail", reporter.warn)
        example = RoundTrip(before=before, after=after, document=trial.shown)
        tokens, seconds = trial.tokens, trial.seconds
    expected = forecast(sample, encoder, tokenizer, curation)
    _warn_of_drops(config, sample, expected, reporter)
    return CheckResult(
        files=len(inputs.sources),
        bytes=size,
        passed_over=len(inputs.passed_over),
        sampled_records=sample.read,
        fields=common_fields(sample.sources, encoder.paths),
        example=example,
        unknown_rate=found.unknown_rate,
        lost_share=found.lost_share,
        dropped_characters=_dropped_ascii(tokenizer),
        bytes_per_token=found.bytes / max(found.tokens, 1),
        projected=_projection(config, tokenizer, sample, tokens, seconds, expected),
        dropped_by=expected.dropped_by,
        warnings=reporter.warnings,
    )


def _check_rejects(sample: Sample, reporter: WarningKeeper) -> None:
    if not sample.texts:
        cause = "--where or --map drops all that have text" if sample.dropped_by else "the sampled records are empty"
        if sample.rejects:
            cause = sample.first_reject()
        raise InputError(f"No usable record in the sample: {cause}.")
    if sample.rejects:
        reporter.warn(
            f"{len(sample.rejects):,} of {sample.read:,} sampled records are bad, and stop a pack that lacks "
            f"--on-error skip. The first: {sample.first_reject()}."
        )


def _warn_of_drops(config: PackConfig, sample: Sample, expected: Forecast, reporter: WarningKeeper) -> None:
    records = round(sample.records * expected.documents_left) + sum(expected.dropped_by.values())
    if warning := most_dropped_warning(expected.dropped_by, records, "would be dropped"):
        reporter.warn(warning)
    if config.dedup:
        reporter.warn("A sample cannot show how many duplicates there are, so the projection still counts them.")


def _text_example(tokenizer: Tokenizer, before: str, after: str) -> tuple[RoundTrip, float]:
    """Frame a round trip in BOS and EOS, and count the tokens that they add to a document."""
    frame = tokenizer.info.bos_id, tokenizer.info.eos_id
    bos, eos = ("" if token is None else tokenizer.engine.vocabulary[token] for token in frame)
    return RoundTrip(before=before, after=f"{bos}{after}{eos}"), bool(bos) + bool(eos)


def _dropped_ascii(tokenizer: Tokenizer) -> str:
    characters = map(chr, range(128))
    return "".join(letter for letter in characters if letter in fidelity.measure(tokenizer, [f"a{letter}a"]).lost)


def _seconds_to_tokenize(config: PackConfig, tokenizer: Tokenizer, sample: Sample, size: int) -> float:
    engine = choose_accelerator(config, tokenizer, sample.texts, size) or tokenizer.engine
    started = time.perf_counter()
    engine.encode(sample.texts)
    return (time.perf_counter() - started) * sample.characters / sum(map(len, sample.texts))


def _projection(
    config: PackConfig, tokenizer: Tokenizer, sample: Sample, tokens: int, seconds: float, expected: Forecast
) -> Projection:
    cores = config.workers or available_cores()
    documents, tokens = sample.records * expected.documents_left, round(tokens * expected.tokens_left)
    return Projection(
        documents=round(documents),
        tokens=tokens,
        bytes=round(tokens * tokenizer.info.token_width + 16 * documents),
        seconds=_START_UP + (seconds + sample.characters / _READ_RATE) / cores,
        cores=cores,
    )
