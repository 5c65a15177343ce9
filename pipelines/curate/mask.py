"""`--mask`: replace personal data and keys with stand-ins, before anything is stored.

A stand-in is the same for all values of its kind. Made-up values in rotation would depend on the order of the
documents, and a hash would let a guess be confirmed.
"""

from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Annotated, Literal

from pipelines.curate.curator import Context, Curator, Plan
from schemas.settings import Config, about

if TYPE_CHECKING:
    from pipelines.curate.batch import Batch


class Mask(Curator):
    class Flags(Config, frozen=True, kw_only=True):
        masks: Annotated[
            tuple[Literal["email", "ip", "phone", "secret"], ...],
            about("Replace these with a stand-in, in the text and in kept fields. Repeatable.", flag="--mask"),
        ] = ()

    commands = ("pack",)

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        from pipelines.curate.personal_data import VERSION

        return Plan({"masks": sorted(set(flags.masks))}, {"version": VERSION}, reads_text=False, works_on="texts")

    def apply(self, batch: "Batch") -> None:
        import pyarrow as pa

        from pipelines.curate.personal_data import masked
        from pipelines.curate.text_batch import TextBatch

        by_kind: dict[str, list[int]] = {}

        def edit(strings: list[str]) -> list[str]:
            edited, counts = masked(strings, self.settings["masks"])
            by_kind.update(counts)
            return edited

        assert isinstance(batch, TextBatch)
        edges = list(pairwise(accumulate(batch.edit_strings(edit), initial=0)))
        for kind in self.settings["masks"]:
            counts = [sum(by_kind[kind][start:stop]) for start, stop in edges]
            batch.add_column(f"masked_{kind}", pa.array(counts, pa.int64()))


def masked_for(config: Config, texts: list[str]) -> list[str]:
    """Mask texts that are to be shown, as a command's config asks. They may end up in a log."""
    if not (masks := getattr(config, "masks", ())):
        return texts
    from pipelines.curate.personal_data import masked

    return masked(texts, masks)[0]
