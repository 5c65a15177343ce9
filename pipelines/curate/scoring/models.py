"""Tell which kind of model `--score` names, make of it what the workers need, and load that."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from formats import storage
from formats.documents import Int64
from formats.storage.faults import reporting
from pipelines.curate.batch import Batch
from pipelines.curate.curator import Context
from pipelines.curate.fasttext_file import is_fasttext
from pipelines.curate.scoring import MODELS, file_and_label, names_function
from pipelines.curate.scoring.classifier import Classifier, plan_classifier
from pipelines.curate.scoring.function import FunctionModel, PlannedFunction, plan_function
from pipelines.curate.scoring.linear import MAGIC, LinearModel, Scorer, special_flags, specials_of, vocabulary_of
from schemas.errors import SettingsError, TokenizerError
from schemas.stored import dump, load

Model = LinearModel | Classifier | FunctionModel


def plan_model(name: str, location: str, context: Context) -> tuple[dict[str, Any], bytes]:
    """Tell which kind of model a location names, and give what the workers need of it."""
    url, size, label = file_and_label(location)
    if names_function(location, url, size):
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


@contextlib.contextmanager
def _mapped(url: str, size: int) -> Iterator[memoryview]:
    """Map a file into memory, since a published fastText model can have gigabytes."""
    with contextlib.ExitStack() as stack:
        path = url
        if not storage.is_local(url):
            path = stack.enter_context(storage.staging(tempfile.gettempdir()))
            storage.download(url, path, size)
        with reporting("read", url):
            content = np.memmap(path, mode="r")
        yield content.data


def load_model(planned: Mapping[str, Any], content: memoryview) -> Model:
    unusable = partial(_unusable, f"The file of --score {planned['name']}")
    match planned["kind"]:
        case "scorer":
            is_special = special_flags(planned["specials"], planned["vocab_size"])
            return LinearModel(Scorer.decode(content, unusable), is_special)
        case "fasttext":
            return Classifier(content, planned["label"], unusable)
    return FunctionModel(load(bytes(content), PlannedFunction))


def scores_of(model: Model, batch: Batch, chosen: Int64) -> Any:
    """Give a number, or NaN, for each of some documents."""
    if isinstance(model, LinearModel):
        return model.scores(batch.reading.documents, chosen)
    if isinstance(model, Classifier):
        return model.scores(batch.texts_of(chosen))
    return model.scores(batch.texts_of(chosen), batch.threads)


def _unusable(subject: str, fault: str) -> SettingsError:
    return SettingsError(f"{subject} {fault}. Give {MODELS}.")
