"""A fastText classifier of languages, such as lid.176 or GlotLID."""

from collections import defaultdict

from formats.hashes import hash_bytes
from pipelines.curate.fasttext_file import FastTextFile
from pipelines.curate.languages.codes import UNKNOWN, language_code
from schemas.errors import SettingsError, require_extra

_REMEDY = "Give a whole .bin or .ftz file such as lid.176.bin or GlotLID's model.bin, or leave --language-model out."


def _unusable(fault: str) -> SettingsError:
    return SettingsError(f"The file of --language-model {fault}. {_REMEDY}")


class FastText:
    def __init__(self, content: bytes) -> None:
        require_extra("web", "--language-model", "fasttext", "langcodes")
        file = FastTextFile(content, _unusable)
        labels = file.labels
        self._codes = {label: language_code(label) or UNKNOWN for label in labels}
        if "__label__als" in labels and "__label__sq" in labels:
            self._codes["__label__als"] = "gsw"  # Wikipedia's code for Alemannic is ISO's for Albanian.
        self.codes = list(self._codes.values())
        # Many short words, such as "pos" and "neg", are some language's code. Every real model has a major language.
        if 2 * self.codes.count(UNKNOWN) >= len(labels) or not any(
            len(code) == 2 or (code != UNKNOWN and "_" in label.removeprefix("__label__"))
            for label, code in self._codes.items()
        ):
            raise _unusable(f"has labels that are no languages: {', '.join(map(repr, labels[:3]))}")
        self.name = f"fasttext-{hash_bytes(content)}"
        self._model = file.load()
        self.judge([["a"]])

    def judge(self, texts: list[list[str]]) -> list[tuple[str, float]]:
        return [self._judge(" ".join(windows)) for windows in texts]

    def _judge(self, line: str) -> tuple[str, float]:
        chances: dict[str, float] = defaultdict(float)
        try:
            # fastText would stop reading at the word "</s>".
            predictions = self._model.predict(line.replace("</s>", " ") + "\n", 4, 0.001, "replace")
        except RuntimeError:
            raise _unusable("is damaged: some weights are not numbers") from None
        for chance, label in predictions:
            chances[self._codes[label]] += chance if chance > 0 else 0.0  # A language may have a label for each script.
        return max(chances.items(), key=lambda entry: entry[1], default=(UNKNOWN, 0.0))
