"""`--language` and `--measure language`: identify each document's language, and drop those of others.

Languages are identified before tokenizing, since half of a crawl is in other ones and need not be stored.
"""

import re
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pipelines.curate.curator import Context, Curator, Plan
from pipelines.curate.sample import ANNOTATION_SEED
from schemas.errors import SettingsError, require_extra
from schemas.manifest import Manifest
from schemas.settings import Config, Share, about
from schemas.units import some

if TYPE_CHECKING:
    from pipelines.curate.batch import Batch

LANGUAGE_COLUMNS = ("language", "language_score")
_MIN_SCORE = 0.5  # FineWeb's 0.65 would lose 1% more of right answers on 100 characters, and 3% more with lid.176.


class Language(Curator):
    """With no `languages` it only measures. `Curation` also switches it on for those who need its columns."""

    class Flags(Config, frozen=True, kw_only=True):
        languages: Annotated[
            tuple[str, ...], about("Keep only this language, such as en or deu_Latn. Repeatable.", flag="--language")
        ] = ()
        language_model: Annotated[
            str | None,
            about("A fastText model such as lid.176 or GlotLID: a file or URL. Default: py3langid's.", names="files"),
        ] = None
        min_language_score: Annotated[
            Share | None, about(f"Drop documents whose language is less sure. Default with --language: {_MIN_SCORE}.")
        ] = None

    commands = ("pack", "curate", "annotate")
    reasons = ("language",)

    def __init__(self, settings: Mapping[str, Any], data: bytes = b"") -> None:
        from pipelines.curate.languages.identifier import Identifier

        super().__init__(settings)
        self._identifier = None if settings["is_stored"] else Identifier(data)

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        require_extra("web", "Identifying languages", "py3langid", "langcodes", "fasttext", "numba")
        from pipelines.curate.languages.identifier import Identifier

        drops = bool(flags.languages) or flags.min_language_score is not None
        if drops and context.command == "annotate":
            raise SettingsError("`annotate` drops nothing. Give --measure language, or cut with `tokenmill curate`.")
        model = _read_model(flags.language_model) if flags.language_model else b""
        is_stored = context.has_language and not model and (drops or bool(context.share))
        identifier, settings = Identifier(model), dict[str, Any]()
        if drops:
            least = _MIN_SCORE if flags.min_language_score is None else flags.min_language_score
            known = None if is_stored else identifier.languages
            settings = {"languages": checked_codes(flags.languages, known), "min_language_score": least}
            settings |= {} if is_stored else {"language_model": identifier.version}
        taken = _taken_names(context.dataset.manifest) if context.dataset and not is_stored else []
        return Plan(
            settings,
            {"is_stored": is_stored, "version": identifier.version, "share": context.share, "taken": taken},
            model,
            reads_text=not is_stored,
            reads_columns=is_stored or bool(taken),
            works_on="texts" if context.command == "pack" else "documents",
            measures=() if context.share else LANGUAGE_COLUMNS,
            origin="annotation" if context.share else "measure",
        )

    def apply(self, batch: "Batch") -> None:
        import numpy as np

        if self._identifier:
            self._identify(batch)
        if "languages" in self.settings:
            wanted, least = self.settings["languages"], self.settings["min_language_score"]
            found, scores = batch.column("language").to_pylist(), np.asarray(batch.column("language_score"), float)
            is_other = np.array([bool(wanted) and code not in wanted for code in found], bool)
            batch.counts.update(f"language {found[number]}" for number in batch.left)
            batch.drop(is_other, "language")
            batch.drop(scores < least, "language", scores[scores < least], threshold=least)

    def _identify(self, batch: "Batch") -> None:
        import pyarrow as pa

        assert self._identifier
        for name in self.settings["taken"]:
            batch.add_column(f"field_{name}", batch.column(name), "field")
        left, texts = batch.left, batch.texts
        if share := self.settings["share"]:
            left = left[batch.in_sample(share, ANNOTATION_SEED)[left]]
        found: tuple[list[Any], ...] = self._identifier.identify([texts[number] for number in left])
        for name, values, kind in zip(LANGUAGE_COLUMNS, found, (pa.string(), pa.float64()), strict=True):
            by_document = dict(zip(left.tolist(), values, strict=True))
            batch.add_column(name, pa.array(map(by_document.get, range(len(texts))), kind))

    @classmethod
    def review(cls, settings: Mapping[str, Any], counts: Counter[str]) -> list[str]:
        found = {key.removeprefix("language "): count for key, count in counts.items() if key.startswith("language ")}
        absent = [code for code in settings.get("languages", ()) if code not in found]
        commonest = [f"{code} {count:,}" for code, count in Counter(found).most_common()]
        return [f"--language found no document in {some(absent)}. It found: {some(commonest, 8)}."] if absent else []


def _taken_names(manifest: Manifest) -> list[str]:
    """List the user's own columns that have our names. Two annotations that have both are of `annotate --sample`."""
    annotations = manifest.column_names("annotation")
    own = manifest.column_names("field") + ([] if {*annotations} >= {*LANGUAGE_COLUMNS} else annotations)
    return [name for name in own if name.lower() in LANGUAGE_COLUMNS]


def _read_model(location: str) -> bytes:
    from formats import storage
    from formats.storage import urls

    url = urls.normalize(location)
    found = storage.stat(url)
    if found is None or found.is_folder or not found.size:
        raise SettingsError(
            f"--language-model {url} is no model file. Give the path or URL of a fastText .bin or .ftz file."
        )
    return storage.read(url)


def checked_codes(names: tuple[str, ...], known: frozenset[str] | None) -> list[str]:
    from pipelines.curate.languages.codes import language_code

    codes = set()
    for name in (name for listed in names for name in re.split(r"[,\s]+", listed.strip(", "))):
        code = language_code(name)
        if code is None:
            raise SettingsError(f"--language cannot be {name!r}. Give an ISO 639 code, such as en, ja, zh or deu_Latn.")
        if known is not None and code not in known:
            raise SettingsError(
                f"The model for --language does not know {name!r}. Give one that does with --language-model, such as "
                f"GlotLID, or one of: {some(sorted(known), 200)}."
            )
        codes.add(code)
    return sorted(codes)
