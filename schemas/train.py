"""The settings of `runner train` and `runner eval`."""

import difflib
from typing import Annotated, Literal

from msgspec import Meta

from schemas.errors import SettingsError
from schemas.settings import Config, Natural, Positive, Share, Size, about
from schemas.steps import parse_skips, parse_stages

PRESET_NAMES = ("tiny", "small", "125m", "350m", "1b")
USEFUL_EPOCHS = 4  # Up to here, repeated data is nearly as good as new (Muennighoff et al. 2023).
DEFAULT_WINDOW = 4_000_000_000
_NO_DATA = "DATA is missing. Name a dataset that `tokenmill pack` wrote."

ObjectiveName = Literal["causal", "prefix", "span", "fim"]
Packing = Literal["concat", "whole"]
Overlong = Literal["drop", "truncate"]
NotNegative = Annotated[float, Meta(ge=0)]
BelowOne = Annotated[float, Meta(ge=0, lt=1)]


def is_config_file(model: str) -> bool:
    return model.partition("?")[0].lower().endswith(".json")


def preset_name(model: str) -> str:
    """Check a `--model` that is neither a config file nor a factory."""
    if model.lower() not in PRESET_NAMES:
        near = difflib.get_close_matches(model.lower(), PRESET_NAMES, n=1)
        hint = f"Did you mean {near[0]}?" if near else "A trained model goes to --init-from."
        raise SettingsError(
            f"--model {model} is none of {', '.join(PRESET_NAMES)}, nor CONFIG.json or package.module:factory. {hint}"
        )
    return model.lower()


class RowConfig(Config, frozen=True, kw_only=True):
    """How documents become rows."""

    seq_len: Positive
    objective: ObjectiveName = "causal"
    packing: Packing | None = None
    document_mask: bool = False
    overlong: Overlong | None = None
    noise_density: Annotated[float, Meta(gt=0, lt=1)] = 0.15
    mean_span: Annotated[float, Meta(ge=1)] = 3.0
    fim_rate: Share = 0.5


class MachineConfig(Config, frozen=True, kw_only=True):
    """Where and how a model runs. None of it changes which rows a step has."""

    nproc: Annotated[Positive, about("Ranks to start on this machine. Leave it out under torchrun.")] = 1
    device: Annotated[Literal["auto", "cpu", "cuda"], about("auto is CUDA where there is a GPU.")] = "auto"
    precision: Annotated[
        Literal["auto", "bf16", "fp32"], about("auto is bf16 autocast on a GPU that has it, else fp32.")
    ] = "auto"
    compile: Annotated[bool | None, about("Use torch.compile. Default: on CUDA.")] = None
    micro_batch_size: Annotated[Positive | None, about("Rows in one forward pass. Default: by seq-len.")] = None
    cache_dir: Annotated[
        str | None, about("Where remote shards are kept. Default: ~/.cache/tokenmill.", names="folder")
    ] = None
    cache_size: Annotated[Size | None, about("The cache's bound. Default: 32GB, or two windows if more.")] = None


class TrainConfig(MachineConfig, frozen=True, kw_only=True):
    """Settings of `runner train`."""

    data: Annotated[
        tuple[str, ...], about("The datasets to train on. A fork has its parent's.", positional="DATA")
    ] = ()
    output: Annotated[str, about("The run's folder or URL. A run that is there resumes.")]
    model: Annotated[
        str | None,
        about(
            "tiny, small, 125m, 350m, 1b, CONFIG.json or package.module:factory. Default: tiny.",
            names="model",
            one_of="model",
        ),
    ] = None
    init_from: Annotated[
        str | None,
        about("Start from the weights of a Hub id, a folder, RUN or RUN#STEP.", names="weights", one_of="model"),
    ] = None
    fork: Annotated[
        str | None, about("Go on from RUN#STEP as a new run, which has that one's settings unless you give others.")
    ] = None
    seq_len: Annotated[Positive | None, about("Tokens in a row. Default: by model.")] = None
    batch_size: Annotated[Positive | None, about("Rows in a step, over all ranks. Default: by model.")] = None
    epochs: Annotated[
        Annotated[float, Meta(gt=0)] | None, about("Passes over the data. Default: 1.", one_of="length")
    ] = None
    steps: Annotated[Positive | None, about("The run's length in steps.", one_of="length")] = None
    tokens: Annotated[Positive | None, about("The run's length in tokens, such as 10B.", one_of="length")] = None
    seed: Annotated[Natural, about("Seeds the weights, the order and the objective.")] = 0

    lr: Annotated[NotNegative | None, about("The peak learning rate. Default: by model.")] = None
    schedule: Annotated[Literal["cosine", "wsd"], about("Cosine decay, or warm-up, stable, decay.")] = "cosine"
    warmup: Annotated[Natural | None, about("Warm-up steps. Default: 5% of the run, at most 2,000.")] = None
    decay_share: Annotated[Share, about("For wsd: the share of the run that decays.")] = 0.2
    min_lr_ratio: Annotated[Share, about("The last step's learning rate, as a share of the peak.")] = 0.1
    weight_decay: Annotated[NotNegative, about("AdamW's decay, on matrices only.")] = 0.1
    beta1: Annotated[BelowOne, about("AdamW's first moment.")] = 0.9
    beta2: Annotated[BelowOne, about("AdamW's second moment.")] = 0.95
    clip: Annotated[NotNegative, about("The gradient norm's ceiling; 0 for none.")] = 1.0

    objective: Annotated[ObjectiveName, about("What the model predicts.")] = "causal"
    packing: Annotated[
        Packing | None, about("How documents fill rows. Default: concat for text, whole for chat and pairs.")
    ] = None
    document_mask: Annotated[bool, about("Keep attention inside each document of a concat row.")] = False
    overlong: Annotated[
        Overlong | None, about("What to do with a chat or pair longer than a row. Default: refuse.")
    ] = None
    noise_density: Annotated[float, Meta(gt=0, lt=1), about("For span: the share of tokens hidden.")] = 0.15
    mean_span: Annotated[float, Meta(ge=1), about("For span: the mean length of a hidden run.")] = 3.0
    fim_rate: Annotated[Share, about("For fim: the share of documents that are rearranged.")] = 0.5
    weights: Annotated[tuple[NotNegative, ...], about("Each dataset's share of rows, as 3,1. Default: by size.")] = ()
    stages: Annotated[
        tuple[str, ...], about("STEP:W,W gives the weights from that step on. Repeatable.", flag="--stage")
    ] = ()
    skip_steps: Annotated[
        tuple[str, ...], about("A-B passes over the data of those steps, and keeps the run's length. Repeatable.")
    ] = ()
    shuffle_window: Annotated[Size, about("Rows are shuffled among shards of this many bytes.")] = DEFAULT_WINDOW

    val_data: Annotated[
        tuple[str, ...], about("A dataset to validate on. Default: DATA's val splits. Repeatable.")
    ] = ()
    eval_every: Annotated[
        Natural | None, about("Steps between validations. Default: a tenth of the run, 50 at least.")
    ] = None
    eval_tokens: Annotated[
        Positive | None, about("Validate on about this many tokens a dataset. Default: the run's so far, or all.")
    ] = None
    save_every: Annotated[Natural, about("Steps between checkpoints; 0 for the last only.")] = 1000
    keep_last: Annotated[Positive, about("How many of the latest checkpoints are kept.")] = 3
    keep_every: Annotated[Positive | None, about("Keep for good the checkpoint of every Nth step.")] = None
    stop_after: Annotated[Positive | None, about("Save and exit after this step.")] = None
    extend: Annotated[bool, about("Let a resumed run become longer.")] = False
    reweight: Annotated[bool, about("Let a resumed run take other --weights or stages.")] = False
    activation_checkpointing: Annotated[bool, about("Recompute each layer in the backward pass.")] = False
    shard_optimizer: Annotated[bool, about("Spread AdamW's state over the ranks.")] = False
    tensorboard: Annotated[bool, about("Also write TensorBoard events.")] = False
    wandb: Annotated[str | None, about("Also log to this project of Weights & Biases.")] = None
    dry_run: Annotated[bool, about("Print the plan and train nothing.")] = False

    def __post_init__(self) -> None:
        if not self.data and not self.fork:
            raise SettingsError(_NO_DATA)
        if sum(length is not None for length in (self.epochs, self.steps, self.tokens)) > 1:
            raise SettingsError("--epochs, --steps and --tokens each set the run's length. Give one of them.")
        if self.model is not None and self.init_from is not None:
            raise SettingsError("--init-from brings its own architecture. Leave out --model.")
        parse_stages(self.stages)
        parse_skips(self.skip_steps)

    def last_step(self, length: int) -> int:
        """Give the step after which this call ends, in a run of that length: its last, or `--stop-after`."""
        return min(length, self.stop_after or length)


class TrainRequest(TrainConfig, frozen=True, kw_only=True):
    """The settings with the names of those that were `given`. A fork inherits the others."""

    given: tuple[str, ...] = ()


class EvalConfig(MachineConfig, frozen=True, kw_only=True):
    """Settings of `runner eval`."""

    model: Annotated[str, about("RUN, RUN#STEP, a Hub id or a model's folder.", positional="MODEL")]
    data: Annotated[tuple[str, ...], about("The datasets to evaluate on.", positional="DATA")]
    split: Annotated[str, about("train or val.")] = "val"
    seq_len: Annotated[Positive | None, about("Tokens in a row. Default: the run's, or 1024.")] = None
    objective: Annotated[ObjectiveName | None, about("What is predicted. Default: the run's, or causal.")] = None
    packing: Annotated[
        Packing | None, about("How documents fill rows. Default: the run's, or by the dataset's kind.")
    ] = None
    document_mask: Annotated[bool | None, about("Keep attention inside each document. Default: the run's.")] = None
    overlong: Annotated[
        Overlong | None, about("What to do with a chat or pair longer than a row. Default: the run's, or refuse.")
    ] = None
    eval_tokens: Annotated[Positive | None, about("Evaluate about this many tokens a dataset. Default: all.")] = None
    per_document: Annotated[
        str | None, about("Write each document's loss, with its file and line, to this JSONL file.")
    ] = None

    def __post_init__(self) -> None:
        if not self.data:
            raise SettingsError(_NO_DATA)


class SampleConfig(Config, frozen=True, kw_only=True):
    """Settings of `runner sample`."""

    model: Annotated[str, about("RUN, RUN#STEP, a Hub id or a model's folder.", positional="MODEL")]
    prompt: Annotated[str, about("The text to continue.")] = ""
    chat: Annotated[bool, about("Take the prompt as a user's turn, and give the answer.")] = False
    max_tokens: Annotated[Positive, about("The most tokens to generate.")] = 100
    temperature: Annotated[NotNegative, about("0 always takes the likeliest token.")] = 0.8
    top_k: Annotated[Positive, about("Choose among this many tokens.")] = 50
    seed: Annotated[int, Meta(ge=0), about("Seeds the choices.")] = 0
    device: Annotated[Literal["auto", "cpu", "cuda"], about("auto is CUDA where there is a GPU.")] = "auto"

    def __post_init__(self) -> None:
        if self.seed >= 2**64:
            raise SettingsError(f"--seed cannot be {self.seed}. Give one below 2^64.")
