"""`--filter` and `--measure`: the measures of the quality rules as columns, and the documents that fail a rule."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec

from formats.hashes import hash_bytes
from pipelines.curate.curator import Context, Curator, Plan
from pipelines.curate.languages.configs import SHARED_THRESHOLDS, LanguageRules, read_configs, rules_for
from pipelines.curate.measure import (
    AS_ENGLISH,
    count_not_english,
    measure_texts,
    needs_raw_text,
    not_english_warnings,
    refuse_other_languages,
    store_measures,
)
from pipelines.curate.thresholds import changed_thresholds, column_name, column_names, of_filters, thresholds_of
from schemas.errors import SettingsError, require_extra
from schemas.rules import C4_RULES, CODE_RULES, DROPPING_RULES, RULES, FilterName, Rule, Thresholds
from schemas.settings import Config, about
from schemas.units import plural, some

if TYPE_CHECKING:
    from formats.documents import Int64
    from pipelines.curate.batch import Batch

_PROSE_FILTERS = ("gopher", "repetition", "fineweb")  # Those whose thresholds depend on the language.


class _RuleSet(NamedTuple):
    """The rules for one language. With no `stop_words` they are the English ones, and so is the cutting of words."""

    name: str
    thresholds: Thresholds
    stop_words: Sequence[str] | None = None
    language: str = ""


_Groups = list[tuple[_RuleSet, "Int64"]]


class Filters(Curator):
    """The filters read the tokens, so that a drop has its token count and a new threshold extracts no page again.

    That costs the tokenizing of pages that will go, about 3% of a crawl's work. They work before tokenizing where the
    tokens have no line breaks, and with `c4`, which edits the text. The order is then that of FineWeb's recipe.
    """

    class Flags(Config, frozen=True, kw_only=True):
        filters: Annotated[
            tuple[FilterName, ...],
            about("Drop what fails these rules for web pages, or for code. Repeatable.", flag="--filter"),
        ] = ()
        filter_options: Annotated[
            tuple[str, ...],
            about("A rule's threshold, as in gopher:min-words=20, or NAME=off. Repeatable.", flag="--filter-option"),
        ] = ()
        filter_configs: Annotated[
            tuple[str, ...],
            about(
                "FineWeb-2's rules for a language, or a folder of such files. Repeatable.",
                names="filter_configs",
                flag="--filter-config",
            ),
        ] = ()

        def __post_init__(self) -> None:
            thresholds_of(self.chosen, self.filter_options)
            if self.filter_configs and not {*self.chosen} & {*_PROSE_FILTERS}:
                raise SettingsError("--filter-config is for --filter gopher, repetition and fineweb. Add one of them.")

        @property
        def chosen(self) -> Sequence[str]:
            return self.filters or (_PROSE_FILTERS if self.filter_configs else ())

    reasons = tuple(rule.name for rule in DROPPING_RULES)

    def __init__(self, settings: Mapping[str, Any], data: bytes = b"") -> None:
        super().__init__(settings)
        self._english = _RuleSet("english", settings["thresholds"])
        self._configs: dict[str, list[LanguageRules]] = defaultdict(list)
        for config in msgspec.json.decode(data or b"[]", type=list[LanguageRules]):
            self._configs[config.language].append(config)

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        thresholds, edits = thresholds_of(flags.chosen, flags.filter_options), "c4" in flags.chosen
        if edits and (context.command != "pack" or context.kind != "text"):
            raise SettingsError(
                "--filter c4 removes lines before tokenizing, so it works only in a `pack` of --kind text. "
                "Pack the raw files with it, or those of `tokenmill export --to jsonl`."
            )
        names = set(column_names(thresholds).values())
        needs_text = (
            context.command == "pack" or names - context.measured or context.has_language or "code" in flags.chosen
        )
        is_early = edits or (bool(needs_text) and needs_raw_text(context, "--filter"))
        missing = sorted(names if is_early else names - context.measured)
        settings: dict[str, Any] = {"thresholds": thresholds}
        data, by_language = b"", bool(names) and context.has_language
        if by_language:
            data = _language_data(flags, context)
            changed = changed_thresholds(flags.chosen, flags.filter_options)
            settings["by_language"] = {"configs": hash_bytes(data) if data else None, "options": changed}
        reads_text = bool(missing) or by_language or not names or "code" in flags.chosen
        return Plan(
            settings,
            {"missing": missing, "has_warned": bool(context.settings.get("languages"))},
            data,
            reads_text=reads_text,
            reads_columns=not is_early and (by_language or not missing),
            works_on="texts" if is_early else "documents",
        )

    def apply(self, batch: "Batch") -> None:
        thresholds, groups = self.settings["thresholds"], self._groups(batch)
        if C4_RULES[0].name in thresholds:
            self._judge(batch, groups, ("gopher", "repetition"))
            self._clean(batch)
            self._judge(batch, groups, ("fineweb",))
        else:
            self._judge(batch, groups, _PROSE_FILTERS)
        if CODE_RULES[0].name in thresholds:
            from pipelines.curate.quality.source_code import measure_code

            texts = batch.texts
            _drop_by(batch, CODE_RULES, measure_code([texts[number] for number in batch.left]), thresholds)

    @classmethod
    def review(cls, settings: Mapping[str, Any], counts: Counter[str]) -> list[str]:
        if "by_language" not in settings:
            refuse_other_languages(settings["thresholds"], counts)
            return not_english_warnings("--filter", counts)
        found = [(key.split()[-1], count) for key, count in counts.most_common() if key.startswith("shared rules")]
        warnings = [_shared_rules_warning([f"{code} ({count:,})" for code, count in found])] if found else []
        if 20 * (unknown := counts["english rules for und"]) > counts["judged"]:
            warnings.append(
                f"The English rules have judged {plural(unknown, 'document')} in no language that the model knows. "
                "If those are prose, give a --language-model that knows it, such as GlotLID."
            )
        return [] if settings["has_warned"] else warnings

    def _groups(self, batch: "Batch") -> _Groups:
        """Sort the documents by the rules that are to judge them."""
        import numpy as np

        if "by_language" not in self.settings:
            if column_names(self.settings["thresholds"]):
                count_not_english(batch, "--filter", bool(self.settings["missing"]))
            return [(self._english, batch.left)]
        languages = batch.column("language").to_pylist()
        texts = batch.texts if self._configs else []
        names: list[str | None] = [None] * len(languages)
        groups: dict[tuple[str, str], tuple[_RuleSet, list[int]]] = {}
        for number in batch.left.tolist():
            language = languages[number]
            config = rules_for(self._configs[language], texts[number]) if self._configs.get(language) else None
            name = config.name if config else "english" if language in AS_ENGLISH else "shared"
            if (name, language) not in groups:
                groups[name, language] = self._rule_set(name, language, config), []
            groups[name, language][1].append(number)
            names[number] = name
            batch.counts["judged"] += 1
            batch.counts[f"{name} rules for {language}"] += 1
        batch.add_column("filter_rules", names)
        return [(rules, np.array(documents)) for rules, documents in groups.values()]

    def _rule_set(self, name: str, language: str, config: LanguageRules | None) -> _RuleSet:
        if name == self._english.name:
            return self._english
        own = (config.thresholds if config else SHARED_THRESHOLDS) | self.settings["by_language"]["options"]
        if not config:
            own["gopher:min-stop-words"] = None
        thresholds = {rule: own.get(rule, usual) for rule, usual in self._english.thresholds.items()}
        return _RuleSet(name, thresholds, config.stop_words if config else (), language)

    def _judge(self, batch: "Batch", groups: _Groups, filters: Sequence[str]) -> None:
        import numpy as np

        names = column_names(of_filters(self.settings["thresholds"], filters))
        if not names:
            return
        measures, left = np.full((len(batch.lengths), len(RULES)), np.nan), batch.left
        for rules, members in groups:
            documents, thresholds = np.intersect1d(members, left, True), of_filters(rules.thresholds, filters)
            if self.settings["missing"] or rules is not self._english:
                measures[documents] = measure_texts(batch, documents, thresholds, rules.stop_words, rules.language)
            else:
                for number, name in names.items():
                    measures[documents, number] = np.asarray(batch.column(name), float)[documents]
            for number in names:
                rule, is_usual = RULES[number], rules is self._english
                _drop(batch, documents, rule, measures[documents, number], thresholds[rule.name], is_usual)
        store_measures(
            batch, measures, names, names.values() if "by_language" in self.settings else self.settings["missing"]
        )

    def _clean(self, batch: "Batch") -> None:
        import numpy as np

        from pipelines.curate.quality.c4 import cleaned
        from pipelines.curate.text_batch import TextBatch

        assert isinstance(batch, TextBatch)
        texts, left = batch.texts, batch.left.tolist()
        changes: list[int | None] = [None] * len(texts)
        measures = np.empty((len(left), len(C4_RULES)))
        for row, number in enumerate(left):
            texts[number], changes[number], measures[row] = cleaned(texts[number], self.settings["thresholds"])
        batch.set_texts(texts)
        batch.add_column("c4_edits", changes)
        _drop_by(batch, C4_RULES, measures, self.settings["thresholds"])


def _drop(batch: "Batch", documents: Any, rule: Rule, measures: Any, threshold: float | None, is_usual: bool) -> None:
    """Drop those of some documents that fail a rule. A threshold that `is_usual` is the one in the settings."""
    if threshold is not None and (fails := measures < threshold if rule.is_floor else measures > threshold).any():
        batch.drop(documents[fails], rule.name, measures[fails], threshold=math.nan if is_usual else threshold)


def _drop_by(batch: "Batch", rules: Sequence[Rule], by_document: Any, thresholds: Thresholds) -> None:
    """Store the measures of the documents that are left, and hold them against their rules."""
    import numpy as np

    left, measures = batch.left, np.full((len(batch.lengths), len(rules)), np.nan)
    measures[left] = by_document
    names = {number: column_name(rule.name) for number, rule in enumerate(rules)}
    store_measures(batch, measures, names, names.values())
    for number, rule in enumerate(rules):
        _drop(batch, left, rule, by_document[:, number], thresholds[rule.name], True)


def _language_data(flags: Filters.Flags, context: Context) -> bytes:
    """Read the configs of the languages that can reach the filters."""
    wanted, configs = context.settings.get("languages", ()), []
    if flags.filter_configs:
        require_extra("web", "--filter-config", "langcodes")
        configs = read_configs(flags.filter_configs, wanted)
    if uncovered := sorted({*wanted} - {"en", *(config.language for config in configs)}):
        context.warn(_shared_rules_warning(uncovered))
    return msgspec.json.encode(sorted(configs, key=lambda config: config.name)) if configs else b""


def _shared_rules_warning(languages: list[str]) -> str:
    return (
        f"The filters have no thresholds for {some(languages, 6)}, so only the loose rules that hold in any language "
        "judge those documents. Give --filter-config a file for each language and script, such as FineWeb-2's, or "
        "choose languages with --language."
    )
