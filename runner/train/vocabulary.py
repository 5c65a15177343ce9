"""Settle a run's vocabulary: its tokenizer, the ids that its objective adds, and the embeddings that it inherits."""

from collections.abc import Callable, Sequence

from formats.dataset import Snapshot
from formats.dataset.open import tokenizers_of
from formats.tokenizer import Tokenizer
from formats.tokenizer.tokenizer import check_compatible
from runner.data.objectives import OBJECTIVES
from runner.train.folder import Run
from schemas.errors import DamagedError, RunError
from schemas.run import RunState


def new_tokenizer(
    of_models: dict[str, Tokenizer], training: list[Snapshot], held_out: list[Snapshot], warn: Callable[[str], None]
) -> Tokenizer:
    """Choose a new run's tokenizer, after checking that all that meet in it go together."""
    _check_templates([*training, *held_out], warn)
    tokenizers = tokenizers_of([*training, *held_out]) | of_models
    check_compatible(tokenizers, warn)
    return _widest_tokenizer(list(tokenizers.values()), training)


def kept_tokenizer(
    run: Run, state: RunState, training: list[Snapshot], held_out: list[Snapshot], warn: Callable[[str], None]
) -> Tokenizer:
    """Load the tokenizer of a run that is resumed or forked, after checking that the datasets go with it."""
    _check_templates([*training, *held_out], warn)
    tokenizer, pins = _saved_tokenizer(run, state, training, warn), state.recipe.data
    # With other data, the comparison of settings refuses the run, and says more.
    if pins == tuple(snapshot.manifest.id for snapshot in training[: len(pins)]):
        check_compatible(tokenizers_of([*training, *held_out]) | {run.url: tokenizer}, warn)
        for added in training[len(pins) :]:
            check_covers(tokenizer.info.vocab_size, added)
    return tokenizer


def _saved_tokenizer(run: Run, state: RunState, training: list[Snapshot], warn: Callable[[str], None]) -> Tokenizer:
    """Load the run's tokenizer, or if that is damaged the same from a dataset. The run then stores it anew."""
    try:
        return run.tokenizer(state)
    except DamagedError:
        for snapshot in training:
            if snapshot.manifest.tokenizer == state.tokenizer:
                warn(f"The tokenizer in {run.url} is damaged. Taking it from {snapshot.layout.root}.")
                return snapshot.tokenizer
        raise


def _widest_tokenizer(tokenizers: Sequence[Tokenizer], datasets: Sequence[Snapshot]) -> Tokenizer:
    """Choose the vocabulary that holds all the others, with the template that the run's chats were rendered with."""
    widest = max(tokenizers, key=lambda tokenizer: (bool(tokenizer.files), tokenizer.info.vocab_size))
    of_chats = next((snapshot.tokenizer for snapshot in datasets if snapshot.manifest.kind == "chat"), widest)
    if of_chats.template_files in ({}, widest.template_files):
        return widest
    return widest.changed(files=of_chats.template_files)


def _check_templates(datasets: Sequence[Snapshot], warn: Callable[[str], None]) -> None:
    """Warn where a run's chats were rendered with different templates."""
    chats = [snapshot for snapshot in datasets if snapshot.manifest.kind == "chat" and snapshot.tokenizer.chat_template]
    for other in chats[1:]:
        if other.tokenizer.chat_template != chats[0].tokenizer.chat_template:
            warn(
                f"{chats[0].layout.root} and {other.layout.root} were packed with different chat templates. The model "
                "learns both, and `sample` and `export` use the first. Pack them with the same --chat-template."
            )
            return


def with_extra_tokens(tokenizer: Tokenizer, state: RunState) -> Tokenizer:
    """Give a run's tokenizer names for the ids that its objective added."""
    objective = OBJECTIVES[state.recipe.rows.objective]
    added = objective.extra_tokens(tokenizer, state.vocab_size - state.first_sentinel)
    return tokenizer.changed(add=added) if added else tokenizer


def check_covers(vocab_size: int, snapshot: Snapshot) -> None:
    if (size := snapshot.manifest.tokenizer.vocab_size) > vocab_size:
        raise RunError(
            f"{snapshot.layout.root} has a vocabulary of {size:,} tokens, and the model only {vocab_size:,}. "
            "Training on it with --init-from grows the model to match."
        )
