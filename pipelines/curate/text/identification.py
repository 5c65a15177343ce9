"""Says which language a text is in, with py3langid's bundled model or with a fastText classifier."""

import os
import tempfile
from collections.abc import Sequence

from formats.hashes import hash_bytes
from pipelines.curate.language_codes import UNKNOWN, language_code


class Identifier:
    def __init__(self, model: bytes = b"") -> None:
        if model:
            import fasttext

            with tempfile.TemporaryDirectory() as folder:
                with open(path := os.path.join(folder, "model"), "wb") as file:
                    file.write(model)
                loaded = fasttext.load_model(path)
            labels = loaded.labels
            self._classify = lambda text: loaded.f.predict(" ".join(text.split()) + "\n", 1, 0.0, "strict")[0][::-1]
        else:
            from py3langid.langid import MODEL_FILE, LanguageIdentifier

            loaded = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
            labels, self._classify = loaded.labels, loaded.classify
        self.languages = frozenset(filter(None, map(language_code, labels)))
        self.version = hash_bytes(model)

    def identify(self, texts: Sequence[str]) -> tuple[list[str], list[float]]:
        found = [self._classify(text[:1000]) if any(map(str.isalpha, text)) else (UNKNOWN, 0.0) for text in texts]
        return [language_code(label) or UNKNOWN for label, _ in found], [round(min(s, 1.0), 4) for _, s in found]
