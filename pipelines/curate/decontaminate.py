"""`--decontaminate`: drop the training documents that quote a benchmark."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from pipelines.curate.curator import Context, Curator, Plan, without_text
from schemas.errors import SettingsError, require_extra
from schemas.settings import Config, about

if TYPE_CHECKING:
    from pipelines.curate.batch import Batch


class Decontaminate(Curator):
    class Flags(Config, frozen=True, kw_only=True):
        decontaminate: Annotated[
            tuple[str, ...],
            about(
                "Drop training documents that quote an item of these benchmark files. Repeatable.", names="benchmark"
            ),
        ] = ()
        decontaminate_field: Annotated[
            tuple[str, ...], about("A field of the benchmarks' items to look for. Repeatable. Default: all their text.")
        ] = ()
        decontaminate_whole: Annotated[bool, about("Also drop a document that is an item's text, however short.")] = (
            False
        )

        def __post_init__(self) -> None:
            if self.decontaminate_field and not self.decontaminate:
                raise SettingsError("--decontaminate-field names a field of a benchmark. Add --decontaminate INPUT.")
            if self.decontaminate_whole and not self.decontaminate:
                raise SettingsError("--decontaminate-whole needs a benchmark. Add --decontaminate INPUT.")

    reasons = ("contaminated",)

    def __init__(self, settings: Mapping[str, Any], data: bytes = b"") -> None:
        from pipelines.curate.benchmark_items import StoredBenchmarks

        self._benchmarks = StoredBenchmarks(data)

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        require_extra("curate", "--decontaminate", "numba")
        from pipelines.curate.benchmark_items import read_benchmarks

        if not context.tokenizer.files:
            raise without_text("The dataset")
        info, items = read_benchmarks(
            flags.decontaminate, flags.decontaminate_field, context.tokenizer, context.warn, flags.decontaminate_whole
        )
        return Plan({"benchmarks": msgspec.to_builtins(info)}, data=items)

    def apply(self, batch: "Batch") -> None:
        if batch.is_training:
            left = batch.left
            quoted = self._benchmarks.index.quoted_texts(batch.reading.words, left)
            items = list(map(self._benchmarks.item, quoted[quoted >= 0]))
            batch.drop(left[quoted >= 0], "contaminated", counterparts=items)
            if equal := dict(self._benchmarks.equal_items(batch.reading)):
                batch.drop(list(equal), "contaminated", counterparts=list(equal.values()))
