"""A stretch of a document as runs of text, each with its role in training, its marks and perhaps its tokens."""

import codecs
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, groupby, pairwise
from typing import Literal, NamedTuple

import numpy as np

from formats.dataset import Snapshot
from formats.documents import Ids, Int64
from formats.search import Pattern, pattern_for
from formats.shard.header import SectionType
from formats.shard.reader import Shard
from formats.tokenizer.spelling import Spelling, spelling_of
from pipelines.curate.curator import without_text
from pipelines.tools.browse.speakers import Speakers, disguised
from schemas.manifest import StoredDrop

WINDOW = 8192  # The tokens of one page.
_CONTEXT = 3  # The tokens that can have the start of a character which ends in the next.

Role = Literal["target", "prefix", "plain", "text"]
Span = tuple[int, int]


class Document(NamedTuple):
    """The tokens from `first` to `last` of a shard, which are read only when they are asked for."""

    shard: Shard
    first: int
    last: int

    @classmethod
    def of(cls, shard: Shard, row: int) -> "Document":
        return cls(shard, *shard.extent(row))

    @property
    def length(self) -> int:
        return self.last - self.first

    def tokens(self, start: int, stop: int) -> Ids:
        return self.shard.tokens(self.first + start, min(self.first + stop, self.last))

    def roles(self, start: int, stop: int) -> list[Role]:
        extent = self.first + start, self.first + stop
        targets, prefix = (self.shard.flags(section, *extent) for section in (SectionType.TARGETS, SectionType.PREFIX))
        if targets is None:
            return ["text"] * (stop - start)
        roles: list[Role] = np.where(targets, "target", "plain").tolist()
        return roles if prefix is None else np.where(prefix, "prefix", roles).tolist()


class Run(NamedTuple):
    """With token borders, a run has the `ids` that spell it, and the `number` of the last of them in its document."""

    text: str
    role: Role = "text"
    is_special: bool = False
    is_marked: bool = False
    ids: tuple[int, ...] = ()
    number: int = 0


class Turn(NamedTuple):
    """`speaker` is None outside a chat, and where a page begins within a turn."""

    speaker: str | None
    runs: list[Run]


class Passage(NamedTuple):
    """The tokens from `start` to `stop` of a document of `length` tokens."""

    start: int
    stop: int
    length: int
    turns: list[Turn]

    @property
    def has_marks(self) -> bool:
        return any(run.is_marked for turn in self.turns for run in turn.runs)


class Stretch(NamedTuple):
    """Some tokens of a document, from `start`. Each has the `pieces` of text, or characters, that end in it."""

    start: int
    length: int
    ids: list[int]
    pieces: list[str]
    roles: list[Role]
    specials: frozenset[int]

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)

    @property
    def text(self) -> str:
        """Special tokens are `disguised`, so that no text can pass for one."""
        tokens = zip(self.ids, self.pieces, strict=True)
        return "".join(disguised(piece) if token in self.specials else piece for token, piece in tokens)

    @property
    def offsets(self) -> list[int]:
        return list(accumulate(map(len, self.pieces), initial=0))

    @property
    def cuts(self) -> tuple[bool, bool]:
        """Tell, for each end, whether the document goes on."""
        return self.start > 0, self.stop < self.length

    def token_at(self, character: int) -> int:
        """Give the number, in the document, of the token that has a character of `text`."""
        return self.start + bisect_right(self.offsets, character) - 1


class TextReader:
    """Spells one dataset's tokens. Without a tokenizer, a token's text is its id."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._lock = snapshot, threading.Lock()
        self.has_text = bool(snapshot.manifest.tokenizer.files)
        self.pattern = lru_cache(8)(self._pattern)

    @property
    def spelling(self) -> Spelling:
        with self._lock:  # A page that needs it waits for the thread that loads it.
            return self._spelling

    @cached_property
    def _spelling(self) -> Spelling:
        return spelling_of(self._snapshot.tokenizer) if self.has_text else Spelling([], [], adds_space=False)

    @cached_property
    def _specials(self) -> dict[int, str]:
        return {token: self._snapshot.tokenizer.engine.vocabulary[token] or "?" for token in self.spelling.specials}

    @cached_property
    def _speakers(self) -> Speakers | None:
        if self._snapshot.manifest.kind != "chat" or not self._snapshot.tokenizer.chat_template:
            return None
        return Speakers(self._snapshot.tokenizer, lambda ids: self.spelled(ids, len(ids)).text)

    def read(self, document: Document, start: int = 0, count: int = WINDOW) -> Stretch:
        stop, context = min(start + count, document.length), min(start, _CONTEXT)
        ids = document.tokens(start - context, stop).tolist()
        stretch = self.spelled(ids, document.length, start - context)
        return stretch._replace(
            start=start, ids=ids[context:], pieces=stretch.pieces[context:], roles=document.roles(start, stop)
        )

    def opening_of(self, drop: StoredDrop) -> Stretch:
        """Give what a list of drops has of a text. That of a record which was never tokenized has no length."""
        return self.spelled(drop.opening, drop.tokens or len(drop.opening) + 1)

    def spelled(self, ids: Sequence[int], length: int, start: int = 0) -> Stretch:
        known, specials = self.spelling.pieces, self._specials
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        pieces = [
            specials[token] if token in specials else decode(known[token]) if token < len(known) else f"{token} "
            for token in ids
        ]
        if start == 0 and self.spelling.adds_space:
            first = next((place for place, token in enumerate(ids) if token not in specials), 0)
            pieces[first : first + 1] = [piece.removeprefix(" ") for piece in pieces[first : first + 1]]
        return Stretch(start, length, list(ids), pieces, ["text"] * len(ids), frozenset(specials))

    def turns_in(self, stretch: Stretch) -> list[tuple[int, str | None]]:
        """Give the first token of each turn, counted in the stretch, with its speaker."""
        starts: dict[int, str | None] = {0: None}
        if self._speakers:
            offsets = stretch.offsets
            for character, speaker in self._speakers.turns(stretch.text, is_start=stretch.start == 0):
                starts[bisect_right(offsets, character) - 1 if character else 0] = speaker
        return list(starts.items())

    def passage(self, stretch: Stretch, marks: Iterable[Span] = (), has_borders: bool = False) -> Passage:
        """Cut a stretch into turns and runs. `marks` are ranges of its `text`."""
        offsets = stretch.offsets
        is_marked = bytearray(offsets[-1])
        for start, stop in marks:
            is_marked[start:stop] = b"\1" * (stop - start)
        turns = []
        for (first, speaker), (last, _) in pairwise([*self.turns_in(stretch), (len(stretch.ids), None)]):
            runs = _token_runs(stretch, range(first, last), offsets, is_marked)
            turns.append(Turn(speaker, list(runs if has_borders else _joined(runs))))
        return Passage(stretch.start, stretch.stop, stretch.length, [turn for turn in turns if turn.runs])

    def matches(self, document: Document, text: str) -> Int64:
        """Find the first token of each place at which a document has a text."""
        pattern, tokens = self.pattern(text), document.tokens(0, document.length)
        return pattern.find(tokens, np.array([0, len(tokens)]), pattern.anchor_for(tokens[:WINDOW])).first

    def spans_of(self, text: str, stretch: Stretch) -> Iterator[Span]:
        """Yield the places of a text in a stretch, as the tokenizer spells it."""
        wanted, whole, stop = self.pattern(text).query.decode(errors="replace"), stretch.text, 0
        while (start := whole.find(wanted, stop)) >= 0:
            yield start, (stop := start + len(wanted))

    def _pattern(self, text: str) -> Pattern:
        if not self.has_text:
            raise without_text("The dataset")
        return pattern_for(text, self._snapshot.tokenizer, "This dataset", lambda warning: None, self.spelling)


def _token_runs(stretch: Stretch, places: range, offsets: list[int], is_marked: bytearray) -> Iterator[Run]:
    """Yield a run for each token, or several where a mark ends in it. One with no whole character joins the next."""
    ids: tuple[int, ...] = ()
    for place in places:
        ids += (token := stretch.ids[place],)
        if not (piece := stretch.pieces[place]) and place + 1 < places.stop:
            continue
        flags, is_special = is_marked[offsets[place] : offsets[place + 1]], token in stretch.specials
        run = Run(piece, stretch.roles[place], is_special, False, ids, stretch.start + place)
        if is_special or 1 not in flags:
            yield run
        else:
            for flag, characters in groupby(zip(flags, piece, strict=True), lambda pair: pair[0]):
                yield run._replace(text="".join(character for _, character in characters), is_marked=bool(flag))
        ids = ()


def _joined(runs: Iterable[Run]) -> Iterator[Run]:
    for (role, is_special, is_marked), alike in groupby(runs, lambda run: (run.role, run.is_special, run.is_marked)):
        texts = [run.text for run in alike]
        yield from (Run(text, role, is_special, is_marked) for text in (texts if is_special else ["".join(texts)]))
