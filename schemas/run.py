"""`run.json`: all that decides a run's steps, and the checkpoints that it has."""

from typing import Annotated, Literal

from msgspec import Meta

from schemas.manifest import Count, Hash, TokenizerInfo
from schemas.stored import Frozen
from schemas.train import RowConfig

RUN_VERSION = 2
ORDER_VERSION = 1

Dimension = Annotated[int, Meta(ge=1)]


class RopeScaling(Frozen, frozen=True, kw_only=True):
    """Llama 3's scaling of the long wavelengths, under its names in `transformers`."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


class Architecture(Frozen, frozen=True, kw_only=True):
    """The shape of the built-in decoder, apart from its vocabulary."""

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


class Weighting(Frozen, frozen=True, kw_only=True):
    """The mixture's weights once `step` steps are done. None of them means by size."""

    step: Count
    weights: tuple[float, ...]


class Extension(Frozen, frozen=True, kw_only=True):
    """The run was lengthened after `step`, whose learning rate was `lr`."""

    step: Count
    lr: float


class Checkpoint(Frozen, frozen=True, kw_only=True):
    """`tokens` counts the targets trained on so far. `model` and `optimizer` are its files' hashes."""

    step: Dimension
    tokens: Count
    model: Hash
    optimizer: Hash
    permanent: bool = False


class RunState(Frozen, frozen=True, kw_only=True):
    """`architecture` is None for a user's model. The span objective's ids start at `first_sentinel`."""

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
    extension: Extension | None = None
    checkpoints: tuple[Checkpoint, ...] = ()
