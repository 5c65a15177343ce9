"""A fastText classifier as a score: the probability that it gives one label."""

from collections.abc import Callable

from pipelines.curate.fasttext_file import FastTextFile
from schemas.errors import SettingsError, require_extra
from schemas.units import some

_PREFIX = "__label__"


def plan_classifier(
    content: memoryview, label: str | None, flag: str, unusable: Callable[[str], Exception]
) -> tuple[str, bytes]:
    """Give the label as the model spells it, and the file for the workers."""
    require_extra("web", "--score with a fastText model", "fasttext")
    file = FastTextFile(content, unusable)
    found = next((name for name in (label, f"{_PREFIX}{label}") if label and name in file.labels), None)
    if found is None:
        names = some([name.removeprefix(_PREFIX) for name in file.labels], 20)
        cause = f"has no label {label!r}" if label else "needs to know which label to score"
        raise SettingsError(f"{flag} {cause}. Write FILE:LABEL, with one of: {names}.")
    narrowed = file.narrowed()
    Classifier(narrowed, found, unusable).scores(["a"])
    return found, narrowed


class Classifier:
    def __init__(self, content: bytes | memoryview, label: str, unusable: Callable[[str], Exception]) -> None:
        self._model, self._label, self._unusable = FastTextFile(content, unusable).load(), label, unusable

    def scores(self, texts: list[str]) -> list[float]:
        return list(map(self._score, texts))

    def _score(self, text: str) -> float:
        line = " ".join(text.strip().splitlines())  # As DCLM does, so that its published threshold holds.
        try:
            predictions = self._model.predict(line + "\n", -1, 0.0, "replace")
        except RuntimeError:
            raise self._unusable("is damaged: some weights are not numbers") from None
        return next((float(chance) for chance, label in predictions if label == self._label), 0.0)
