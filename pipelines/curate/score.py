"""`--score NAME=MODEL`: a column of what a model makes of each document. The kinds of model are in `scoring/`."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pipelines.curate.curator import Context, Curator, Plan
from pipelines.curate.language import LANGUAGE_COLUMNS
from pipelines.curate.sample import ANNOTATION_SEED
from pipelines.curate.scoring import MODELS
from schemas.curation_stages import FunctionTrace
from schemas.errors import SettingsError, require_extra
from schemas.settings import Config, about
from schemas.units import plural

if TYPE_CHECKING:
    from formats.dataset import Snapshot
    from pipelines.curate.batch import Batch

_TRACED = 8  # Documents of each batch, for `confirms`.
_CHECKED_SHARDS, _CHECKED_DOCUMENTS = 16, 256


class Score(Curator):
    """The models travel one after another in the plan's data. It scores only the documents that are left."""

    class Flags(Config, frozen=True, kw_only=True):
        scores: Annotated[
            tuple[str, ...],
            about(f"Add a column, as NAME=MODEL. MODEL is {MODELS}. Repeatable.", names="score", flag="--score"),
        ] = ()

        def __post_init__(self) -> None:
            names = [score.partition("=")[0].lower() for score in self.scores]
            for score, name in zip(self.scores, names, strict=True):
                if not re.fullmatch(r"[^\W\d][\w-]*=.+", score, re.DOTALL):
                    raise SettingsError(
                        "--score needs NAME=MODEL, as in --score quality=quality.scorer. NAME is the new column's, of "
                        f"letters, digits and _. MODEL is {MODELS}."
                    )
                if names.count(name) > 1:
                    raise SettingsError(f"--score names the column {name!r} twice. Give each model its own.")

    commands = ("pack", "annotate")

    def __init__(self, settings: Mapping[str, Any], data: bytes = b"") -> None:
        from pipelines.curate.scoring.function import FunctionModel
        from pipelines.curate.scoring.models import load_model

        super().__init__(settings)
        self._models, rest = {}, memoryview(data)
        for planned in settings["models"]:
            content, rest = rest[: planned["size"]], rest[planned["size"] :]
            self._models[planned["name"]] = load_model(planned, content)
        self._functions = {name: model for name, model in self._models.items() if isinstance(model, FunctionModel)}

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        require_extra("curate", "--score", "numba")
        from pipelines.curate.scoring.models import plan_model

        models, contents = [], []
        for name, _, location in (score.partition("=") for score in flags.scores):
            _check_name(name, context)
            model, content = plan_model(name, location, context)
            models.append({"name": name, "size": len(content), **model})
            contents.append(content)
        kinds = {model["kind"] for model in models}
        if kinds != {"scorer"}:
            _warn_of_lost_text(context)
        return Plan(
            {},
            {"models": models, "share": context.share},
            b"".join(contents),
            reads_text=bool(context.tokenizer.files or context.share) or kinds != {"scorer"},
            origin="annotation",
            annotations=tuple(model["name"] for model in models),
            calls_function="function" in kinds,
        )

    def apply(self, batch: "Batch") -> None:
        import numpy as np
        import pyarrow as pa

        from pipelines.curate.scoring.models import scores_of

        chosen = batch.left
        if share := self.settings["share"]:
            chosen = chosen[batch.in_sample(share, ANNOTATION_SEED)[chosen]]
        for name, model in self._models.items():
            if name.lower() in map(str.lower, batch.added):
                raise taken_name(name)
            values = np.full(len(batch.lengths), np.nan)
            values[chosen] = scores_of(model, batch, chosen)
            batch.add_column(name, pa.array(values, mask=np.isnan(values)))
            batch.counts[f"asked {name}"] += len(chosen)
            batch.counts[f"unscored {name}"] += int(np.isnan(values[chosen]).sum())
            if name in self._functions:
                traced = [(batch.first + number, repr(values.item(number))) for number in chosen[:_TRACED].tolist()]
                batch.traces[name] = FunctionTrace(
                    dependencies=sorted(self._functions[name].dependencies), scores=traced
                )

    def confirms(self, traces: Mapping[str, FunctionTrace], batch_of: Callable[[list[int]], "Batch"]) -> bool:
        """A function must give a few documents their scores again, and meanwhile have the same dependencies."""
        import numpy as np

        from pipelines.curate.scoring.models import scores_of

        for name, function in self._functions.items():
            if trace := dict(traces[name].scores):
                batch = batch_of(list(trace))
                scores = scores_of(function, batch, batch.left)
                # A neural model's last digits depend on the other texts in a call.
                if not np.allclose(scores, list(map(float, trace.values())), rtol=1e-4, atol=0, equal_nan=True):
                    return False
                if not function.dependencies.issuperset(traces[name].dependencies):
                    return False
        return True

    def close(self) -> None:
        for function in self._functions.values():
            function.close()

    @classmethod
    def review(cls, settings: Mapping[str, Any], counts: Counter[str]) -> list[str]:
        warnings = []
        for name in (model["name"] for model in settings["models"]):
            if settings["share"] and not counts[f"asked {name}"]:
                raise SettingsError(f"--sample {settings['share']:g} chose no document to score. Give a larger share.")
            if unscored := counts[f"unscored {name}"]:
                warnings.append(f"--score {name} gave None or NaN for {plural(unscored, 'document')}, which are null.")
        return warnings


def taken_name(name: str) -> SettingsError:
    return SettingsError(f"--score cannot add the column {name!r}, since that name is taken. Give another NAME.")


def _check_name(name: str, context: Context) -> None:
    from formats.dataset.columns import RESERVED

    dataset = context.dataset
    own = dataset.manifest.column_names("field", "measure") if dataset else []
    if name.lower() in map(str.lower, (*RESERVED, *LANGUAGE_COLUMNS, *own)):
        raise taken_name(name)
    if dataset and context.share:
        for earlier in dataset.manifest.column_names("annotation"):
            if earlier.lower() == name.lower() and _has_values_outside(dataset, earlier, context.share):
                raise SettingsError(
                    f"The column {earlier!r} has values for documents outside of --sample {context.share:g}, which "
                    "would be lost. Give another NAME, or a larger share."
                )


def _has_values_outside(dataset: "Snapshot", column: str, share: float) -> bool:
    """Look, in some shards, for a document that has a value and is not in the sample."""
    from itertools import islice

    from formats.documents import Documents
    from pipelines.curate.batch import Batch

    for split in dataset.manifest.splits:
        table = dataset.shards(split)
        for index, columns in islice(enumerate(dataset.columns(split)), 0, None, -(-len(table) // _CHECKED_SHARDS)):
            (filled,) = columns[column].is_valid().to_numpy(zero_copy_only=False).nonzero()
            if len(filled):
                shard, some = dataset.open_shard(table, index), filled[:: -(-len(filled) // _CHECKED_DOCUMENTS)]
                documents = Documents.joined([shard.documents(number, number + 1) for number in some.tolist()])
                if not Batch.of(documents, dataset.tokenizer).in_sample(share, ANNOTATION_SEED).all():
                    return True
    return False


def _warn_of_lost_text(context: Context) -> None:
    from formats.peers.jsonl import lost_by

    if context.tokenizer.files and (lost := lost_by(context.tokenizer)):
        context.warn(f"--score reads the text from the tokens, and this tokenizer loses {', '.join(lost)}.")
