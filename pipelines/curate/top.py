"""`curate --top NAME=SHARE`: keep the best share of the tokens, by a column."""

import re
import shlex
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated

from pipelines.curate.curator import Context, Curator, Plan, path_of_numbers
from schemas.errors import InputError, SettingsError
from schemas.settings import Config, about

if TYPE_CHECKING:
    from pipelines.curate.batch import Batch

_SETTING = re.compile(r"\s*(.+?)\s*=\s*((?:\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:[eE]-?\d\d?)?)\s*(%?)\s*", re.DOTALL)


class Top(Curator):
    """One batch cannot show where the cut lies, so it only hands its values to the stages in `job/curating/cut.py`."""

    class Flags(Config, frozen=True, kw_only=True):
        top: Annotated[
            tuple[str, ...],
            about("Keep this share of the tokens, by a column's highest values: NAME=SHARE. -NAME takes the lowest."),
        ] = ()

        def __post_init__(self) -> None:
            if len(self.top) > 1:
                raise SettingsError("--top is given twice, and the order of two cuts matters. Run `curate` for each.")
            for setting in self.top:
                _parsed(setting)

    commands = ("curate",)
    reasons = ("top",)

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        from formats.dataset.columns import document_schema

        assert context.dataset
        schema, (name, share) = document_schema(context.dataset.manifest), _parsed(flags.top[0])
        lowest = name.startswith("-") and name not in schema.names
        name = name.removeprefix("-") if lowest else name
        path = path_of_numbers("--top", name, schema)
        top = {"column": name, "share": share, **({"lowest": True} if lowest else {})}
        return Plan({"top": top}, {"path": path}, reads_text=False, reads_columns=True)

    def apply(self, batch: "Batch") -> None:
        import numpy as np

        from formats.dataset.column_types import as_floats

        batch.ranked_by = as_floats(batch.column(*self.settings["path"]))
        for document in batch.left[np.isnan(batch.ranked_by[batch.left])][:1].tolist():
            name, path = self.settings["top"]["column"], self.settings["path"]
            in_sql = ".".join('"{}"'.format(key.replace('"', '""')) for key in path)
            raise InputError(
                f"{batch.place(document)} has no {name!r}, so --top cannot rank it. Give every document a value, as "
                "`annotate --score` does without --sample. To drop those that have none, add "
                f"--select {shlex.quote(f'NOT isnan({in_sql}::DOUBLE)')}."
            )


def _parsed(setting: str) -> tuple[str, float]:
    match = _SETTING.fullmatch(setting)
    share = Fraction(match[2]) / (100 if match[3] else 1) if match else 0
    if not (match and 0 < share <= 1):
        raise SettingsError(
            f"--top cannot be {setting!r}. Write NAME=SHARE with a share above 0 and up to 1, as in quality=0.1 or "
            "quality=10%."
        )
    return match[1], float(share)
