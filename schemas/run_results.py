"""What the library's functions return for runs and models."""

from typing import Any, ClassVar

from schemas.results import Passage, Result
from schemas.steps import Skip, Weighting
from schemas.stored import Frozen


class PlannedSplit(Frozen, frozen=True, kw_only=True):
    """A split that a run reads. `overlong` counts documents longer than a row, which meet `overlong_rule`.

    The run takes `run_tokens` from it, in so many `epochs`.
    """

    url: str
    id: str
    split: str
    tokens: int
    packing: str
    epochs: float
    run_tokens: int
    overlong: int
    overlong_rule: str


class RunPlan(Frozen, frozen=True, kw_only=True):
    """What a run will do. `padding` is a share of its rows' places, and `memory` an estimate of bytes for a rank.

    `warnings` has all of the plan's, and `warning` the one about the device.
    """

    data: list[PlannedSplit]
    validation: list[PlannedSplit]
    model: str
    parameters: int
    vocab_size: int
    objective: str
    document_mask: bool
    steps: int
    epoch_steps: int
    batch_size: int
    seq_len: int
    tokens: int
    padding: float
    schedule: str
    lr: float
    warmup: int
    ranks: int
    device: str
    bf16: bool
    compiled: bool
    micro_batch_size: int
    memory: float
    warning: str | None
    warnings: list[str]
    fork: str | None
    mixture: list[Weighting]
    skips: list[Skip]


class TrainResult(Result, frozen=True, kw_only=True):
    """The run at `url` is at `step` of `steps`. The losses are the last that this call measured.

    `interrupted` says that a request to stop left work undone. `signal` is the request's, if it was one.
    """

    url: str
    step: int
    steps: int
    plan: RunPlan
    loss: float | None = None
    val_loss: float | None = None
    interrupted: bool = False
    signal: int | None = None
    warnings: list[str] = []


class DatasetScore(Frozen, frozen=True, kw_only=True):
    url: str
    split: str
    loss: float
    perplexity: float
    bits_per_byte: float | None
    tokens: int
    overlong: int


class EvalResult(Result, frozen=True, kw_only=True):
    """The loss over the `tokens` targets of all the datasets, and each one's.

    `bits_per_byte` is None where the targets spell no text, as without a tokenizer.
    """

    _BEYOND_JSON: ClassVar[tuple[str, ...]] = ("warnings",)

    loss: float
    perplexity: float
    bits_per_byte: float | None
    tokens: int
    datasets: list[DatasetScore]
    warnings: list[str] = []


class SampleResult(Result, frozen=True, kw_only=True):
    """The prompt with its continuation, or for a chat the answer alone."""

    text: str


class TracedDocument(Frozen, frozen=True, kw_only=True):
    document: int
    file: str
    line: int


class TracedRow(Frozen, frozen=True, kw_only=True):
    """A row of the dataset at `url`. `texts` has one entry for a concat row, and else one for each document."""

    url: str
    documents: list[TracedDocument]
    texts: list[list[Passage]]


class BatchResult(Result, frozen=True, kw_only=True):
    step: int
    rows: list[TracedRow]


class StepsResult(Result, frozen=True, kw_only=True):
    """The `steps` up to `last_step` that trained on a text, which the run's training data has `count` times.

    In the `target_steps` it took loss. The others only read it, as a prompt.
    """

    _BEYOND_JSON: ClassVar[tuple[str, ...]] = ("warnings",)

    steps: list[int]
    target_steps: list[int]
    count: int
    last_step: int
    warnings: list[str]


class ComparedRun(Frozen, frozen=True, kw_only=True):
    """A run's last `step` with its `loss`, and its last validation: at `val_step`, in all and for each dataset.

    `validated_on` describes each dataset's text. Two losses compare only where that is the same.
    """

    url: str
    step: int
    loss: float | None
    val_step: int | None
    val_loss: float | None
    validation: dict[str, float]
    validated_on: dict[str, str]


class CompareResult(Result, frozen=True, kw_only=True):
    """`settings` has those that differ, each with a value for each run. `plot` is the file that was drawn.

    The runs' `val_loss` compare only if they have the `same_validation` text.
    """

    runs: list[ComparedRun]
    settings: dict[str, list[Any]]
    plot: str | None
    same_validation: bool
