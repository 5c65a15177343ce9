"""`run.json`: all that decides a run's steps, and the checkpoints that it has."""

from typing import Annotated, Any, Literal

from msgspec import Meta, structs

from schemas.manifest import Count, Hash, TokenizerInfo
from schemas.steps import Skip, Weighting
from schemas.stored import Frozen
from schemas.train import Overlong, RowConfig

RUN_VERSION = 4
ORDER_VERSION = 1

Dimension = Annotated[int, Meta(ge=1)]


class RopeScaling(Frozen, frozen=True, kw_only=True):
    """Llama 3's scaling of the long wavelengths, under its names in `transformers`."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


class Architecture(Frozen, frozen=True, kw_only=True):
    """The shape of the built-in decoder, apart from its vocabulary. `family` is its `model_type` in `transformers`.

    In the `sliding_layers`, a token sees the last `sliding_window` tokens, itself among them.
    """

    family: str = "llama"
    hidden: Dimension
    layers: Dimension
    heads: Dimension
    kv_heads: Dimension
    head_dim: Dimension
    feed_forward: Dimension
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    norm_eps: float = 1e-5
    tied: bool = True
    context: Count = 0
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    sliding_window: Dimension | None = None
    sliding_layers: tuple[Count, ...] = ()


class RunRecipe(Frozen, frozen=True, kw_only=True):
    """The settings that a resumed run must repeat. `data` holds dataset ids."""

    data: tuple[Hash, ...]
    model: str | None
    init_from: str | None
    rows: RowConfig
    batch_size: Dimension
    shuffle_window: Dimension
    seed: Count
    steps: Dimension
    lr: float
    schedule: Literal["cosine", "wsd"]
    warmup: Count
    decay_share: float
    min_lr_ratio: float
    weight_decay: float
    beta1: float
    beta2: float
    clip: float

    def flat(self) -> dict[str, Any]:
        """Give each setting by its name in `TrainConfig`."""
        settings = structs.asdict(self)
        return structs.asdict(settings.pop("rows")) | settings


class MixtureSettings(Frozen, frozen=True, kw_only=True):
    """What `--weights` and `--stage` say."""

    weights: tuple[float, ...]
    stages: tuple[Weighting, ...] = ()


class ForkPoint(Frozen, frozen=True, kw_only=True):
    """The run that a fork went on from, the checkpoint's step, and the hash of its weights."""

    run: str
    step: Dimension
    model: Hash

    def __str__(self) -> str:
        return f"{self.run}#{self.step}"


class Extension(Frozen, frozen=True, kw_only=True):
    """The run took another schedule after `step`, whose learning rate was `lr`.

    `length` is that of the schedule before, where `--extend` replaced it and the run's version recorded that.
    """

    step: Count
    lr: float
    length: Dimension | None = None


class Checkpoint(Frozen, frozen=True, kw_only=True):
    """`tokens` counts the targets trained on so far. `model` and `optimizer` are its files' hashes."""

    step: Dimension
    tokens: Count
    model: Hash
    optimizer: Hash
    permanent: bool = False


class RunState(Frozen, frozen=True, kw_only=True):
    """`architecture` is None for a user's model. The ids that an objective adds start at `first_sentinel`.

    `mixture` has the weights of every step, a parent's included. A resumed run must repeat `mixture_settings`.
    `init_checkpoint` is the RUN#STEP that `--init-from` stood for.
    """

    format: Literal["tokenmill-run"] = "tokenmill-run"
    version: int = RUN_VERSION
    order_version: int = ORDER_VERSION
    recipe: RunRecipe
    locations: tuple[str, ...]
    validation: tuple[str, ...]
    architecture: Architecture | None
    vocab_size: Dimension
    first_sentinel: Count
    tokenizer: TokenizerInfo
    mixture: tuple[Weighting, ...]
    mixture_settings: MixtureSettings
    skips: tuple[Skip, ...] = ()
    extensions: tuple[Extension, ...] = ()
    eval_tokens: Dimension | None = None
    fork: ForkPoint | None = None
    init_checkpoint: str | None = None
    wandb_id: str | None = None
    checkpoints: tuple[Checkpoint, ...] = ()

    @property
    def saved_step(self) -> int:
        """The step that it would go on from."""
        if self.checkpoints:
            return self.checkpoints[-1].step
        return self.fork.step if self.fork else 0

    @property
    def chosen_overlong(self) -> Overlong | None:
        """The rule that may serve further data. Before version 4, `drop` was stored where the user gave none."""
        rule = self.recipe.rows.overlong
        return None if rule == "drop" and self.version < 4 else rule

    def length_at(self, step: int) -> int:
        """Give the length of the schedule that a step follows."""
        return next(
            (later.length for later in self.extensions if later.length and step <= later.step), self.recipe.steps
        )

    def settings(self) -> dict[str, Any]:
        """Describe all that decides its steps, each as a number or a text."""
        shape = structs.asdict(self.architecture) if self.architecture else {}
        lists = {"data": self.locations, "mixture": self.mixture, "skip_steps": self.skips}
        settings = self.recipe.flat() | {
            "fork": self.fork,
            "eval_tokens": self.eval_tokens,
            "vocab_size": self.vocab_size,
        }
        settings |= shape
        settings |= {name: " ".join(map(str, values)) or None for name, values in lists.items()}
        return {
            name: value if isinstance(value, int | float | None) else str(value) for name, value in settings.items()
        }
