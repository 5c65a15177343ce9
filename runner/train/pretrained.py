"""A model that is trained already: a run's checkpoint, a folder or a Hub id."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec
import torch

from formats import storage
from formats.storage import urls
from formats.storage.model_files import ModelFiles
from formats.tokenizer import Tokenizer
from formats.tokenizer.resolve import MAIN_FILES, resolve_tokenizer
from runner.data.objectives import OBJECTIVES, with_extra_tokens
from runner.models.model import Model, build_model, seeded
from runner.models.weights import Tensors, read_architecture, read_weights, remove_others, write_model
from runner.train.checkpoints import read_part
from runner.train.folder import check_not_a_checkpoint, parse_run
from runner.train.ranks.world import ALONE, World, local_copy
from schemas.errors import RunError, SettingsError
from schemas.run import Architecture, RunState
from schemas.train import ObjectiveName, RowConfig


@dataclass(frozen=True)
class Pretrained:
    """`state` is a run's, and None for a Hugging Face model. The weights are read only when asked for."""

    name: str
    architecture: Architecture | None
    vocab_size: int
    tokenizer: Tokenizer
    weights: Callable[[], Tensors]
    state: RunState | None = None

    @property
    def rows(self) -> RowConfig:
        """How it was trained, as far as is known."""
        if self.state:
            return msgspec.structs.replace(self.state.recipe.rows, overlong=self.state.chosen_overlong)
        context = self.architecture.context if self.architecture else 0
        return RowConfig(seq_len=min(context or 1024, 1024))

    def full_tokenizer(self) -> Tokenizer:
        """Give its tokenizer with the tokens that a run's objective added."""
        return with_extra_tokens(self.tokenizer, self.state) if self.state else self.tokenizer

    def model(self) -> Model:
        factory = self.state.recipe.model if self.state else None
        with seeded(0):
            model = build_model(self.architecture, factory, self.vocab_size, self.rows.seq_len)
        model.load_weights(self.weights(), self.name)
        return model.eval()

    def useful_ids(self, objective: ObjectiveName, first_extra_id: int) -> int:
        """Count the ids whose embeddings a new run inherits. Its objective's ids serve only the same objective."""
        if self.state is None or not OBJECTIVES[self.rows.objective].adds_ids:
            return self.vocab_size
        means_the_same = (objective, first_extra_id) == (self.rows.objective, self.state.first_sentinel)
        return self.vocab_size if means_the_same else self.state.first_sentinel

    def resized(self, vocab_size: int, kept: int) -> Tensors:
        """Give the weights with the first `kept` embeddings. A new one starts near their mean, so no logit leaps."""
        weights = self.weights()
        for name in {"embedding.weight", "head.weight"} & weights.keys():
            old = weights[name][:kept]
            noise = torch.randn(vocab_size - len(old), old.shape[1], generator=torch.Generator().manual_seed(0))
            weights[name] = torch.cat([old, old.mean(0) + 0.1 * old.std() * noise])
        return weights


def open_pretrained(location: str, world: World = ALONE) -> Pretrained:
    """Open a run, a folder or a Hub id. If one rank of `world` then reads its weights, all must."""
    run, step = parse_run(location)
    state = run.state() if step is None else run.existing_state()
    if state:
        checkpoint = run.checkpoint(state, step)
        name, weights = f"{run.url}#{checkpoint.step}", partial(read_part, run, checkpoint, "model", world)
        return Pretrained(name, state.architecture, state.vocab_size, run.tokenizer(state), weights, state)
    files = ModelFiles(location, "run or model")
    shape, vocab_size = read_architecture(files)
    if any(map(files.locate, MAIN_FILES)):
        tokenizer = resolve_tokenizer(files, needs_eos=False, warn=world.reporter.warn)
    else:
        eos = files.json("config.json").get("eos_token_id")
        tokenizer = Tokenizer.stand_in(vocab_size, eos[0] if isinstance(eos, list) else eos)
    weights = partial(read_weights, files, shape, partial(local_copy, world=world))
    return Pretrained(str(files), shape, vocab_size, tokenizer, weights)


def export_run(location: str, output: str, overwrite: bool, warn: Callable[[str], None]) -> list[str]:
    """Write a run's checkpoint for `transformers`, and return the files."""
    parse_run(location)[0].existing_state()
    check_not_a_checkpoint(output)
    trained, folder = open_pretrained(location), urls.normalize(output)
    if trained.architecture is None:
        raise RunError(
            f"{trained.name} is a model of your own, which `transformers` lacks. "
            "Its weights are in its checkpoints folder."
        )
    if not overwrite and storage.stat(urls.join(folder, "config.json")):
        raise SettingsError(f"{folder} holds a model already. Give another --output, or replace it with --overwrite.")
    tokenizer = trained.full_tokenizer()
    written = write_model(folder, trained.architecture, trained.weights(), tokenizer, trained.rows.seq_len, warn)
    if overwrite:
        remove_others(folder, written, bool(tokenizer.files))
    return written
