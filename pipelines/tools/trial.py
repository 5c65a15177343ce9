"""Encode a sample's chats or pairs as a pack would: to project its tokens and time, show one, and warn."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from formats.documents import Documents
from formats.text import bracketed, passages
from formats.tokenizer import Tokenizer
from pipelines.encode.encoder import TokenizingEncoder
from pipelines.encode.findings import dropped_reason, finding_warning
from pipelines.encode.sample import SampledRecord, quick_place
from pipelines.read.records import RecordBatch
from schemas.errors import InputError
from schemas.results import Passage
from schemas.units import plural

_SHOWN_PASSAGES, _SHOWN_CHARACTERS = 12, 1200


class Trial(NamedTuple):
    """`tokens` and `seconds`, on one core, are for the whole corpus."""

    shown: str
    tokens: int
    seconds: float


def try_picks(
    picks: Sequence[SampledRecord],
    encoder: TokenizingEncoder,
    tokenizer: Tokenizer,
    stops_at_dropped: bool,
    warn: Callable[[str], None],
) -> Trial:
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
