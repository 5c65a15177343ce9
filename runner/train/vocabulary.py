"""Settle a run's vocabulary: its tokenizer, the ids that its objective adds, and the embeddings that it inherits."""

from collections.abc import Callable, Sequence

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
    if of_chats.template_files in ({}, widest.template_files):
        return widest
    return widest.changed(files=of_chats.template_files)


def check_templates(datasets: Sequence[Snapshot], warn: Callable[[str], None]) -> None:
    """Warn where a run's chats were rendered with different templates."""
    chats = [snapshot for snapshot in datasets if snapshot.manifest.kind == "chat" and snapshot.tokenizer.chat_template]
    for other in chats[1:]:
        if other.tokenizer.chat_template != chats[0].tokenizer.chat_template:
            warn(
                f"{chats[0].layout.root} and {other.layout.root} were packed with different chat templates. The model "
                "learns both, and `sample` and `export` use the first. Pack them with the same --chat-template."
            )
            return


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
