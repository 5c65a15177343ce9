"""The quality rules for languages other than English, from config files in FineWeb-2's form (Penedo et al. 2025)."""

import re
from collections.abc import Collection, Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple

import msgspec

from formats import storage
from formats.storage import urls
from pipelines.curate.languages.codes import language_code
from schemas.errors import SettingsError
from schemas.rules import RULES, SHORT_LINE, Thresholds


class LanguageRules(msgspec.Struct, frozen=True, kw_only=True):
    """One config file. `script` is an ISO 15924 code, or empty where the file's name has none and it is for any."""

    name: str
    language: str
    script: str
    thresholds: Thresholds
    stop_words: tuple[str, ...]


# What FineWeb-2 holds the same for every language. A rule that is neither here nor in a config is off.
_FIXED: Thresholds = dict.fromkeys(rule.name for rule in RULES) | {
    "gopher:min-words": 50.0,
    "gopher:max-words": 100_000.0,
    "gopher:max-hashes": 0.1,
    "gopher:max-ellipses": 0.1,
    "gopher:max-bullet-lines": 0.9,
    "gopher:max-ellipsis-lines": 0.3,
    "fineweb:max-repeated-characters": 0.1,
    SHORT_LINE.name: float(SHORT_LINE.threshold),
}
# For a language with no config. Each bound is as loose as that of 98% of FineWeb-2's 1,929 configs. The other rules
# that it tunes are off, since such a bound would drop next to nothing.
SHARED_THRESHOLDS: Thresholds = _FIXED | {
    "gopher:max-word-length": 32.0,
    "gopher:min-letter-words": 0.61,
    "repetition:max-5-grams": 0.77,
    "repetition:max-6-grams": 0.76,
    "repetition:max-7-grams": 0.74,
    "repetition:max-8-grams": 0.72,
    "repetition:max-9-grams": 0.69,
    "repetition:max-10-grams": 0.67,
    "fineweb:max-line-breaks": 0.47,
}

_Bound = Annotated[float, msgspec.Meta(ge=-1, le=1e15)] | None  # 0, -1 and null switch a rule off.
_MIN_STOP_WORDS = 2
_SUFFIXES = (".yml", ".yaml")


class _Name(NamedTuple):
    """What a file's name says. FineWeb-2 has two languages under a retired code too, and that config comes second."""

    language: str
    script: str
    retired_code: str


class _ConfigFile(msgspec.Struct, forbid_unknown_fields=True):
    dup_line_frac: _Bound
    dup_n_grams: list[tuple[Annotated[int, msgspec.Meta(ge=5, le=10)], _Bound]]
    language_score: Annotated[float, msgspec.Meta(ge=0, le=1)]  # It is on the scale of GlotLID alone, and is not used.
    line_punct_thr: _Bound
    max_avg_word_length: _Bound
    max_non_alpha_words_ratio: _Bound
    min_avg_word_length: _Bound
    new_line_ratio: _Bound
    stopwords: list[str]
    top_n_grams: list[tuple[Annotated[int, msgspec.Meta(ge=2, le=4)], _Bound]]


def read_configs(paths: Sequence[str], languages: Collection[str] = ()) -> list[LanguageRules]:
    """Read the configs in some files, folders or globs, by language and script. `languages` leaves out all others."""
    wanted = {language_code(language) for language in languages}
    files: dict[_Name, str] = {}
    for path in paths:
        for url in config_files(urls.normalize(path)):
            name = _name_of(url)
            if (not wanted or name.language in wanted) and files.setdefault(name, url) != url:
                subject = f"{name.language} {name.script}".strip()
                raise SettingsError(f"{files[name]} and {url} are both filter configs for {subject}. Give only one.")
    names = sorted(files)
    near = next((url for url in files.values() if not urls.is_local(url)), "")
    documents = storage.in_parallel(storage.read, [files[name] for name in names], near)
    return [_rules_of(data, files[name], name) for name, data in zip(names, documents, strict=True)]


def config_files(location: str) -> list[str]:
    root, glob, info = storage.split_glob(location)
    if info is None:
        raise SettingsError(
            f"There is no filter config at {location}. Give a file such as jpn_Jpan.yml, or its folder."
        )
    if not info.is_folder and not glob:
        return [location]
    found = _matching(root, glob) if glob else (_matching(urls.join(root, "configs"), "*") or _matching(root, "*"))
    if not found:
        raise SettingsError(
            f"No .yml or .yaml file is at {location}. Give a filter config such as jpn_Jpan.yml, or its folder."
        )
    return found


def _matching(folder: str, glob: str) -> list[str]:
    """List the YAML files that a glob matches. Hidden ones, such as the `._` copies that macOS makes, are left out."""
    pattern, name_start = storage.glob_pattern(glob), len(folder.rstrip("/")) + 1
    matched = (file.url for file in storage.walk(folder, glob) if pattern.match(file.url[name_start:]))
    return sorted(url for url in matched if url.lower().endswith(_SUFFIXES) and not urls.base_name(url).startswith("."))


def _stem(url: str) -> str:
    return urls.base_name(url).partition(".")[0]


def _name_of(url: str) -> _Name:
    named = re.fullmatch(r"([a-z]{2,3})(?:[_-]([a-z]{4}))?(?:[_-][a-z]{2})?", _stem(url).lower())
    language = language_code(named[1]) if named else None
    if not named or not language:
        raise SettingsError(
            f"The name of the filter config {url} does not say its language. Name it as in jpn_Jpan.yml or ja.yml."
        )
    script = (named[2] or "").title()
    if script and _letters_of(script) is None:
        raise SettingsError(
            f"The name of the filter config {url} has {script}, which is no known script. "
            "Use a code of ISO 15924 such as Latn or Cyrl, or leave it out."
        )
    return _Name(language, script, named[1] if len(language) == 3 and named[1] != language else "")


def _parse(data: bytes, url: str) -> _ConfigFile:
    import yaml

    try:
        # A base loader leaves every value as text, so the stop words `no`, `on` and `1` stay words.
        document = yaml.load(data, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except yaml.reader.ReaderError as error:
        raise SettingsError(f"{url} is not UTF-8 text (at byte {error.position}). Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = " ".join(part for part in (error.context, error.problem) if part)
        raise SettingsError(f"{url}, line {line}: not valid YAML: {problem}. Mend that line.") from None
    try:
        return msgspec.convert(document, _ConfigFile, strict=False)
    except msgspec.ValidationError as error:
        raise SettingsError(
            f"{url} is not a filter config: {str(error).replace('`$.', '`')}. Give it just these keys: "
            f"{', '.join(_ConfigFile.__struct_fields__)}. Each has a number, but stopwords has a list of words, and "
            "top_n_grams and dup_n_grams have pairs such as [[2, 0.2], [3, 0.18]]."
        ) from None


def _rules_of(data: bytes, url: str, name: _Name) -> LanguageRules:
    config = _parse(data, url)
    stop_words = tuple(dict.fromkeys(word.strip() for word in config.stopwords if word.strip()))
    tuned = {
        "gopher:min-word-length": config.min_avg_word_length,
        "gopher:max-word-length": config.max_avg_word_length,
        "gopher:min-letter-words": config.max_non_alpha_words_ratio,  # A floor, despite its name.
        "gopher:min-stop-words": min(_MIN_STOP_WORDS, len(stop_words)),
        "repetition:max-lines": config.dup_line_frac,
        **{f"repetition:max-top-{n}-gram": bound for n, bound in config.top_n_grams},
        **{f"repetition:max-{n}-grams": bound for n, bound in config.dup_n_grams},
        "fineweb:min-sentence-lines": config.line_punct_thr,
        "fineweb:max-line-breaks": config.new_line_ratio,
    }
    return LanguageRules(
        name=_stem(url),
        language=name.language,
        script=name.script,
        thresholds=_FIXED | {rule: float(bound) for rule, bound in tuned.items() if bound and bound > 0},
        stop_words=stop_words,
    )


_LATIN = "Latn"
_SAMPLE_SIZE = 400  # Characters.
# Text in any script has commands, names and addresses in Latin letters, so this share of its own is enough.
_LEAST_OWN_SHARE = 0.15
_DENSE_WEIGHT = 3  # A Han, kana or Hangul character says about as much as this many letters.
_DENSE_SCRIPTS = {
    "Hani": ("Hani",),
    "Hans": ("Hani",),
    "Hant": ("Hani",),
    "Jpan": ("Hani", "Hira", "Kana"),
    "Hang": ("Hang", "Hani"),
    "Kore": ("Hang", "Hani"),
}


def rules_for(candidates: Sequence[LanguageRules], text: str) -> LanguageRules | None:
    """Choose, among one language's configs, the first for the script that a text is in."""
    sample = text[:: len(text) // _SAMPLE_SIZE + 1 | 1]  # An odd step, as a spaced-out text has a period of 2.
    letters, latin = sum(map(str.isalpha, sample)), _count_letters(_LATIN, sample)
    chosen, most = None, 0
    for rules in candidates:
        if rules.script not in ("", _LATIN):
            own = _count_letters(rules.script, sample)
            weight = own * (_DENSE_WEIGHT if rules.script in _DENSE_SCRIPTS else 1)
            if own > most and 2 * own >= letters - latin and weight >= _LEAST_OWN_SHARE * (weight + letters - own):
                chosen, most = rules, own
    by_script = {rules.script: rules for rules in reversed(candidates)}
    return chosen or (by_script.get(_LATIN) if 2 * latin > letters else None) or by_script.get("")


def _count_letters(script: str, text: str) -> int:
    return sum(map(len, _letters_of(script).findall(text)))


@cache
def _letters_of(script: str) -> Any:
    """Make a matcher of runs of a script's letters, or give None if Unicode has no such script."""
    import regex

    classes = "".join(rf"\p{{Script={part}}}" for part in _DENSE_SCRIPTS.get(script, (script,)))
    try:
        return regex.compile(rf"(?V1)[[{classes}]&&\p{{L}}]+")
    except regex.error:
        return None
