"""The config files for each language, the choice among them, and words in any script."""

import random

import msgspec
import pytest
import yaml

from pipelines.curate.filters import thresholds_of
from pipelines.curate.languages.configs import SHARED_THRESHOLDS, LanguageRules, read_configs, rules_for
from pipelines.curate.quality.rules import PASSED, QualityFilters
from pipelines.curate.text.texts import Texts
from schemas.errors import SettingsError
from schemas.rules import RULES, SHORT_LINE
from tests.support.splitting import cut

CONFIG = {
    "dup_line_frac": 0.31,
    "dup_n_grams": [[5, 0.25], [6, 0.24], [7, 0.23], [8, 0.22], [9, 0.21], [10, 0.2]],
    "language_score": 0.7,
    "line_punct_thr": 0.11,
    "max_avg_word_length": 7,
    "max_non_alpha_words_ratio": 0.72,
    "min_avg_word_length": 1,
    "new_line_ratio": 0.17,
    "stopwords": ["の", "を", "です"],
    "top_n_grams": [[2, 0.29], [3, 0.28], [4, 0.27]],
}
JAPANESE = (
    "朝早く川沿いの道を歩くと、パン屋から良い香りが流れてきます。店主は毎日四時に起きて、生地をこねるそうです。\n"
    "橋を渡った先には小さな図書館があり、週末には子どもたちが集まって絵本を読みます。\n"
    "去年の秋に屋根が修理されてから、雨の日でも安心して過ごせるようになりました。"
)
RUSSIAN = "Утром мы вышли к реке и долго смотрели, как рыбаки чинят старую лодку."
COMMANDS = " sudo apt install --no-install-recommends build-essential python3-venv "


def written(path, **changes):
    path.parent.mkdir(parents=True, exist_ok=True)
    config = {key: value for key, value in (CONFIG | changes).items() if value is not ...}
    path.write_text(yaml.safe_dump(config, allow_unicode=True), "utf-8")
    return str(path)


def names(*paths, languages=()):
    return [rules.name for rules in read_configs(list(map(str, paths)), languages)]


def reason(text, *arguments):
    (failed,), _ = QualityFilters(*arguments).judge(Texts.of([text]))
    return None if failed == PASSED else RULES[failed].name


def measure(rule, text, stop_words, language=""):
    _, measures = QualityFilters({rule: None}, stop_words, language).judge(Texts.of([text]))
    return measures[0, [each.name for each in RULES].index(rule)]


def test_a_config_becomes_thresholds_for_every_rule(tmp_path):
    (rules,) = read_configs([written(tmp_path / "jpn_Jpan.yml")])
    assert (rules.name, rules.language, rules.script) == ("jpn_Jpan", "ja", "Jpan")
    assert rules.stop_words == ("の", "を", "です")
    assert set(rules.thresholds) == set(SHARED_THRESHOLDS) == {rule.name for rule in (*RULES, SHORT_LINE)}
    assert list(rules.thresholds.values()) == [
        *(50, 100_000, 1, 7, 0.1, 0.1, 0.9, 0.3, 0.72, 2),
        *(None, None, 0.31, None, 0.29, 0.28, 0.27, 0.25, 0.24, 0.23, 0.22, 0.21, 0.2),
        *(0.11, None, 0.1, 0.17, 30),
    ]
    assert msgspec.json.decode(msgspec.json.encode(rules), type=LanguageRules) == rules


def test_zero_a_negative_number_null_and_no_stop_words_switch_rules_off(tmp_path):
    path = written(tmp_path / "ja.yml", dup_line_frac=0, line_punct_thr=-1, max_avg_word_length=None, stopwords=[])
    (rules,) = read_configs([path])
    off = ["repetition:max-lines", "fineweb:min-sentence-lines", "gopher:max-word-length", "gopher:min-stop-words"]
    assert [rules.thresholds[name] for name in off] == [None] * 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_stop_words_stay_words_in_any_encoding(tmp_path, encoding):
    path = tmp_path / "NOB_latn.YAML"
    written(path, stopwords=...)
    text = path.read_text() + "stopwords: [no, on, 1, null, 1.50, på, på]\n"
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    (rules,) = read_configs([str(tmp_path)])
    assert (rules.script, rules.stop_words) == ("Latn", ("no", "on", "1", "null", "1.50", "på"))


def test_a_path_is_a_file_a_folder_a_checkout_or_a_glob(tmp_path):
    folder = tmp_path / "configs"
    for name in ("srp_Latn.yml", "srp_Cyrl.yml", "ja.yaml", "._ja.yaml", "notes.txt", "../workflow.yml"):
        written(folder / name)
    assert names(folder) == names(tmp_path) == names(folder, folder / "ja.yaml") == ["ja", "srp_Cyrl", "srp_Latn"]
    assert names(tmp_path / "*" / "srp_*") == names(folder, languages=["sr"]) == ["srp_Cyrl", "srp_Latn"]


def test_only_the_wanted_languages_are_parsed(tmp_path):
    written(tmp_path / "jpn_Jpan.yml")
    (tmp_path / "deu_Latn.yml").write_text("[")
    assert names(tmp_path, languages=["jpn"]) == ["jpn_Jpan"]
    assert names(tmp_path, languages=["fr"]) == []


def test_retired_and_new_codes_load(tmp_path):
    for name in ("daf_Latn", "dnj_Latn", "tok_Latn"):
        written(tmp_path / f"{name}.yml")
    assert names(tmp_path) == ["dnj_Latn", "daf_Latn", "tok_Latn"]
    assert rules_for(read_configs([str(tmp_path)], ["dnj"]), "some words").name == "dnj_Latn"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("settings.yml", {}, "does not say its language"),
        ("jpn_Abcd.yml", {}, "no known script"),
        ("ja.yml", {"new_line_ratio": ...}, "missing required field `new_line_ratio`"),
        ("ja.yml", {"stop_words": []}, "unknown field `stop_words`"),
        ("ja.yml", {"dup_line_frac": "high"}, "at `dup_line_frac`"),
        ("ja.yml", {"dup_line_frac": float("nan")}, "at `dup_line_frac`"),
        ("ja.yml", {"language_score": 70}, "at `language_score`"),
        ("ja.yml", {"stopwords": "の"}, "at `stopwords`"),
        ("ja.yml", {"top_n_grams": [[5, 0.1]]}, "at `top_n_grams"),
        ("ja.yml", b"", "not a filter config"),
        ("ja.yml", b"a: 1\nb: c: d", "line 2: not valid YAML"),
        ("ja.yml", "stopwords: [の]".encode("shift-jis"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, cause):
    path = tmp_path / name
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        written(path, **content)
    with pytest.raises(SettingsError, match=cause) as error:
        names(path)
    assert str(path) in str(error.value)


@pytest.mark.parametrize("path", ["ja.yml", "", "*.yml", "absent/*.yml"])
def test_a_path_with_no_config_is_refused(tmp_path, path):
    with pytest.raises(SettingsError, match="Give a"):
        names(tmp_path / path)


def test_two_files_for_one_language_and_script_are_refused(tmp_path):
    with pytest.raises(SettingsError, match=r"jpn_Jpan\.yml and .*ja_jpan\.yml are both"):
        names(written(tmp_path / "jpn_Jpan.yml"), written(tmp_path / "ja_jpan.yml"))


@pytest.mark.parametrize(
    ("scripts", "text", "chosen"),
    [
        (["Latn", "Cyrl"], RUSSIAN * 500, "Cyrl"),
        (["Latn", "Cyrl"], RUSSIAN + COMMANDS * 3, "Cyrl"),
        (["Latn", "Cyrl"], COMMANDS * 3 + "река", "Latn"),
        (["Latn", "Cyrl"], JAPANESE + "река", None),
        (["Jpan"], JAPANESE + COMMANDS * 12, "Jpan"),
        (["Jpan"], COMMANDS, None),
        (["Latn"], RUSSIAN, None),
        (["Latn", ""], RUSSIAN, ""),
        (["Latn", "Cyrl"], "", None),
        ([], RUSSIAN, None),
    ],
    ids=range(10),
)
def test_the_script_of_a_text_chooses_its_config(scripts, text, chosen):
    candidates = {
        script: LanguageRules(name="", language="", script=script, thresholds={}, stop_words=()) for script in scripts
    }
    assert rules_for(list(candidates.values()), text) is candidates.get(chosen)


def test_japanese_prose_passes_its_own_rules_and_not_the_english_ones(tmp_path):
    (rules,) = read_configs([written(tmp_path / "jpn_Jpan.yml")])
    assert reason(JAPANESE, thresholds_of(["gopher"], ())) == "gopher:min-words"
    assert reason(JAPANESE, rules.thresholds, rules.stop_words, "ja") is None
    assert reason(JAPANESE, rules.thresholds, ["の", "the"], "ja") == "gopher:min-stop-words"
    assert reason(JAPANESE.replace("\n", "") * 3, rules.thresholds, rules.stop_words, "ja") == "repetition:max-5-grams"


def test_the_shared_thresholds_drop_only_plain_rubbish():
    assert reason(JAPANESE, SHARED_THRESHOLDS, ()) is None
    assert reason(JAPANESE[:20], SHARED_THRESHOLDS, ()) == "gopher:min-words"
    assert reason(" ".join(map(str, range(99))), SHARED_THRESHOLDS, ()) == "gopher:min-letter-words"
    assert reason("今すぐ無料で登録" * 99, SHARED_THRESHOLDS, ()) == "repetition:max-5-grams"
    assert reason(f"{RUSSIAN}\n" * 6, SHARED_THRESHOLDS, ()) == "fineweb:max-repeated-characters"


@pytest.mark.parametrize(
    ("text", "stop_words", "count"),
    [
        ("우리는 학교에서 책을 읽었다", ["는", "에서", "으로"], 2),
        ("แมวและสุนัขอยู่ในบ้าน", ["และ", "ใน", "ของ"], 2),
        ("वह घर में है। कहानी", ["में", "है", "कह"], 2),
        ("l'eau d'ici", ["l'", "d'", "ci"], 2),
        (RUSSIAN, ["и", "к", "к", "ре", ""], 2),
        ("the cat and the dog", [], 0),
        ("の", ["のですが"], 0),
    ],
)
def test_stop_words_are_found_within_words_only_where_no_space_marks_them(text, stop_words, count):
    assert measure("gopher:min-stop-words", text, stop_words) == count


@pytest.mark.parametrize(
    ("split", "code", "text", "words"),
    [
        ("by_spaces", "de", "E-Mail-Konto am 3. Mai - gut.", "E-Mail-Konto|am|3.|Mai|-|gut|."),
        ("by_spaces", "ru", "кто-то 3.", "кто|-|то|3|."),
        ("by_spaces", "fr", "qu'il l\u2019aime", "qu'|il|l\u2019|aime"),
        ("by_spaces", "tr", "Ankara'da", "Ankara'da"),
        ("by_spaces", "hy", "բարեւ\u0589", "բարեւ|\u0589"),
        ("by_script", "hi", "माता-पिता 1,200.5 हैं।", "माता|-|पिता|1,200.5|हैं|।"),
        ("by_script", "ja", "Linuxのサーバーは3.1。", "Linux|の|サーバー|は|3|.|1|。"),
        ("by_script", "bo", "བོད་ཡིག", "བོད་|ཡིག"),
    ],
)
def test_words_follow_the_language(split, code, text, words):
    assert "|".join(text[start:stop] for start, stop in getattr(cut(text.encode(), code), split)) == words


def test_unspaced_words_have_about_their_real_length():
    han = "".join(map(chr, random.Random(0).choices(range(0x4E00, 0x5E00), k=2000)))
    assert 1.5 < measure("gopher:min-word-length", han, ()) < 2.3
    assert 1.4 < measure("gopher:min-word-length", JAPANESE, ()) < 2.2


def test_words_cover_all_but_white_space_once_in_any_script():
    pieces = [*"aZl3.,-'\u2019/ \n\r\0川の ーア한ก้ក្ကི་कि।ع\u064eሀ\u1361\u200b\u200d\u0301😀\U0010ffff", "một ", "..."]
    pieces = [piece.encode() for piece in pieces] + [b"\xff", b"\xe3\x81"]
    chance = random.Random(29)
    for _ in range(1500):
        data = b"".join(chance.choices(chance.sample(pieces, chance.randint(1, 9)), k=chance.randrange(40)))
        code = chance.choice(["", "de", "fr", "ca", "ar", "ja", "vi"])
        text = cut(data, code)
        solid = [place for start, stop in text.chunks for place in range(start, stop)]
        for words in (text.by_script, text.by_spaces):
            assert all(0 <= start < stop <= len(text.codes) for start, stop in words)
            covered = [place for start, stop in words for place in range(start, stop)]
            assert [place for place in covered if code != "vi" or text.codes[place] != ord(" ")] == solid
