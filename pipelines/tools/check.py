"""`tokenmill check`: what a pack would make of a corpus, from a sample, before any of it is written."""

import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from formats.documents import Documents
from formats.machine import available_cores
from formats.text import bracketed, passages
from formats.tokenizer import Tokenizer
from pipelines.curate.curator import Context, Curator
from pipelines.curate.curators import (
    Curation,
    PackConfig,
    chosen_curators,
    commonest_reasons,
    load_curators,
    most_dropped_warning,
    review,
    working_on,
)
from pipelines.curate.fields import check_kept
from pipelines.curate.mask import masked_for
from pipelines.curate.selector import Selector, UserFunction, absence_message, idle_warnings
from pipelines.curate.text_batch import TextCuration
from pipelines.encode import fidelity
from pipelines.encode.choice import choose_accelerator, choose_recipe, choose_tokenizer, make_encoder
from pipelines.encode.encoder import TokenizingEncoder
from pipelines.encode.findings import dropped_reason, finding_warning
from pipelines.encode.sample import Sample, SampledRecord, draw_sample, quick_place
from pipelines.process import Send, UserProcesses
from pipelines.read.inputs import find_sources
from pipelines.read.pages import has_pages
from pipelines.read.pieces import common_fields
from pipelines.read.records import RecordBatch
from pipelines.tools.forecast import Forecast, PageLog, forecast
from schemas.curation_stages import WorksOn
from schemas.errors import InputError, require_extra
from schemas.reporter import Relay, WarningKeeper
from schemas.results import CheckResult, Passage, Projection, RoundTrip
from schemas.units import plural

_START_UP = 2.0  # Seconds, about, for Beam and the tokenizer to load.
_READ_RATE = 500e6  # Characters a second, about, that one core reads and parses.
_SHOWN_PASSAGES, _SHOWN_CHARACTERS = 12, 1200


class Trial(NamedTuple):
    """`tokens` and `seconds`, on one core, are for the whole corpus."""

    shown: str
    tokens: int
    seconds: float


def check(config: PackConfig, reporter: WarningKeeper) -> CheckResult:
    require_extra("pack", "`tokenmill check`", "isal", "pyarrow")
    if not config.maps:
        return _check(config, reporter)
    with contextlib.closing(UserProcesses("--map")) as processes:
        return processes.call(_check_mapped, config, hear=reporter.warn)


def _check_mapped(config: PackConfig, warn: Send) -> CheckResult:
    return _check(config, WarningKeeper(Relay(lambda method, message: warn(message))))


def _check(config: PackConfig, reporter: WarningKeeper) -> CheckResult:
    inputs = find_sources(config.inputs, config.val, reading=config.reading)
    for message in inputs.warnings:
        reporter.warn(message)
    tokenizer = choose_tokenizer(config, reporter.warn)
    context = Context("pack", tokenizer, None, reporter.warn, kind=config.kind, has_pages=has_pages(inputs.sources))
    curation = Curation(context, chosen_curators(config, "pack"))

    def curators(given: WorksOn) -> list[Curator]:
        """A score drops nothing, and its model may be costly."""
        planned = [plan for plan in working_on(given, curation.planned) if not plan.annotations]
        return load_curators(planned, curation.data.__getitem__)

    recipe = choose_recipe(config, (UserFunction(name).identity for name in config.maps))
    encoder = make_encoder(recipe, tokenizer)
    check_kept(config.keep_fields, encoder.text_paths, reporter.warn)
    selector, mask = Selector.of(encoder, recipe, config.keep_fields, curators("records")), partial(masked_for, config)
    pages = PageLog(selector.parser)
    sample = draw_sample(inputs.sources, encoder, pages, config.max_record_size, thorough=True)
    sample.edit(mask)
    if selector.absent_fields and sample.read:
        raise InputError(absence_message(selector.absent_fields, "in the sample", inputs.sources, recipe))
    _check_rejects(sample, reporter)
    for message in idle_warnings(recipe.where, selector.idle_conditions, "in the sample"):
        reporter.warn(message)
    expected = forecast(
        sample, TextCuration(curators("texts"), encoder, True), tokenizer, curators("documents"), selector.counts
    )
    for message in review(curation.planned, selector.counts):
        reporter.warn(f"In the sample: {message}")
    found = fidelity.measure(tokenizer, sample.texts)
    if warning := fidelity.loss_warning(tokenizer, sample.texts, found):
        reporter.warn(warning)

    size = sum(source.size for source in inputs.sources)
    before, after = fidelity.marked(tokenizer, fidelity.excerpt(tokenizer, found.worst or sample.texts[0]))
    if config.kind == "text":
        for warning in filter(None, (sample.spelled_warning(encoder), sample.html_warning(recipe))):
            reporter.warn(warning)
        example, added_tokens = _text_example(tokenizer, before, after)
        tokens = round(sample.characters * found.tokens / found.characters + sample.records * added_tokens)
        seconds = _seconds_to_tokenize(config, tokenizer, sample, size)
        seconds += pages.seconds * sample.characters / max(pages.characters, 1)
    else:
        trial = _try_picks(sample.picks, encoder, tokenizer, config.on_dropped_content == "fail", reporter.warn)
        example = RoundTrip(before=before, after=after, document=mask([trial.shown])[0])
        tokens, seconds = trial.tokens, trial.seconds
    _warn_of_drops(config, sample, expected, reporter)
    return CheckResult(
        files=len(inputs.sources),
        bytes=size,
        passed_over=len(inputs.passed_over),
        sampled_records=sample.read,
        fields=common_fields(sample.sources, encoder.paths),
        example=example,
        pages=pages.examples(sample, expected, mask),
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
        cause = "the sampled records are empty"
        if sample.dropped_by:
            cause = f"all that have text would be dropped ({commonest_reasons(sample.dropped_by)})"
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
    if getattr(config, "dedup", None):
        reporter.warn("A sample cannot show how many duplicates there are, so the projection still counts them.")
    if getattr(config, "max_line_repeats", None):
        reporter.warn("A sample cannot show which lines repeat, so the projection still counts their tokens.")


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


def _try_picks(
    picks: Sequence[SampledRecord],
    encoder: TokenizingEncoder,
    tokenizer: Tokenizer,
    stops_at_dropped: bool,
    warn: Callable[[str], None],
) -> Trial:
    """Encode a sample's chats or pairs as a pack would: to project its tokens and time, show one, and warn."""

    def place_of(number: int) -> str:
        return quick_place(picks[number].piece, picks[number].line)

    batch = RecordBatch(values=[pick.value for pick in picks], lines=list(range(len(picks))))
    started = time.perf_counter()
    documents = encoder.encode(batch)
    seconds = time.perf_counter() - started

    sampled = f"of {plural(len(picks), 'sampled record')}"
    for kind in dict.fromkeys(notice.kind for notice in batch.notices):
        first, *others = (notice for notice in batch.notices if notice.kind == kind)
        if stops_at_dropped and kind != "spelled":
            raise InputError(f"{place_of(first.line)}: {dropped_reason(kind)}")
        warn(finding_warning(kind, f"{len(others) + 1:,} {sampled}", place_of(first.line), first.token))
    first_reject = next((f"{place_of(number)}: {reason}" for number, reason in batch.rejects), None)
    if not len(documents):
        raise InputError(f"No sampled record gives a document: {first_reject or 'the template leaves no target'}.")
    if first_reject:
        warn(
            f"{len(batch.rejects):,} {sampled} cannot be encoded, and stop a pack that lacks --on-error skip. "
            f"The first: {first_reject}."
        )

    tokens = round(float(documents.lengths @ [picks[number].weight for number in batch.lines]))
    return Trial(_shown(documents.slice(0, 1), tokenizer), tokens, seconds * tokens / len(documents.tokens))


def _shown(document: Documents, tokenizer: Tokenizer) -> str:
    """Spell a document with its mask. A long passage loses its middle, since the mask shows at the edges."""
    parts = passages(tokenizer.decode, document.tokens, document.targets, document.prefix)
    rest = " ..." if len(parts) > _SHOWN_PASSAGES else ""
    return bracketed(map(_shortened, parts[:_SHOWN_PASSAGES])) + rest


def _shortened(part: Passage) -> Passage:
    if len(part.text) <= _SHOWN_CHARACTERS:
        return part
    half = _SHOWN_CHARACTERS // 2
    return Passage(role=part.role, text=f"{part.text[:half]} ... {part.text[-half:]}")
