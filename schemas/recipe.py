"""A recipe's trials, its lock file, and the result of `tokenmill build`. See docs/recipes.md."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from schemas.errors import SettingsError
from schemas.results import Result
from schemas.settings import Config, Positive, about
from schemas.stored import Frozen
from schemas.train import TrainConfig

LOCK_VERSION = 1
# The flags of `runner train` that a trial sets itself, or with which its runs would not be alike.
NOT_FOR_TRIALS = {
    **dict.fromkeys(
        ("data", "weights", "stages", "reweight"), "Each dataset of `train` gets its own runs. Make a `mix`."
    ),
    **dict.fromkeys(("output", "dry_run", "extend", "fork"), "The trial keeps and resumes its own runs. Leave it out."),
    **dict.fromkeys(("epochs", "stop_after"), "All runs must be equally long. Give `tokens` or `steps`."),
    "val_data": "Name the held-out dataset in `judge-on`.",
}


class _TrialFlags(Config, frozen=True, kw_only=True):
    train: Annotated[tuple[str, ...], about("The datasets to compare.", names="dataset")]
    judge_on: Annotated[str, about("The held-out dataset: its val split, or else all of it.", names="dataset")]
    seeds: Annotated[int, Meta(ge=1, le=1000), about("How many models are trained on each dataset.")] = 3
    eval_tokens: Annotated[Positive | None, about("Judge on about so many of the held-out tokens. Default: all.")] = (
        None
    )


if TYPE_CHECKING:

    class _AllFlags(_TrialFlags, TrainConfig, frozen=True, kw_only=True): ...

else:
    _AllFlags = msgspec.defstruct(
        "TrialConfig",
        [
            (field.name, field.type, field.default)
            for field in msgspec.structs.fields(TrainConfig)
            if field.name not in (*NOT_FOR_TRIALS, *_TrialFlags.__struct_fields__)
        ],
        bases=(_TrialFlags,),
        frozen=True,
        kw_only=True,
    )


class TrialConfig(_AllFlags, frozen=True, kw_only=True):
    """Settings of a trial."""

    def __post_init__(self) -> None:
        if not self.train:
            raise SettingsError("`train` is empty. Name the datasets to compare.")
        TrainConfig(data=self.train, output="", **runner_flags(msgspec.structs.asdict(self)))


def runner_flags(settings: dict[str, Any]) -> dict[str, Any]:
    """Pick, of a trial's settings, those of `runner train`."""
    return {name: value for name, value in settings.items() if name not in _TrialFlags.__struct_fields__}


class LockedStep(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """All that decides a dataset or a trial, on any machine.

    `files` has, for each setting, its files by name, each with a hash of its content or with its store's version.
    `uses` has the earlier steps that it reads, each with a hash of that one's entry.
    """

    command: str
    settings: dict[str, Any]
    files: dict[str, dict[str, str]] = {}
    uses: dict[str, str] = {}
    id: str | None = None


class Lock(Frozen, frozen=True, kw_only=True):
    """`versions` are those of the libraries that can change an id."""

    version: int = LOCK_VERSION
    versions: dict[str, str] = {}
    datasets: dict[str, LockedStep] = {}
    trials: dict[str, LockedStep] = {}


class BuiltDataset(Frozen, frozen=True, kw_only=True):
    """A dataset, a tokenizer or a scorer. In a dry run, `built` says that it would be, and its `id` is then None."""

    url: str
    id: str | None
    built: bool
    reason: str


class TrialArm(Frozen, frozen=True, kw_only=True):
    """One dataset's `runs` in a trial, with the `bits_per_byte` of each, their `mean` and their standard deviation.

    Each run had so many `tokens`, in so many `epochs`. `repeats` are those that a mixture has within it. A dry run has
    only the results that are known.
    """

    bits_per_byte: list[float]
    mean: float | None
    spread: float | None
    tokens: int | None
    epochs: float | None
    repeats: float | None
    seeds: list[int]
    runs: list[str]


class Comparison(Frozen, frozen=True, kw_only=True):
    """The mean of `second` less that of `first`, and the `noise`: the most that seeds alone are likely to cause.

    `better` is the dataset with fewer bits per byte, or None where the difference is within the noise, or the two have
    the `same_id`.
    """

    first: str
    second: str
    difference: float
    noise: float | None
    same_id: bool
    better: str | None


class Verdict(Frozen, frozen=True, kw_only=True):
    """A trial's comparisons, and the file of its `plot`. It `trained` so many runs, or in a dry run would."""

    judged_on: str
    comparisons: list[Comparison]
    plot: str | None
    trained: int


class BuildResult(Result, frozen=True, kw_only=True):
    """`trials` has each trial's results by dataset, and `verdicts` what follows from them."""

    _BEYOND_JSON: ClassVar[tuple[str, ...]] = ("warnings",)

    datasets: dict[str, BuiltDataset]
    trials: dict[str, dict[str, TrialArm]]
    verdicts: dict[str, Verdict]
    lock: str
    dry_run: bool
    warnings: list[str]
