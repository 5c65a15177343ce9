"""Read the text that a tokenizer is trained on, and the text that is held out, as `pack` would read it."""

import contextlib
import threading
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import xxhash

from formats import storage
from formats.tokenizer import Tokenizer
from formats.tokenizer.chat import CHATML, CHATML_MARKERS
from formats.tokenizer.engines import HuggingFace
from formats.tokenizer.tiktoken import GPT2_PATTERN, tokenizer_json
from pipelines.curate.curator import Context
from pipelines.curate.curators import (
    Curation,
    chosen_curators,
    commonest_reasons,
    in_order_of_reasons,
    load_curators,
    most_dropped_warning,
    review,
    working_on,
)
from pipelines.curate.selector import Selector, UserFunction, absence_message, idle_warnings
from pipelines.curate.text_batch import TextCuration
from pipelines.encode.choice import choose_recipe, make_encoder
from pipelines.encode.sample import quick_place
from pipelines.job.packing.counts import stopping_error
from pipelines.job.packing.plan import group_pieces
from pipelines.learn.vocabulary.config import TokenizerConfig
from pipelines.learn.vocabulary.coverage import choose_pieces
from pipelines.learn.vocabulary.passages import Reservoir, passages_of
from pipelines.read.pages import is_whole_page
from pipelines.read.pieces import parsed, read_unparsed
from pipelines.read.records import RecordBatch, with_advice
from schemas.errors import InputError, without_quotes
from schemas.reporter import Progress, Reporter
from schemas.sources import Piece, Source
from schemas.units import some

_LISTED = 50  # Files with a row of their own in the report. The smaller ones share one.
_LEAST_READ = 64_000_000  # Stored bytes, so that even a small sample comes from many places.
_LEAST_PARSED = 4_000_000  # Stored bytes of a file that can only be read whole.
_HELD_OUT, _LEAST_HELD_OUT = 4_000_000, 64_000  # Bytes in all, and for a small source.
_MOST_HELD_OUT = 0.05  # Of a source's text.
_GROUP_SIZE, _THREADS = 4_000_000, 8


@dataclass
class Group:
    """A row of the report. `seen` is the bytes of text that were read, and `estimated` those that its files have."""

    name: str
    sources: list[Source]
    candidates: Reservoir
    seen: int = 0
    estimated: float = 0.0
    sample_bytes: int = 0
    held_out: list[bytes] = field(default_factory=list)


@dataclass
class Sample:
    passages: list[bytes]
    groups: list[Group]
    records: int
    rejected: int
    dropped_by: dict[str, int]


def draw_sample(config: TokenizerConfig, sources: list[Source], reporter: Reporter) -> Sample:
    """Read a share of the corpus. If compression, markup or drops leave too little text, read a larger one instead."""
    reader = _TextReader(config, reporter)
    stored = sum(source.size for source in sources if source.split == "train")
    share = max(2 * config.sample_size, _LEAST_READ) / max(stored, 1)
    while True:
        draw = _Draw(config, reader, sources, min(share, 1.0))
        draw.read(reporter)
        if share >= 1 or draw.training.size >= 0.9 * config.sample_size:
            break
        share *= min(1.5 * config.sample_size / max(draw.training.size, 1), 16)
        reporter.note("That gave too little text, so more of the input is read.")
    draw.check(reporter)
    return draw.finish()


class _TextReader:
    """Pack's parser and its curators on records and on texts."""

    def __init__(self, config: TokenizerConfig, reporter: Reporter) -> None:
        self.config, tokenizer = config.as_pack, _byte_tokenizer()
        context = Context("pack", tokenizer, None, reporter.warn, kind=self.config.kind)
        curation = Curation(context, chosen_curators(self.config, "pack"))
        self.planned, data = curation.planned, curation.data.__getitem__
        self.recipe = choose_recipe(self.config, (UserFunction(name).identity for name in self.config.maps))
        self.encoder = make_encoder(self.recipe, tokenizer)
        self.on_records = load_curators(working_on("records", self.planned), data)
        self.on_texts = TextCuration(load_curators(working_on("texts", self.planned), data), self.encoder, True)


def _byte_tokenizer() -> Tokenizer:
    """Make the tokenizer that an encoder needs in order to parse records."""
    data = tokenizer_json({bytes([byte]): byte for byte in range(256)}, GPT2_PATTERN, {})
    engine = HuggingFace(data, CHATML_MARKERS, lowercase=False)
    files = {"tokenizer.json": data, "chat_template.jinja": CHATML.encode()}
    return Tokenizer.create(files, engine, added_tokens=CHATML_MARKERS)  # type: ignore[arg-type]


def _groups(sources: list[Source]) -> list[Group]:
    largest = sorted(sources, key=lambda source: (source.split != "val", -source.size, source.name))
    members = [[source] for source in sorted(largest[:_LISTED], key=lambda source: source.name)]
    members += ([source for source in largest[_LISTED:] if source.split == split] for split in ("train", "val"))
    total, groups = sum(source.size for source in sources) or 1, []
    for files in filter(None, members):
        name = files[0].name if len(files) == 1 else f"{len(files):,} other files"
        capacity = max(_HELD_OUT * sum(source.size for source in files) // total, _LEAST_HELD_OUT)
        groups.append(Group(name, files, Reservoir(capacity)))
    return groups


class _Draw:
    """One reading of a `share` of the corpus. Its result does not depend on the order in which threads finish."""

    def __init__(self, config: TokenizerConfig, reader: _TextReader, sources: list[Source], share: float) -> None:
        self._seed, self._reader, self._sources, self._share = config.seed, reader, sources, share
        self._selector = Selector.of(reader.encoder, reader.recipe, curators=reader.on_records)
        self._chances = choose_pieces(sources, share, config.seed)
        self._groups = _groups(sources)
        self._group_of = {source: number for number, group in enumerate(self._groups) for source in group.sources}
        self._lock = threading.Lock()
        self.training = Reservoir(config.sample_size, limit=share)
        self._records = self._rejected = 0
        self._first_reject: tuple[Piece, int, str] | None = None
        self._dropped_by = Counter[str]()
        self._with_pages = set[str]()

    def read(self, reporter: Reporter) -> None:
        progress = Progress(reporter, "Sampling", sum(piece.size for piece in self._chances))
        runs = group_pieces(([piece] for piece in self._chances), _GROUP_SIZE)
        list(storage.in_parallel(lambda run: self._read(run, progress), runs, self._sources[0].url, _THREADS))

    def _read(self, pieces: list[Piece], progress: Progress) -> None:
        parser, counts = self._selector.parser, Counter[int]()
        with contextlib.closing(read_unparsed(pieces, parser, self._reader.config.max_record_size)) as batches:
            for number, batch in batches:
                piece, chance = pieces[number], self._chances[pieces[number]]
                # A large piece may hold far more than its share, so only some of its batches are parsed.
                stride = max(1, int(min(chance / self._share, piece.size / _LEAST_PARSED)))
                seed = xxhash.xxh3_64_intdigest(f"{piece.start} {piece.source.name}".encode(), self._seed)
                counts[number] += 1
                if (seed + counts[number]) % stride == 0:
                    with self._lock:
                        passages = self._passages(parsed(batch, piece, parser), piece)
                        self._add(passages, piece.source, chance / stride, [seed, counts[number]])
                progress.advance(batch.stored)

    def _passages(self, records: RecordBatch, piece: Piece) -> list[bytes]:
        reader = self._reader
        self._records += len(records.values) + len(records.rejects) + len(records.drops) + records.counts.empty
        self._dropped_by.update(reason for _, reason in records.drops)
        if reader.on_texts.curators:  # This masks the reasons for rejects too.
            self._dropped_by.update(drop.reason for drop in reader.on_texts.apply(records, self._selector.counts))
        if records.rejects:
            if reader.config.on_error == "fail":
                raise stopping_error(piece, *min(records.rejects))
            self._rejected += len(records.rejects)
            self._first_reject = self._first_reject or (piece, *min(records.rejects))
        if records.values and all(isinstance(value, str) and is_whole_page(value) for value in records.values[:3]):
            self._with_pages.add(piece.source.name)
        texts = (text for value in records.values for text in reader.encoder.texts(value))
        return [passage for text in texts for passage in passages_of(text.encode())]

    def _add(self, passages: list[bytes], source: Source, chance: float, seed: list[int]) -> None:
        number, size = self._group_of[source], sum(map(len, passages))
        group = self._groups[number]
        group.seen += size
        group.estimated += round(size / chance)
        # A passage's text decides whether it is held out, so its copies are found in whichever file they are.
        hashes = np.array([xxhash.xxh3_64_intdigest(passage, self._seed) for passage in passages], float)
        group.candidates.add(passages, hashes * chance)
        if source.split == "train":
            self.training.add(passages, np.random.default_rng(seed).random(len(passages)) * chance, number)

    def check(self, reporter: Reporter) -> None:
        """Refuse what a pack would refuse, and warn as it would."""
        reader, selector = self._reader, self._selector
        if self._first_reject:
            piece, line, reason = self._first_reject
            bad = f"{self._rejected:,} of {self._records:,} records that were read are bad"
            first = f"The first: {quick_place(piece, line)}: {with_advice(without_quotes(reason))}."
            if self._rejected > (ceiling := reader.config.max_rejected) * self._records:
                raise InputError(
                    f"{bad}, and the ceiling is {ceiling * 100:g}%. {first} Mend the cause, or raise --max-rejected."
                )
            reporter.warn(f"{bad}, and were left out. {first}")
        if selector.absent_fields and self._records:
            absence = absence_message(selector.absent_fields, "that was read", self._sources, reader.recipe)
            raise InputError(f"{absence} Name one of them.")
        warnings = review(reader.planned, selector.counts)
        if not self.training.size and self._dropped_by:
            dropped = f"No text is left to train on: the records were dropped ({commonest_reasons(self._dropped_by)})."
            raise InputError(" ".join([dropped, "Loosen those settings.", *warnings]))
        if not self.training.size:
            raise InputError(f"None of the {self._records:,} records has any text. Check INPUT and the field.")
        warnings += idle_warnings(reader.recipe.where, selector.idle_conditions, "that was read")
        if self._with_pages:
            warnings.append(
                f"The texts of {some(sorted(self._with_pages))} are whole HTML pages, so their tags are trained on. "
                f"To train on the main text of each, give --html-field {reader.config.text_field}."
            )
        for warning in filter(None, [*warnings, most_dropped_warning(self._dropped_by, self._records, "were dropped")]):
            reporter.warn(warning)

    def finish(self) -> Sample:
        for group in self._groups:
            group.held_out = _held_out(group)
        held_out, passages = {passage for group in self._groups for passage in group.held_out}, []
        for passage, number in zip(*self.training.take(), strict=True):
            if passage not in held_out:
                passages.append(passage)
                self._groups[number].sample_bytes += len(passage)
        return Sample(passages, self._groups, self._records, self._rejected, in_order_of_reasons(self._dropped_by))


def _held_out(group: Group) -> list[bytes]:
    if group.sources[0].split == "val":
        return group.candidates.take()[0]
    passages = group.candidates.take(_MOST_HELD_OUT * group.seen)[0]
    return passages if 2 * sum(map(len, passages)) <= group.seen else []
