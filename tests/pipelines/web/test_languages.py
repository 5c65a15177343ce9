"""`--language`, and the filters as they depend on a document's language or edit its text."""

import json

import pytest

import tokenmill
from tests.support.crawls import PROSE, crawl_of, prose
from tests.support.curation import curate, reasons_of, texts_of
from tests.support.files import CHATML_FLAGS, SENTENCEPIECE, put
from tests.support.pages import column, rows
from tests.support.without_beam import pack
from tests.support.without_beam import tokenmill as command

LANGUAGES = ["en", "de", "ja"]
TEXTS = list(map(prose, LANGUAGES))


@pytest.fixture
def mixed(tmp_path):
    return put(tmp_path / "a.jsonl", [{"text": text, "Language": "theirs"} for text in TEXTS])


def config(path, stop_words, **changes):
    rules = {
        "dup_line_frac": 0.3,
        "dup_n_grams": [[size, 0.3] for size in range(5, 11)],
        "language_score": 0.5,
        "line_punct_thr": 0.1,
        "max_avg_word_length": 14,
        "max_non_alpha_words_ratio": 0.7,
        "min_avg_word_length": 1,
        "new_line_ratio": 0.2,
        "stopwords": stop_words,
        "top_n_grams": [[size, 0.3] for size in range(2, 5)],
    }
    return put(path, json.dumps(rules | changes, ensure_ascii=False).encode())


@pytest.mark.parametrize("names", [["de", "ja"], ["DE,jpn_Jpan"], ["deu", "ja-JP"]])
def test_a_language_is_kept_under_any_of_its_codes(mixed, tmp_path, names):
    assert pack(mixed, tmp_path / "out", *(f"--language={name}" for name in names)).ok
    assert rows(tmp_path / "out", "SELECT language, reason, tokens > 0 FROM records ORDER BY line") == [
        ("en", "language", None),
        ("de", None, True),
        ("ja", None, True),
    ]


def test_mistakes_with_a_language_are_named(mixed, tmp_path):
    out = tmp_path / "out"
    pack(mixed, out, "--language", "jp").refused("cannot be 'jp'", "ja")
    pack(mixed, out, "--language", "nav").refused("does not know", "--language-model")
    pack(mixed, out, "--language", "fr").refused("No document is left", "It found: en 1, de 1, ja 1")
    pack(mixed, out, "--language-model", tmp_path / "lid.bin").refused("lid.bin is no model file")
    pack(mixed, out, "--language-model", mixed).refused("fastText")
    assert "found no document in fr" in pack(mixed, out, "--language", "fr,en").ok.err
    command("annotate", out, "--language", "en").refused("--measure language")


def test_an_unsure_language_goes_with_its_score_and_threshold(tmp_path):
    assert pack(put(tmp_path / "a.jsonl", [prose("en"), "12 + 30"]), tmp_path / "out", "--min-language-score", 0.4).ok
    found = tokenmill.why(tmp_path / "out", "a.jsonl:2")
    assert (found.reason, found.measure, found.threshold) == ("language", 0, 0.4)


def test_a_fasttext_model_decides_and_is_part_of_the_id(mixed, tmp_path):
    import fasttext

    labels = {"en": "eng_Latn", "de": "gsw_Latn"}
    lines = "".join(f"__label__{label} {line}\n" for code, label in labels.items() for line in PROSE[code])
    trained = fasttext.train_supervised(str(put(tmp_path / "t", lines.encode())), epoch=200, lr=1, thread=1, verbose=0)
    trained.save_model(str(tmp_path / "lid.bin"))
    assert pack(mixed, tmp_path / "out", "--language", "gsw", "--language-model", tmp_path / "lid.bin").ok
    assert rows(tmp_path / "out", "SELECT language, reason FROM records WHERE line < 3 ORDER BY line") == [
        ("en", "language"),
        ("gsw", None),
    ]
    own = pack(mixed, tmp_path / "own", "--language", "en", "--language-model", tmp_path / "lid.bin").json
    assert own["id"] != pack(mixed, tmp_path / "built in", "--language", "en").json["id"]


def test_measuring_keeps_the_id_and_a_field_of_the_same_name(mixed, tmp_path):
    plain = pack(mixed, tmp_path / "later", "--keep-field", "*").json
    assert pack(mixed, tmp_path / "now", "--keep-field", "*", "--measure", "language").json["id"] == plain["id"]
    assert command("annotate", tmp_path / "later", "--measure", "language").ok
    more = put(tmp_path / "b.jsonl", [prose("ru")])
    for name in ("now", "later"):
        sql = "SELECT language, field_language FROM documents ORDER BY document"
        assert rows(tmp_path / name, sql) == [(code, "theirs") for code in LANGUAGES]
        assert pack([mixed, more], tmp_path / name).ok
        assert rows(tmp_path / name, sql) == [*((code, "theirs") for code in LANGUAGES), ("ru", None)]


@pytest.mark.parametrize("flags", [(), ("--measure", "language")])
def test_curate_goes_by_the_stored_language_or_identifies_it(mixed, tmp_path, flags):
    assert pack(mixed, tmp_path / "all", *flags).ok
    assert curate(tmp_path / "all", tmp_path / "out", "--language", "ja").ok
    assert texts_of(tmp_path / "out") == [prose("ja")]


def test_a_chats_language_is_that_of_its_turns(tmp_path):
    turns = [zip(("user", "assistant"), PROSE[code], strict=False) for code in LANGUAGES]
    chats = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
    flags = ("--kind", "chat", *CHATML_FLAGS, "--language", "de")
    assert pack(put(tmp_path / "a.jsonl", chats), tmp_path / "out", *flags).ok
    assert reasons_of(tmp_path / "out") == {1: "language", 3: "language"}


def test_english_rules_never_judge_another_language_unsaid(mixed, tmp_path):
    said = "do not look like English prose"
    assert said in pack(mixed, tmp_path / "filtered", "--filter", "gopher").ok.err
    assert said in pack(mixed, tmp_path / "measured", "--measure", "gopher").ok.err
    assert said in curate(tmp_path / "measured", tmp_path / "cut", "--filter", "gopher").ok.err
    pack(put(tmp_path / "ja.jsonl", [prose("ja")]), tmp_path / "none", "--filter", "gopher").refused(said)
    assert not pack(put(tmp_path / "en.jsonl", [prose("en")]), tmp_path / "english", "--filter", "gopher").ok.err


@pytest.mark.parametrize("code", ["ja", "de"])
def test_english_stop_words_are_refused_for_a_corpus_in_another_language(tmp_path, code):
    texts, out = [*[prose(code)] * 9, prose("en")], tmp_path / "out"
    source = put(tmp_path / "a.jsonl", texts)
    pack(source, out, "--filter", "gopher").refused("for lack of English stop words")
    assert not (out / "manifest.json").exists()
    pack(source, out, "--measure", "gopher", "--filter", "gopher").refused("for lack of English stop words")
    assert pack(source, tmp_path / "measured", "--measure", "gopher").ok
    curate(tmp_path / "measured", tmp_path / "cut", "--filter", "gopher").refused("for lack of English stop words")
    assert curate(tmp_path / "measured", tmp_path / "cut", "--filter", "gopher", "--language", code).ok
    assert texts_of(tmp_path / "cut") == texts[:9]
    assert pack(source, out, "--filter", "gopher", "--measure", "language").ok
    assert texts_of(out) == texts
    assert pack(source, tmp_path / "english", "--filter", "gopher", "--language", "en").ok
    assert texts_of(tmp_path / "english") == [prose("en")]


@pytest.mark.parametrize("flags", [("--language", "en,de,ja"), ("--measure", "language"), ()])
def test_a_known_language_with_no_config_gets_the_shared_rules(tmp_path, flags):
    texts = [*TEXTS, PROSE["de"][0]]
    source = put(tmp_path / "a.jsonl", texts) if flags else put(tmp_path / "a.warc", b"".join(crawl_of(texts)))
    said = pack(source, tmp_path / "out", "--filter", "gopher", "--filter", "repetition", *flags).ok.err
    assert said.count("The filters have no thresholds for de") == 1
    assert "--filter-config" in said
    assert reasons_of(tmp_path / "out") == {4: "gopher:min-words"}
    assert column(tmp_path / "out", "filter_rules") == ["english", "shared", "shared"]


def test_each_language_is_judged_by_its_own_config(mixed, tmp_path):
    config(tmp_path / "configs/jpn_Jpan.yml", ["の", "を", "に"])
    config(tmp_path / "configs/deu_Latn.yml", ["der", "und"], max_avg_word_length=4.5)
    flags = ("--filter-config", tmp_path / "configs")
    result = pack(mixed, tmp_path / "out", *flags).ok
    assert not result.err
    assert column(tmp_path / "out", "filter_rules") == ["english", "jpn_Jpan"]
    found = tokenmill.why(tmp_path / "out", "a.jsonl:2")
    assert (found.reason, found.threshold) == ("gopher:max-word-length", 4.5)

    assert pack(mixed, tmp_path / "all", "--measure", "gopher").ok
    assert curate(tmp_path / "all", tmp_path / "later", *flags).json["id"] == result.json["id"]
    assert pack(mixed, tmp_path / "loose", *flags, "--filter-option", "max-word-length=9").json["documents"] == 3

    config(tmp_path / "configs/jpn_Jpan.yml", ["犬", "猫"])
    pack(mixed, tmp_path / "out", *flags).refused("--overwrite")
    assert pack(mixed, tmp_path / "out", *flags, "--overwrite").ok
    assert reasons_of(tmp_path / "out")[3] == "gopher:min-stop-words"


def test_c4_edits_the_text_between_gophers_rules_and_finewebs(tmp_path):
    cluttered = "\n".join([*["Share"] * 2, *(f"Item{number}" for number in range(20)), prose("en"), "We use cookies."])
    texts = [cluttered, prose("en") + "\nif (late) { run }", "\n".join(PROSE["en"][:4]), "Too short.", prose("ja")]
    source, out = put(tmp_path / "a.jsonl", texts), tmp_path / "out"
    flags = ("--filter", "fineweb", "--filter", "gopher", "--measure", "language")
    assert pack(source, tmp_path / "unedited", *flags).ok
    assert reasons_of(tmp_path / "unedited")[1] == "fineweb:max-short-lines"
    assert pack(source, out, *flags, "--filter", "c4").ok
    assert texts_of(out) == [prose("en"), prose("ja")]
    assert reasons_of(out) == {2: "c4:max-curly-brackets", 3: "c4:min-sentences", 4: "gopher:min-words"}
    assert column(out, "c4_edits") == [23, 0]
    found = tokenmill.why(out, "a.jsonl:3")
    assert (found.measure, found.threshold, found.text[:9]) == (4, 5, "The ferry")

    options = ("--filter", "c4", "--filter-option", "c4:remove-policy-lines=off")
    assert pack(source, tmp_path / "other", *options, tokenizer=SENTENCEPIECE).ok
    assert texts_of(tmp_path / "other")[0].endswith("We use cookies.")
    curate(out, tmp_path / "again", "--filter", "c4").refused("only in a `pack`", "export --to jsonl")


def test_the_rules_for_code_work_in_pack_and_in_curate(tmp_path):
    written = "".join(f"def step_{number}(value):\n    return value + offset\n\n\n" for number in range(20))
    texts = [written, "var a=function(b){return b+1};" * 200, f"// Code generated by a tool. DO NOT EDIT.\n{written}"]
    source = put(tmp_path / "a.jsonl", texts)
    result = pack(source, tmp_path / "out", "--filter", "code").ok
    assert reasons_of(tmp_path / "out") == {2: "code:max-longest-line", 3: "code:max-generated-notice"}
    assert "English" not in result.err
    assert pack(source, tmp_path / "all").ok
    assert curate(tmp_path / "all", tmp_path / "later", "--filter", "code").json["id"] == result.json["id"]
