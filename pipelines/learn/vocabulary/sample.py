"""Draw the text that a tokenizer is trained on, and the text that is held out."""

import contextlib
import queue
import threading
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate

from pipelines.curate.curators import commonest_reasons, in_order_of_reasons, most_dropped_warning, review
from pipelines.curate.selector import absence_message, idle_warnings
from pipelines.encode.sample import quick_place
from pipelines.job.packing.plan import group_pieces
from pipelines.learn.vocabulary.config import TokenizerConfig
from pipelines.learn.vocabulary.coverage import choose_pieces
from pipelines.learn.vocabulary.held_out import Group, hold_out, make_groups
from pipelines.learn.vocabulary.passages import Reservoir, unspaced_size
from pipelines.learn.vocabulary.reading import ChosenPiece, Reading, Task, parsers_for, read_task
from pipelines.learn.vocabulary.worker import Worker, cores_for
from pipelines.read.pages import has_pages
from pipelines.read.records import with_advice
from schemas.errors import InputError, without_quotes
from schemas.reporter import Progress, Reporter
from schemas.sources import Piece, Source
from schemas.units import format_size, plural, some

_LEAST_READ = 64_000_000  # Stored bytes, so that even a small sample comes from many places.
_MOST_UNSPACED = 50_000_000  # Bytes, by default. Nearly each phrase is a word of its own, which the trainer holds.
_TASK_SIZE = 4_000_000  # Stored bytes.
_ALONE_SECONDS, _ALONE_SIZE = 3.0, 64_000_000  # For less reading than this, more processes do not pay.


@dataclass
class Sample:
    passages: list[bytes]
    groups: list[Group]
    records: int
    rejected: int
    dropped_by: dict[str, int]


def draw_sample(config: TokenizerConfig, sources: list[Source], reporter: Reporter) -> Sample:
    """Read a share of the corpus. If markup or drops leave too little text, read a larger one instead."""
    for warning in parsers_for(config).warnings:
        reporter.warn(warning)
    stored = sum(source.size for source in sources if source.split == "train")
    # A page's share of text is unknown and costly to find, so a small first reading measures it.
    share = max(0 if has_pages(sources) else 2 * config.sample_limit, _LEAST_READ) / max(stored, 1)
    while True:
        draw = _Draw(config, sources, min(share, 1.0))
        draw.read(reporter)
        draw.check_rejects()
        if share >= 1 or draw.training.is_full:
            break
        share *= min(1.25 * config.sample_limit / max(draw.training.size, 1), 64)
        reporter.note(f"What was read has too little text for the sample, so {min(share, 1):.1%} of the input is read.")
    draw.review(reporter)
    return draw.finish(reporter)


class _Draw:
    """One reading of a `share` of the corpus. Its result does not depend on the order in which tasks end."""

    def __init__(self, config: TokenizerConfig, sources: list[Source], share: float) -> None:
        self._config, self._sources, self._share, self._parsers = config, sources, share, parsers_for(config)
        self._selector, self._groups, self._lock = self._parsers.selector(), make_groups(sources), threading.Lock()
        self.training = Reservoir(config.sample_limit)
        self._records = self._rejected = 0
        self._first_rejects: dict[int, tuple[Piece, int, str]] = {}
        self._dropped_by, self._with_pages = Counter[str](), set[str]()

    def _tasks(self) -> Iterator[Task]:
        chances = choose_pieces(self._sources, self._share, self._config.seed)
        group_of = {source: number for number, group in enumerate(self._groups) for source in group.sources}
        capacities = [group.candidates.capacity for group in self._groups]
        task, size = Task([], self._share, capacities), 0
        for run in group_pieces(([piece] for piece in chances), _TASK_SIZE):
            if size >= _TASK_SIZE:
                yield task
                task, size = Task([], self._share, capacities), 0
            task.runs.append([ChosenPiece(piece, chances[piece], group_of[piece.source]) for piece in run])
            size += sum(piece.size for piece in run)
        yield task

    def read(self, reporter: Reporter) -> None:
        tasks, started, cores = list(self._tasks()), time.monotonic(), cores_for(self._config)
        advance = Progress(reporter, "Sampling", sum(task.size for task in tasks)).advance
        for number, task in enumerate(tasks):
            is_long = time.monotonic() - started > _ALONE_SECONDS or task.size > _ALONE_SIZE
            if is_long and (count := min(cores, len(tasks) - number)) > 1:
                self._read_in_processes(list(enumerate(tasks))[number:], count, advance)
                return
            self._add(number, read_task(self._config, task, advance))

    def _read_in_processes(self, tasks: list[tuple[int, Task]], count: int, advance: Callable[[int], None]) -> None:
        idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()

        def read(number: int, task: Task) -> None:
            worker = idle.get()
            try:
                self._add(number, worker.call(read_task, task, hear=advance))
            finally:
                idle.put(worker)

        with ThreadPoolExecutor(count) as threads, contextlib.ExitStack() as workers:
            for _ in range(count):
                idle.put(workers.enter_context(contextlib.closing(Worker(self._config))))
            list(threads.map(read, *zip(*tasks, strict=True)))

    def _add(self, number: int, reading: Reading) -> None:
        counts = reading.counts
        with self._lock:
            self.training.merge(reading.training)
            self._selector.add_observed(reading.observed)
            for group, choice, seen, estimated in zip(
                self._groups, reading.candidates, counts.seen, counts.estimated, strict=True
            ):
                group.candidates.merge(choice)
                group.seen, group.estimated = group.seen + seen, group.estimated + estimated
            self._records, self._rejected = self._records + counts.records, self._rejected + counts.rejected
            self._dropped_by.update(counts.dropped_by)
            self._with_pages |= counts.with_pages
            if counts.first_reject:
                self._first_rejects[number] = counts.first_reject

    def check_rejects(self) -> None:
        if self._rejected > (ceiling := self._parsers.config.max_rejected) * self._records:
            raise InputError(
                f"{self._rejects()} The ceiling is {ceiling * 100:g}%: mend them, or raise --max-rejected."
            )

    def _rejects(self) -> str:
        piece, line, reason = self._first_rejects[min(self._first_rejects)]
        return (
            f"Of {plural(self._records, 'record')} read, {self._rejected:,} cannot be used. "
            f"The first: {quick_place(piece, line)}: {with_advice(without_quotes(reason))}."
        )

    def review(self, reporter: Reporter) -> None:
        """Refuse what a pack would refuse, and warn as it would."""
        parsers, selector = self._parsers, self._selector
        if self._rejected:
            reporter.warn(self._rejects())
        if selector.absent_fields and self._records:
            absence = absence_message(selector.absent_fields, "that was read", self._sources, parsers.recipe)
            raise InputError(f"{absence} Name one of them.")
        warnings = review(parsers.planned, selector.counts)
        if not self.training.size and self._dropped_by:
            dropped = f"No text is left to train on: the records were dropped ({commonest_reasons(self._dropped_by)})."
            raise InputError(" ".join([dropped, "Loosen those settings.", *warnings]))
        if not self.training.size:
            raise InputError(
                f"The inputs have no text, in {plural(self._records, 'record')}. Check INPUT and the field."
            )
        warnings += idle_warnings(parsers.recipe.where, selector.idle_conditions, "that was read")
        if self._with_pages:
            warnings.append(
                f"The texts of {some(sorted(self._with_pages))} are whole HTML pages, so their tags are trained on. "
                f"To train on the main text of each, give --html-field {parsers.config.text_field}."
            )
        for warning in filter(None, [*warnings, most_dropped_warning(self._dropped_by, self._records, "were dropped")]):
            reporter.warn(warning)

    def finish(self, reporter: Reporter) -> Sample:
        choice, passages = self.training.choice(), []
        if self._config.sample_size is None:
            count = bisect_right(list(accumulate(map(unspaced_size, choice.passages))), _MOST_UNSPACED)
            if count < len(choice.passages):  # They are in random order, so the first ones are a fair sample too.
                del choice.passages[count:], choice.groups[count:]
                reporter.note(
                    f"The sample is cut to {format_size(sum(map(len, choice.passages)))}, since text without spaces "
                    "takes about 50 times its size in memory. --sample-size sets another size."
                )
        hold_out(self._groups, choice.passages, self._config.seed)
        held_out = {passage for group in self._groups for passage in group.held_out}
        for passage, number in zip(choice.passages, choice.groups, strict=True):
            if passage not in held_out:
                passages.append(passage)
                self._groups[number].sample_bytes += len(passage)
        return Sample(passages, self._groups, self._records, self._rejected, in_order_of_reasons(self._dropped_by))
