"""`curate --where`: keep the documents whose columns meet conditions. `pack` tests records, in `selector.py`."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from pipelines.curate.curator import Context, Curator, Plan, without_column
from schemas.conditions import Condition, parse_condition
from schemas.errors import InputError
from schemas.settings import Config, about

if TYPE_CHECKING:
    from pipelines.curate.batch import Batch


class Where(Curator):
    class Flags(Config, frozen=True, kw_only=True):
        where: Annotated[
            tuple[str, ...], about("Keep the documents for which 'COLUMN OP VALUE' holds. Repeatable.")
        ] = ()

        def __post_init__(self) -> None:
            for condition in self.where:
                parse_condition(condition)

    commands = ("curate",)
    reasons = ("where",)
    is_private = True

    def __init__(self, settings: Mapping[str, Any], data: bytes = b"") -> None:
        from pipelines.curate.comparison import Comparison

        self._comparisons = list(map(Comparison, msgspec.convert(settings["where"], list[Condition])))
        self._paths: list[list[str]] = settings["paths"]

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        from formats.dataset.columns import column_path, document_schema
        from pipelines.read.arrow_rows import column_paths

        assert context.dataset
        schema, conditions = document_schema(context.dataset.manifest), list(map(parse_condition, flags.where))
        paths = [column_path(schema, condition.field) for condition in conditions]
        for condition, path in zip(conditions, paths, strict=True):
            if path is None:
                raise without_column("--where", condition.field, column_paths(schema))
        return Plan({"where": msgspec.to_builtins(conditions)}, {"paths": paths}, reads_text=False, reads_columns=True)

    def apply(self, batch: "Batch") -> None:
        from pipelines.read.arrow_rows import compared_values
        from pipelines.read.records import BadRecord

        left, undecided = batch.left.tolist(), dict[int, str]()
        for number, (comparison, path) in enumerate(zip(self._comparisons, self._paths, strict=True)):
            values, holds, failing = compared_values(batch.column(*path)), comparison.holds, []
            for document in left:
                try:
                    if not holds(values[document]):
                        failing.append(document)
                except BadRecord as error:
                    undecided.setdefault(document, str(error))
            batch.counts[f"where {number}"] += len(failing)
            batch.drop(failing, "where")
        if staying := undecided.keys() & set(batch.left.tolist() if undecided else ()):
            raise InputError(f"{batch.place(min(staying))}: {undecided[min(staying)]}.")

    @classmethod
    def review(cls, settings: Mapping[str, Any], counts: Counter[str]) -> list[str]:
        from pipelines.curate.selector import idle_warnings

        conditions = msgspec.convert(settings["where"], list[Condition])
        idle = [number for number in range(len(conditions)) if not counts[f"where {number}"]]
        return idle_warnings(conditions, idle, "of the dataset")
