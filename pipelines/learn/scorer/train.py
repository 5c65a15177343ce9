"""Train a scorer: judge it on held-out folds, fit it on all the examples, and write its file."""

import math
import tempfile
from typing import NamedTuple

import numpy as np

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.columns import document_schema
from formats.documents import Int64
from formats.storage import urls
from formats.storage.faults import reporting
from pipelines.curate.curator import path_of_numbers
from pipelines.curate.scoring.linear import MAGIC, Floats, Header, Scorer, vocabulary_of
from pipelines.learn.scorer.examples import Examples
from pipelines.learn.scorer.fit import COSTS, EPOCHS, Fit
from pipelines.learn.scorer.folds import FOLDS, Folds, deal
from pipelines.learn.scorer.phrases import phrases_of
from pipelines.learn.scorer.sources import Source
from schemas.errors import InputError, SettingsError, TokenizerError
from schemas.reporter import Progress, Reporter, WarningKeeper
from schemas.scorer import Phrase, ScorerConfig, ScorerResult
from schemas.units import plural

_MOST_DOCUMENTS = 1_000_000
_LEAST_JUDGED = 10  # Of each side.
_ENOUGH_JUDGED = 5_000  # Fold after fold is held out until so many are, or all.
_STANDARD_ERRORS = 3.5  # So far from chance a result must be. Random labels get there in about 1 of 200 trainings.
_WEAK = 0.2  # A correlation, or an AUC of 0.6.
_KNOTS = 32
_FAR = 1e6  # A raw score that none reaches.


class _Judgement(NamedTuple):
    """The examples that were held out, and what the models of the best cost made of them."""

    numbers: Int64
    predictions: Floats
    cost: float


def train_scorer(config: ScorerConfig, reporter: WarningKeeper) -> ScorerResult:
    url, has_sides, chance = urls.normalize(config.output), not config.column, np.random.default_rng(config.seed)
    _check_output(url)
    sample = _sample(config)
    tokenizer = max((source.dataset.tokenizer for source, _ in sample), key=lambda each: each.info.vocab_size)
    with reporting("write to", tempfile.gettempdir()):
        file = tempfile.TemporaryFile()  # noqa: SIM115
    with file:
        examples = Examples(sample, file, chance, reporter)
        folds, values = deal(examples, has_sides, chance), examples.values
        _check_enough(config.column, values[folds.judged])
        targets = values if has_sides else _centred_ranks(values)
        judged = _judge(examples, folds, targets, has_sides, chance, reporter)
        costs = COSTS[: COSTS.index(judged.cost) + 1]
        progress = Progress(reporter, "Training", examples.size_of(folds.distinct) * (1 + EPOCHS * len(costs)))
        fit = Fit(examples, folds.distinct, targets, has_sides, progress)
        for cost in costs:
            fit.train(cost, chance)

    found, wanted = judged.predictions, values[judged.numbers]
    lengths = examples.lengths[judged.numbers].astype(float)
    if _correlation(lengths, wanted) < 0:
        lengths = -lengths
    measure = _auc if has_sides else _correlation
    figure, length_alone = (round(measure(scores, wanted), 4) for scores in (found, lengths))
    is_better = _correlation(found, wanted) * math.sqrt(len(wanted) - 1) > _STANDARD_ERRORS
    scale = float(np.abs(fit.weights).max()) / (2**15 - 1) or 1.0
    # Small weights rank best, but put all scores near the middle. The held-out documents show by how much.
    stretch = max(float((found * targets[judged.numbers]).sum() / (found * found).sum()), 1.0) if is_better else 1.0
    header = Header(
        vocabulary=vocabulary_of(tokenizer),
        vocab_size=examples.vocab_size,
        pair_bits=examples.bits,
        scale=scale * stretch,
        bias=fit.bias * stretch,
        knots=[] if has_sides else _knots(values, targets),
        better_than_chance=is_better,
    )
    content = Scorer(header, np.round(fit.weights / scale).astype(np.int16)).encode()
    _write(url, content, config.overwrite)

    good, bad = (phrases_of(fit, examples, tokenizer, sign) for sign in (1, -1))
    name = "AUC" if has_sides else "correlation"
    if not is_better:
        reporter.warn(
            f"The scorer is no better than chance: on {len(wanted):,} held-out documents, luck could give its {name} "
            f"of {figure:.2f}. Do not filter with it. Give more examples, or other ones."
        )
    elif (2 * figure - 1 if has_sides else figure) < _WEAK:
        reporter.warn(f"The scorer is barely better than chance: its {name} is {figure:.2f}.")
    else:
        _warn_of_shortcuts(figure, length_alone, good + bad, has_sides, reporter)
    return ScorerResult(
        url=url,
        bytes=len(content),
        auc=figure if has_sides else None,
        correlation=None if has_sides else figure,
        better_than_chance=is_better,
        length_alone=length_alone,
        documents=len(examples),
        tokens=int(examples.lengths.sum()),
        held_out=len(wanted),
        duplicates=len(examples) - len(folds.judged),
        good_ngrams=good,
        bad_ngrams=bad,
        warnings=reporter.warnings,
    )


def _sample(config: ScorerConfig) -> list[tuple[Source, float]]:
    """Open the datasets, each with the share of it to read. What a small one leaves of its part goes to the others."""
    if config.url and config.column:
        dataset = Snapshot.open(config.url)
        sources = [Source(dataset, path=path_of_numbers("--column", config.column, document_schema(dataset.manifest)))]
        _check_filled(config.column, sources[0].size.documents)
    else:
        sides = ((config.good, 1.0), (config.bad, -1.0))
        sources = [Source(Snapshot.open(url), value) for side, value in sides for url in side]
    vocabularies = {vocabulary_of(source.dataset.tokenizer): source.dataset.layout.root for source in sources}
    if len(vocabularies) > 1:
        one, other, *_ = vocabularies.values()
        raise TokenizerError(f"{one} and {other} have different tokenizers. Pack all the examples with the same one.")
    sizes = [max(source.size.tokens / config.tokens, source.size.documents / _MOST_DOCUMENTS) for source in sources]
    shares, room = [1.0] * len(sources), 1.0
    for done, number in enumerate(np.argsort(sizes, kind="stable").tolist()):
        shares[number] = min(room / (len(sources) - done) / sizes[number], 1.0)
        room -= shares[number] * sizes[number]
    return list(zip(sources, shares, strict=True))


def _check_enough(column: str | None, values: Floats) -> None:
    """`values` are those of the examples, with near copies counted once."""
    if column:
        _check_filled(column, len(values))
        if values.min() == values.max():
            raise InputError(f"--column {column} is {values[0]:g} throughout, so there is nothing to learn.")
        return
    for flag, value in (("--good", 1), ("--bad", -1)):
        if (count := int((values == value).sum())) < _LEAST_JUDGED:
            raise InputError(
                f"{flag} gives {plural(count, 'document')}, with near copies counted once. A scorer needs "
                f"{_LEAST_JUDGED} of each side, and does better with thousands. Give more, or a larger --tokens."
            )


def _check_filled(column: str, count: int) -> None:
    if count < 2 * _LEAST_JUDGED:
        raise InputError(
            f"--column {column} gives a number for {plural(count, 'document')}, with near copies counted once. A "
            f"scorer needs {2 * _LEAST_JUDGED}, and does better with thousands. Fill it for more."
        )


def _judge(
    examples: Examples, folds: Folds, targets: Floats, has_sides: bool, chance: np.random.Generator, reporter: Reporter
) -> _Judgement:
    """Train without a fold and predict it, at each cost."""
    rounds = []
    for fold in range(min(-(-FOLDS * _ENOUGH_JUDGED // len(folds.judged)), FOLDS)):
        held_out = folds.judged[folds.of_example[folds.judged] == fold]
        rounds.append((folds.distinct[folds.of_example[folds.distinct] != fold], held_out))
    size = sum(
        examples.size_of(training) * (1 + EPOCHS * len(COSTS)) + examples.size_of(held_out) * len(COSTS)
        for training, held_out in rounds
    )
    progress, predictions = Progress(reporter, "Validating", size), {cost: list[Floats]() for cost in COSTS}
    for training, held_out in rounds:
        fit = Fit(examples, training, targets, has_sides, progress)
        for cost in COSTS:
            fit.train(cost, chance)
            predictions[cost].append(fit.predict(held_out))
    numbers = np.concatenate([held_out for _, held_out in rounds])
    figures = {cost: _correlation(np.concatenate(parts), targets[numbers]) for cost, parts in predictions.items()}
    # Of costs that do as well, the highest spreads the scores most.
    cost = max(cost for cost in COSTS if figures[cost] >= max(figures.values()) - 0.001)
    return _Judgement(numbers, np.concatenate(predictions[cost]), cost)


def _centred_ranks(values: Floats) -> Floats:
    """Rank values from -1 to 1. Equal ones get their mean rank."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Floats = ((2 * counts.cumsum() - counts) / len(values) - 1)[codes]
    return ranks


def _correlation(found: Floats, wanted: Floats) -> float:
    """Give Spearman's, or 0 where either is the same throughout."""
    one, other = _centred_ranks(found), _centred_ranks(wanted)
    return float((one * other).sum() / (math.sqrt((one * one).sum() * (other * other).sum()) or 1))


def _auc(found: Floats, sides: Floats) -> float:
    """Give the chance that a good example is above a bad one."""
    ranks = _centred_ranks(found)
    return float(0.5 + (ranks[sides > 0].mean() - ranks[sides < 0].mean()) / 2)


def _knots(values: Floats, ranks: Floats) -> list[tuple[float, float]]:
    """Map ranks back to the column's values. Beyond both ends the line goes on, since a limit would make ties."""
    order = np.argsort(values, kind="stable")[np.linspace(0, len(values) - 1, _KNOTS + 1).astype(int)]
    knots = sorted({(ranks.item(number), values.item(number)) for number in order})
    (first_rank, least), (last_rank, most) = knots[0], knots[-1]
    beyond = _FAR * (most - least) / (last_rank - first_rank)
    return [(first_rank - _FAR, least - beyond), *knots, (last_rank + _FAR, most + beyond)]


def _warn_of_shortcuts(
    figure: float, length_alone: float, phrases: list[Phrase], has_sides: bool, reporter: Reporter
) -> None:
    if length_alone >= figure - 0.02:
        reporter.warn(
            f"A document's length alone does as well ({length_alone:.2f}), so the scorer may have learned only that. "
            "Give examples of like lengths: `tokenmill curate` has --min-tokens and --max-tokens."
        )
    phrase = max(phrases, key=lambda each: abs(each.in_good - each.in_bad), default=None)
    gap = abs(phrase.in_good - phrase.in_bad) if phrase else 0
    if phrase and gap >= min(0.9, 2 * figure - 1.04 if has_sides else 1) and gap > 0.3:
        good, bad = ("good examples", "bad ones") if has_sides else ("documents with high values", "others")
        reporter.warn(
            f"{phrase.in_good:.0%} of the {good} and {phrase.in_bad:.0%} of the {bad} have {phrase.text!r}, so the "
            "scorer may have learned only that. If it is a footer, `tokenmill curate --max-line-repeats` removes it."
        )


def _check_output(url: str) -> None:
    if urls.is_http(url):
        raise SettingsError(f"--output {url} is read-only, as all HTTP is. Give a local path, s3:// or gs://.")
    found = storage.stat(url)
    if found and (found.is_folder or (found.size and storage.read(url, 0, len(MAGIC)) != MAGIC)):
        kind = "a folder" if found.is_folder else "a file that is no scorer"
        raise SettingsError(f"--output {url} is {kind}. Name a new file, such as quality.scorer.")


def _write(url: str, content: bytes, overwrite: bool) -> None:
    if not overwrite and storage.stat(url) and storage.read(url) not in (content, b""):
        raise SettingsError(f"--output {url} is another scorer. Give another name, or replace it with --overwrite.")
    storage.write(url, content)
