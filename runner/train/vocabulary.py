"""Settle a run's vocabulary: its tokenizer, the ids that its objective adds, and the embeddings that it inherits."""

from collections.abc import Sequence

from formats.dataset import Snapshot
from formats.tokenizer import Tokenizer
from runner.data.objectives import OBJECTIVES, SPAN_SEPARATOR
from schemas.errors import RunError
from schemas.run import RunState
from schemas.train import ObjectiveName


def widest_tokenizer(tokenizers: Sequence[Tokenizer], datasets: Sequence[Snapshot]) -> Tokenizer:
    """Choose the vocabulary that holds all the others, with the template that the run's chats were rendered with."""
    widest = max(tokenizers, key=lambda tokenizer: (bool(tokenizer.files), tokenizer.info.vocab_size))
    of_chats = next((snapshot.tokenizer for snapshot in datasets if snapshot.manifest.kind == "chat"), widest)
    if of_chats.chat_template in (None, widest.chat_template):
        return widest
    return widest.changed(files={"chat_template.jinja": of_chats.files["chat_template.jinja"]})


def first_extra_id(tokenizer: Tokenizer, objective: ObjectiveName) -> int:
    """Find where an objective's ids start: above the vocabulary, unless an export has added them to it."""
    if OBJECTIVES[objective].adds_ids and tokenizer.files:
        return tokenizer.engine.specials.get(SPAN_SEPARATOR, tokenizer.info.vocab_size)
    return tokenizer.info.vocab_size


def with_extra_tokens(tokenizer: Tokenizer, state: RunState) -> Tokenizer:
    """Give a run's tokenizer names for the ids that its objective added."""
    objective = OBJECTIVES[state.recipe.rows.objective]
    if not objective.adds_ids:
        return tokenizer
    return tokenizer.changed(add=objective.extra_tokens(state.vocab_size - state.first_sentinel))


def check_covers(vocab_size: int, snapshot: Snapshot) -> None:
    if (size := snapshot.manifest.tokenizer.vocab_size) > vocab_size:
        raise RunError(
            f"{snapshot.layout.root} has a vocabulary of {size:,} tokens, and the model only {vocab_size:,}. "
            "Training on it with --init-from grows the model to match."
        )
