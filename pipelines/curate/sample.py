"""`--sample`: keep a share of the documents."""

from typing import TYPE_CHECKING, Annotated

from pipelines.curate.curator import Context, Curator, Plan
from schemas.errors import SettingsError
from schemas.settings import Config, Share, about

if TYPE_CHECKING:
    from pipelines.curate.batch import Batch

ANNOTATION_SEED = 2**32  # For `annotate --sample`. No `curate --sample` reaches it, so the two choose apart.


class Sample(Curator):
    class Flags(Config, frozen=True, kw_only=True):
        sample: Annotated[Share | None, about("Keep this share of the documents, chosen by a hash of their text.")] = (
            None
        )

        def __post_init__(self) -> None:
            if self.sample == 0:
                raise SettingsError("--sample 0 leaves nothing. Give a share such as 0.1.")

    reasons = ("sample",)

    @classmethod
    def is_on(cls, flags: Flags) -> bool:
        return flags.sample not in (None, 1)

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        # Seed 0 is that of --val-fraction. With a seed that chose these documents, a sample would keep them all.
        earlier = context.dataset.manifest.settings.get("curation", []) if context.dataset else []
        seed = 1 + sum("sample" in curation for curation in earlier)
        return Plan({"sample": flags.sample}, {"seed": seed})

    def apply(self, batch: "Batch") -> None:
        batch.drop(~batch.in_sample(self.settings["sample"], self.settings["seed"]), "sample")
