"""`--min-tokens` and `--max-tokens`: drop short and long documents."""

import math
from typing import TYPE_CHECKING, Annotated

import msgspec

from pipelines.curate.curator import Context, Curator, Plan
from schemas.errors import SettingsError
from schemas.settings import Config, Natural, Positive, about

if TYPE_CHECKING:
    from pipelines.curate.batch import Batch


class Length(Curator):
    class Flags(Config, frozen=True, kw_only=True):
        min_tokens: Annotated[Natural | None, about("Drop documents of fewer tokens, BOS and EOS included.")] = None
        max_tokens: Annotated[Positive | None, about("Drop documents of more tokens.")] = None

        def __post_init__(self) -> None:
            if self.max_tokens and (self.min_tokens or 0) > self.max_tokens:
                raise SettingsError(
                    f"--min-tokens {self.min_tokens} is over --max-tokens {self.max_tokens}. Change one."
                )

    reasons = ("length",)

    @classmethod
    def is_on(cls, flags: Flags) -> bool:
        return bool(flags.min_tokens or flags.max_tokens)

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        return Plan({name: limit for name, limit in msgspec.to_builtins(flags).items() if limit}, reads_text=False)

    def apply(self, batch: "Batch") -> None:
        least, most = self.settings.get("min_tokens", 0), self.settings.get("max_tokens", math.inf)
        batch.drop((batch.lengths < least) | (batch.lengths > most), "length")
