"""Read some pieces as `pack` would, and choose passages of their text."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable
from functools import lru_cache

import msgspec
import numpy as np
import xxhash

from formats import storage
from formats.tokenizer import Tokenizer
from formats.tokenizer.chat import CHATML, CHATML_MARKERS
from formats.tokenizer.engines import HuggingFace
from formats.tokenizer.tiktoken import GPT2_PATTERN, tokenizer_json
from pipelines.curate.curator import Context
from pipelines.curate.curators import Curation, chosen_curators, load_curators, working_on
from pipelines.curate.selector import Observed, Selector, UserFunction
from pipelines.curate.text_batch import TextCuration
from pipelines.encode.choice import choose_recipe, make_encoder
from pipelines.job.packing.counts import stopping_error
from pipelines.learn.vocabulary.config import TokenizerConfig
from pipelines.learn.vocabulary.passages import Choice, Reservoir, passages_of, text_hash
from pipelines.read.pages import is_whole_page
from pipelines.read.pieces import parsed, read_unparsed
from pipelines.read.records import RecordBatch
from schemas.manifest import TokenizerFile
from schemas.sources import Piece

_LEAST_PARSED = 4_000_000  # Stored bytes of a piece that is larger than its share.
_THREADS = 8  # For a remote store.


class ChosenPiece(msgspec.Struct):
    """A piece with the `chance` that it had, and the number of its source's `group` in the report."""

    piece: Piece
    chance: float
    group: int


class Task(msgspec.Struct):
    """Each of the `runs` is read in one go. `share` is that of the corpus, and `capacities` are for held-out text."""

    runs: list[list[ChosenPiece]]
    share: float
    capacities: list[int]

    @property
    def size(self) -> int:
        return sum(chosen.piece.size for run in self.runs for chosen in run)


class Counts(msgspec.Struct):
    """`seen` is the bytes of text that were read of each group, and `estimated` those that they stand for."""

    seen: list[int]
    estimated: list[int]
    records: int = 0
    rejected: int = 0
    first_reject: tuple[Piece, int, str] | None = None
    dropped_by: dict[str, int] = {}
    with_pages: set[str] = set()


class Reading(msgspec.Struct):
    """What a task found. `candidates` has, for each group, the passages that may be held out."""

    counts: Counts
    observed: Observed
    training: Choice
    candidates: list[Choice]


class Parsers:
    """Pack's parser, and its curators on records and on texts. `warnings` are from planning those."""

    def __init__(self, config: TokenizerConfig) -> None:
        self.config, self.warnings, tokenizer = config.as_pack, list[str](), _byte_tokenizer()
        context = Context("pack", tokenizer, None, self.warnings.append, kind=self.config.kind)
        curation = Curation(context, chosen_curators(self.config, "pack"))
        self.planned, data = curation.planned, curation.data.__getitem__
        self.recipe = choose_recipe(self.config, (UserFunction(name).identity for name in self.config.maps))
        self.encoder = make_encoder(self.recipe, tokenizer)
        self._on_records = load_curators(working_on("records", self.planned), data)
        self.on_texts = TextCuration(load_curators(working_on("texts", self.planned), data), self.encoder, True)

    def selector(self) -> Selector:
        return Selector.of(self.encoder, self.recipe, curators=self._on_records)


parsers_for = lru_cache(1)(Parsers)


def _byte_tokenizer() -> Tokenizer:
    """Make the tokenizer that an encoder needs in order to parse records."""
    data = tokenizer_json({bytes([byte]): byte for byte in range(256)}, GPT2_PATTERN, {})
    files: dict[TokenizerFile, bytes] = {"tokenizer.json": data, "chat_template.jinja": CHATML.encode()}
    return Tokenizer.create(files, HuggingFace(data, CHATML_MARKERS, lowercase=False), added_tokens=CHATML_MARKERS)


def read_task(config: TokenizerConfig, task: Task, advance: Callable[[int], None]) -> Reading:
    reader = _TaskReader(config, task, advance)
    list(storage.in_parallel(reader.read, task.runs, task.runs[0][0].piece.source.url, _THREADS))
    candidates = [reservoir.choice() for reservoir in reader.candidates]
    return Reading(reader.counts, reader.selector.take_observed(), reader.training.choice(), candidates)


class _TaskReader:
    """Any thread may `read`, and their order decides nothing."""

    def __init__(self, config: TokenizerConfig, task: Task, advance: Callable[[int], None]) -> None:
        self._parsers, self._seed, self._share, self._advance = parsers_for(config), config.seed, task.share, advance
        self._lock = threading.Lock()
        self.selector = self._parsers.selector()
        self.counts = Counts(seen=[0] * len(task.capacities), estimated=[0] * len(task.capacities))
        self.training = Reservoir(config.sample_limit, limit=task.share)
        self.candidates = list(map(Reservoir, task.capacities))

    def read(self, run: list[ChosenPiece]) -> None:
        parser, batch_counts = self.selector.parser, Counter[int]()
        batches = read_unparsed([chosen.piece for chosen in run], parser, self._parsers.config.max_record_size)
        with contextlib.closing(batches):
            for number, batch in batches:
                piece, chance = run[number].piece, run[number].chance
                stride = max(1, int(min(chance / self._share, piece.size / _LEAST_PARSED)))
                seed = xxhash.xxh3_64_intdigest(f"{piece.start} {piece.source.name}".encode(), self._seed)
                batch_counts[number] += 1
                if (seed + batch_counts[number]) % stride == 0:
                    with self._lock:
                        passages = self._passages(parsed(batch, piece, parser), piece)
                        self._offer(passages, run[number], chance / stride, [seed, batch_counts[number]])
                self._advance(batch.stored)

    def _passages(self, records: RecordBatch, piece: Piece) -> list[bytes]:
        parsers, counts = self._parsers, self.counts
        counts.records += len(records.values) + len(records.rejects) + len(records.drops) + records.counts.empty
        reasons = [reason for _, reason in records.drops]
        if parsers.on_texts.curators:  # This masks the reasons for rejects too.
            reasons += [drop.reason for drop in parsers.on_texts.apply(records, self.selector.counts)]
        counts.dropped_by = Counter(counts.dropped_by) + Counter(reasons)
        if records.rejects:
            if parsers.config.on_error == "fail":
                raise stopping_error(piece, *min(records.rejects))
            counts.rejected += len(records.rejects)
            counts.first_reject = counts.first_reject or (piece, *min(records.rejects))
        if records.values and all(isinstance(value, str) and is_whole_page(value) for value in records.values[:3]):
            counts.with_pages.add(piece.source.name)
        texts = (text for value in records.values for text in parsers.encoder.texts(value))
        return [passage for text in texts for passage in passages_of(text.encode())]

    def _offer(self, passages: list[bytes], chosen: ChosenPiece, chance: float, seed: list[int]) -> None:
        """A key is scaled by the chance that its passage was read, so that each has the same chance of a low one."""
        group, size = chosen.group, sum(map(len, passages))
        self.counts.seen[group] += size
        self.counts.estimated[group] += round(size / chance)
        hashes = np.array([text_hash(passage, self._seed) for passage in passages])
        self.candidates[group].add(passages, hashes * chance, group)
        if chosen.piece.source.split == "train":
            self.training.add(passages, np.random.default_rng(seed).random(len(passages)) * chance, group)
