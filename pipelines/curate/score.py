"""`--score NAME=MODEL`: a column of what a model makes of each document. The kinds of model are in `scoring/`."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from pipelines.curate.curator import Context, Curator, Plan
from pipelines.curate.language import LANGUAGE_COLUMNS
from pipelines.curate.sample import ANNOTATION_SEED
from schemas.curation_stages import FunctionTrace
from schemas.errors import SettingsError, TokenizerError, require_extra
from schemas.settings import Config, about
from schemas.units import plural

if TYPE_CHECKING:
    from formats.dataset import Snapshot
    from formats.documents import Int64
    from pipelines.curate.batch import Batch

_MODELS = "a file of `tokenmill train-scorer`, a fastText model as FILE:LABEL, or your package.module:function"
_FUNCTION = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
_MODEL_SUFFIXES = (".bin", ".ftz")
_TRACED = 8  # Documents of each batch, for `confirms`.
_CHECKED_SHARDS, _CHECKED_DOCUMENTS = 16, 256


class Score(Curator):
    """The models travel one after another in the plan's data. It scores only the documents that are left."""

    class Flags(Config, frozen=True, kw_only=True):
        scores: Annotated[
            tuple[str, ...], about(f"Add a column, as NAME=MODEL. MODEL is {_MODELS}. Repeatable.", flag="--score")
        ] = ()

        def __post_init__(self) -> None:
            names = [score.partition("=")[0].lower() for score in self.scores]
            for score, name in zip(self.scores, names, strict=True):
                if not re.fullmatch(r"[^\W\d][\w-]*=.+", score, re.DOTALL):
                    raise SettingsError(
                        "--score needs NAME=MODEL, as in --score quality=quality.scorer. NAME is the new column's, of "
                        f"letters, digits and _. MODEL is {_MODELS}."
                    )
                if names.count(name) > 1:
                    raise SettingsError(f"--score names the column {name!r} twice. Give each model its own.")

    commands = ("pack", "annotate")

    def __init__(self, settings: Mapping[str, Any], data: bytes = b"") -> None:
        super().__init__(settings)
        self._models, self._functions, rest = dict[str, Any](), dict[str, Any](), memoryview(data)
        for model in settings["models"]:
            content, rest = rest[: model["size"]], rest[model["size"] :]
            self._models[model["name"]] = self._load(model, content)

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        require_extra("curate", "--score", "numba")
        models, contents = [], []
        for name, _, location in (score.partition("=") for score in flags.scores):
            _check_name(name, context)
            model, content = _plan_model(name, location, context)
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

        chosen = batch.left
        if share := self.settings["share"]:
            chosen = chosen[batch.in_sample(share, ANNOTATION_SEED)[chosen]]
        for name, score in self._models.items():
            if name.lower() in map(str.lower, batch.added):
                raise taken_name(name)
            values = np.full(len(batch.lengths), np.nan)
            values[chosen] = score(batch, chosen)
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

        for name, function in self._functions.items():
            if trace := dict(traces[name].scores):
                batch = batch_of(list(trace))
                scores = self._models[name](batch, batch.left)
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

    def _load(self, model: Mapping[str, Any], content: memoryview) -> Callable[["Batch", "Int64"], Any]:
        unusable = partial(_unusable, f"The file of --score {model['name']}")
        if model["kind"] == "scorer":
            from pipelines.curate.scoring.linear import LinearModel, Scorer, special_flags

            is_special = special_flags(model["specials"], model["vocab_size"])
            linear = LinearModel(Scorer.decode(content, unusable), is_special)
            return lambda batch, chosen: linear.scores(batch.reading.documents, chosen)
        if model["kind"] == "fasttext":
            from pipelines.curate.scoring.classifier import Classifier

            classifier = Classifier(content, model["label"], unusable)
            return lambda batch, chosen: classifier.scores(batch.texts_of(chosen))
        from pipelines.curate.scoring.function import FunctionModel, decode_function

        self._functions[model["name"]] = function = FunctionModel(decode_function(content))
        return lambda batch, chosen: function.scores(batch.texts_of(chosen), batch.threads)


def taken_name(name: str) -> SettingsError:
    return SettingsError(f"--score cannot add the column {name!r}, since that name is taken. Give another NAME.")


def _unusable(subject: str, fault: str) -> SettingsError:
    return SettingsError(f"{subject} {fault}. Give {_MODELS}.")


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


def _plan_model(name: str, location: str, context: Context) -> tuple[dict[str, Any], bytes]:
    """Tell which kind of model a location names, and give what the workers need of it."""
    from pipelines.curate.fasttext_file import is_fasttext
    from pipelines.curate.scoring.classifier import plan_classifier
    from pipelines.curate.scoring.function import plan_function
    from pipelines.curate.scoring.linear import MAGIC
    from schemas.stored import dump

    url, size, label = _file_and_label(location)
    if url.endswith(".py") or (size is None and _FUNCTION.fullmatch(location) and not url.endswith(_MODEL_SUFFIXES)):
        return {"kind": "function"}, dump(plan_function(location))
    unusable = partial(_unusable, f"--score {name}: {url}")
    if not size:
        raise unusable("is no file" if size is None else "is empty")
    with _mapped(url, size) as content:
        if is_fasttext(content):
            label, narrowed = plan_classifier(content, label, f"--score {name}", unusable)
            return {"kind": "fasttext", "label": label}, narrowed
        if content[: len(MAGIC)] != MAGIC:
            raise unusable("is no model that Tokenmill knows")
        if label:
            raise SettingsError(f"--score {name}: {url} has no labels. Leave out :{label}.")
        return _plan_scorer(name, bytes(content), context, unusable), bytes(content)


def _plan_scorer(name: str, content: bytes, context: Context, unusable: Callable[[str], Exception]) -> dict[str, Any]:
    from pipelines.curate.scoring.linear import Scorer, specials_of, vocabulary_of

    header, tokenizer = Scorer.decode(content, unusable).header, context.tokenizer
    if header.vocabulary != vocabulary_of(tokenizer):
        raise TokenizerError(
            f"The scorer of --score {name} was trained on the ids of another tokenizer, which has "
            f"{header.vocab_size:,} tokens where this one has {tokenizer.info.vocab_size:,}. Pack its examples with "
            "this tokenizer, and run `tokenmill train-scorer` again."
        )
    if not header.better_than_chance:
        context.warn(f"The scorer of --score {name} did no better than chance on the documents that it held out.")
    return {"kind": "scorer", "specials": specials_of(tokenizer), "vocab_size": tokenizer.info.vocab_size}


def _file_and_label(location: str) -> tuple[str, int | None, str]:
    """Give a URL, the size of the file there if there is one, and the label. A colon may also be part of a name."""
    from formats import storage
    from formats.storage import urls

    before, _, label = location.rpartition(":")
    readings = [(before, label), (location, "")] if before and "/" not in label else [(location, "")]
    for file, label in readings:
        found = storage.stat(url := urls.normalize(file))
        if found and not found.is_folder:
            return url, found.size, label
    return urls.normalize(readings[0][0]), None, ""


@contextlib.contextmanager
def _mapped(url: str, size: int) -> Iterator[memoryview]:
    """Map a file into memory, since a published fastText model can have gigabytes."""
    import tempfile

    import numpy as np

    from formats import storage
    from formats.storage.faults import reporting

    with contextlib.ExitStack() as stack:
        path = url
        if not storage.is_local(url):
            path = stack.enter_context(storage.staging(tempfile.gettempdir()))
            storage.download(url, path, size)
        with reporting("read", url):
            content = np.memmap(path, mode="r")
        yield content.data


def _warn_of_lost_text(context: Context) -> None:
    from formats.peers.jsonl import lost_by

    if context.tokenizer.files and (lost := lost_by(context.tokenizer)):
        context.warn(f"--score reads the text from the tokens, and this tokenizer loses {', '.join(lost)}.")
