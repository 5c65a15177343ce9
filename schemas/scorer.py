"""The settings and the result of `tokenmill train-scorer`."""

from typing import Annotated, Any

from schemas.errors import SettingsError
from schemas.results import Result
from schemas.settings import Config, Natural, Positive, about
from schemas.stored import Frozen


class ScorerConfig(Config, frozen=True, kw_only=True):
    """Settings of `tokenmill train-scorer`."""

    url: Annotated[str | None, about("With --column: the dataset that has it.", names="dataset", positional="URL")] = (
        None
    )
    column: Annotated[str | None, about("A column of numbers to learn, from the documents that have one.")] = None
    good: Annotated[tuple[str, ...], about("A dataset of what should score high. Repeatable.", names="dataset")] = ()
    bad: Annotated[tuple[str, ...], about("A dataset of what should score low. Repeatable.", names="dataset")] = ()
    output: Annotated[str, about("The scorer's file or URL.")]
    tokens: Annotated[Positive, about("Learn from a sample of about so many tokens, where there are more.")] = (
        500_000_000
    )
    seed: Annotated[Natural, about("Decides the sample, the held-out documents and the order of training.")] = 0
    overwrite: Annotated[bool, about("Replace another scorer at --output.")] = False

    def __post_init__(self) -> None:
        given = [bool(value) for value in (self.url, self.column, self.good, self.bad)]
        if given not in ([True, True, False, False], [False, False, True, True]):
            raise SettingsError(
                "Say what to learn: give either --good URL and --bad URL, or a dataset's URL and --column NAME."
            )
        if self.output.endswith("/") or not self.output:
            raise SettingsError(f"--output names the scorer's file. Give one such as {self.output}quality.scorer.")


class Phrase(Frozen, frozen=True, kw_only=True):
    """An n-gram, with the text that nearly always surrounds it, and the shares of the two sides that have it.

    For a column, the sides are the documents above its median and the others.
    """

    text: str
    weight: float
    in_good: float
    in_bad: float


class ScorerResult(Result, frozen=True, kw_only=True):
    """A scorer has an `auc`, or for a column Spearman's `correlation`. `length_alone` is the same of length alone.

    These are of `held_out` documents among the `documents` that it learned from. `good_ngrams` and `bad_ngrams` are
    those that do most to part the sides.
    """

    url: str
    bytes: int
    auc: float | None = None
    correlation: float | None = None
    better_than_chance: bool
    length_alone: float
    documents: int
    tokens: int
    held_out: int
    duplicates: int
    good_ngrams: list[Phrase]
    bad_ngrams: list[Phrase]
    warnings: list[str]

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().as_dict().items() if value is not None}
