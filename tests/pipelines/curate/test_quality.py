"""The filters beside a plain implementation of the papers' rules."""

import random
import re
import string
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.curate.quality import rules
from pipelines.curate.quality.rules import PASSED, QualityFilters
from pipelines.curate.text.texts import Texts
from pipelines.curate.thresholds import thresholds_of
from schemas.rules import RULES
from tests.support import splitting
from tests.support.commands import pack, tokenmill
from tests.support.curation import made_up, reasons_of
from tests.support.files import STORIES, put, stories
from tests.support.sentence_pieces import LIKE_T5, trained_model

FILTERS = ("gopher", "repetition", "fineweb")
STOP_WORDS = {"the", "be", "to", "of", "and", "that", "have", "with"}
# In a text of these, white space alone decides where a word ends.
WORDS = [*STOP_WORDS, "cat", "Über", "extraordinarily", "12", "#", "...", "…", "•", "-", "!", "。", ","]


def repeats(parts):
    later = [part for number, part in enumerate(parts) if part in parts[:number]]
    return len(later), sum(map(len, later))


def gopher(text):
    words, lines = text.split(), text.splitlines() or [""]
    full = [word for word in words if word.strip(string.punctuation + "…•。")]
    length, count = sum(map(len, full)) / max(len(full), 1), max(len(words), 1)
    return [
        *(len(full), len(full), length, length),
        text.count("#") / count,
        (text.count("...") + text.count("…")) / count,
        sum(line.lstrip().startswith(("•", "-")) for line in lines) / len(lines),
        sum(line.rstrip().endswith(("...", "…")) for line in lines) / len(lines),
        sum(any(map(str.isalpha, word)) for word in words) / count,
        len(STOP_WORDS & set(words)),
    ]


def filled_lines(text):
    return [line.rstrip() for line in text.split("\n") if line.strip()]


def repetition(text):
    words, size, measures = text.split(), max(len(text), 1), []
    for parts in (re.split(r"\s*\n[^\S\n]*\n(?:[^\S\n]*\n)*", text.strip()), filled_lines(text)):
        count, characters = repeats(parts)
        measures += [count / max(len(parts), 1), characters / size]
    for n in (2, 3, 4):
        ngrams = Counter(" ".join(words[at : at + n]) for at in range(len(words) - n + 1))
        measures.append(sum(len(ngram) * uses for ngram, uses in ngrams.most_common(1)) / size)
    for n in range(5, 11):
        seen, characters, at = set(), 0, 0
        while at + n <= len(words):
            ngram = tuple(words[at : at + n])
            characters += len("".join(ngram)) * (ngram in seen)
            at += n if ngram in seen else 1
            seen.add(ngram)
        measures.append(characters / size)
    return measures


def fineweb(text):
    lines = filled_lines(text)
    return [
        sum(line.endswith((".", "!", "。")) for line in lines) / max(len(lines), 1),
        sum(len(line) <= 30 for line in lines) / max(len(lines), 1),
        repeats(lines)[1] / max(len(text.replace("\n", "")), 1),
        text.count("\n") / max(len(text.split()), 1),
    ]


def patchwork(seed):
    """A text in which words, phrases, lines and paragraphs repeat."""
    chance = random.Random(seed)
    phrases = [" ".join(chance.choices(WORDS, k=chance.randint(1, 14))) for _ in range(chance.randint(1, 8))]
    gaps = [" ", " ", "\n", "\n", "\n\n", "\n\n\n", " \n", "\n \n", "\t"]
    parts = [chance.choice(phrases) + chance.choice(gaps) for _ in range(chance.randint(0, 25))]
    return chance.choice(["", "\n", "\n\n "]) + "".join(parts) + chance.choice(["", "cat"])


def measures_of(texts):
    lenient = QualityFilters(
        {rule.name: 0 if rule.is_floor else 1e9 for rule in RULES} | {"fineweb:short-line-length": 30}
    )
    return lenient.judge(Texts.of(texts))[1].tolist()


def words_in(text):
    return [text[start:stop] for start, stop in splitting.cut(text.encode()).english]


def test_each_measure_is_the_references():
    texts = [
        "",
        "\n",
        " ",
        "cat",
        "x" * 64,
        "x " * 64,
        *(" " * at + "... #" for at in range(58, 68)),
        "the " * 64,
        "ab\n" * 300,
        *map(patchwork, range(400)),
    ]
    for text, measures in zip(texts, measures_of(texts), strict=True):
        assert measures == pytest.approx(gopher(text) + repetition(text) + fineweb(text)), text
    assert measures_of([text.replace("\n", "\r\n") for text in texts]) == measures_of(texts)


@pytest.mark.parametrize(
    ("ending", "gap"),
    [
        (".", "\n \n\t\n"),
        (".  ", "\n"),
        (".\u00a0", "\n\u3000\n"),
        ('?"', "\n"),
        (".\u202f\u00bb", "\n"),
        ("\u3002\u300d", "\n"),
        (".)** ", "\n"),
        ("\u061f\u200f", "\n"),
    ],
)
def test_spaces_and_closing_marks_at_a_lines_end_fail_no_rule(ending, gap):
    judge = QualityFilters(thresholds_of(["repetition", "fineweb"], [])).judge
    text = gap.join(made_up(seed, 20) + ending for seed in range(8))
    unfinished = text.replace(ending, ending[1:])
    verdicts, _ = judge(Texts.of([text, f"\n{made_up(1)}{ending}\n", unfinished]))
    assert [verdicts[0], verdicts[1], RULES[verdicts[2]].name] == [PASSED, PASSED, "fineweb:min-sentence-lines"]


@pytest.mark.parametrize("gap", ["\n", " "])
def test_a_very_long_text_is_measured_in_parts(monkeypatch, gap):
    texts = [gap.join(f"{made_up(seed, 40)} to the end." for seed in range(300)), "the cat", "and so on. " * 5000]
    judge = QualityFilters(thresholds_of(FILTERS, ["max-5-grams=off"])).judge
    verdicts, measures = judge(Texts.of(texts))
    monkeypatch.setattr(rules, "_PART_SIZE", 9000)
    in_parts = judge(Texts.of(texts))
    assert in_parts[0].tolist() == verdicts.tolist()
    assert in_parts[1][0, :2].tolist() == measures[0, :2].tolist()
    assert in_parts[1][0, 2:9] == pytest.approx(measures[0, 2:9], rel=0.01)


def test_the_verdict_is_the_first_rule_that_the_reference_fails():
    texts, seen = list(map(patchwork, range(400))), set()
    for name, reference in zip(FILTERS, (gopher, repetition, fineweb), strict=True):
        rules = [rule for rule in RULES if rule.name.startswith(name)]
        verdicts, _ = QualityFilters(thresholds_of([name], [])).judge(Texts.of(texts))
        for text, verdict in zip(texts, verdicts, strict=True):
            measured = zip(rules, reference(text), strict=True)
            failed = [
                rule
                for rule, value in measured
                if (value < rule.threshold if rule.is_floor else value > rule.threshold)
            ]
            assert ([] if verdict == PASSED else [RULES[verdict]]) == failed[:1]
            seen.update(failed[:1])
    assert len(seen) >= 12


@pytest.mark.parametrize(
    "cut",
    [
        '"| Hello| ,|" she| said|.',
        "(|well|-|known|)|...",
        "cat|'s toy| costs| $|5|,| or| 10|%|!",
        "see| https://example.org/a-b?c=d| or| me@example.org",
        "e.g.| J.| Doe|,| 3.14| either|/|or| end|.|Start",
    ],
)
def test_punctuation_marks_are_words(cut):
    """Each is cut as spaCy's English tokenizer cuts it."""
    assert words_in(cut.replace("|", "")) == cut.replace("|", " ").split()


@given(st.text("aB1 .,-~/:'s+%$(\"…😀\n", max_size=200))
def test_the_words_are_all_of_the_text_but_its_spaces(text):
    words = words_in(text)
    assert all(words)
    assert "".join(words) == "".join(text.split())


def test_a_word_is_cut_alike_wherever_it_stands_and_however_long_it_is():
    for size in (*range(1, 20), 63, 64, 65):
        word = "x" * size
        for indent in range(0, 70, 7):
            assert words_in(f"{' ' * indent}({word}), [{word}-{word}]") == [
                "(",
                word,
                ")",
                ",",
                "[",
                word,
                "-",
                word,
                "]",
            ]


def test_a_threshold_is_set_or_switched_off_by_its_reasons_name(tmp_path):
    good = "The cat and the dog went to see " + made_up(1, 70) + "."
    source = put(
        tmp_path / "in.jsonl", [good, "The cat and the dog.", "the same words and " * 40 + "so on.", good[:-1]]
    )
    flags = [part for name in FILTERS for part in ("--filter", name)]
    assert pack(source, tmp_path / "usual", *flags).ok
    assert reasons_of(tmp_path / "usual") == {
        2: "gopher:min-words",
        3: "repetition:max-top-2-gram",
        4: "fineweb:min-sentence-lines",
    }
    told = tokenmill("why", tmp_path / "usual", "in.jsonl:2", "--json").json
    assert (told["measure"], told["threshold"]) == (5, 50)
    options = ("--filter-option", "gopher:min-words=5", "--filter-option", "min_sentence_lines=off")
    assert pack(source, tmp_path / "lenient", "--filter", "gopher", "--filter", "fineweb", *options).ok
    assert reasons_of(tmp_path / "lenient") == {2: "fineweb:max-short-lines"}


@pytest.mark.parametrize(
    ("option", "told"),
    [
        ("words=3", "gopher:min-words"),
        ("min-words=few", "a number"),
        ("min-words", "a number"),
        ("max-lines=1", "--filter repetition"),
    ],
)
def test_a_wrong_option_is_refused(tmp_path, option, told):
    pack(STORIES, tmp_path / "out", "--filter", "gopher", "--filter-option", option).refused(told)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("measure", [(), ("--measure", "fineweb"), ("--measure", "language")])
def test_a_tokenizer_that_loses_line_breaks_changes_no_verdict(tmp_path, measure):
    texts = [story + "\n" + "Menu\n" * 9 * (number % 2) for number, story in enumerate(stories(20))]
    source, like_t5 = put(tmp_path / "in.jsonl", texts), put(tmp_path / "t5.model", trained_model(**LIKE_T5))
    assert pack(source, tmp_path / "a", "--filter", "fineweb", *measure, tokenizer=like_t5).ok
    assert pack(source, tmp_path / "b", "--filter", "fineweb", *measure).ok
    assert reasons_of(tmp_path / "a") == reasons_of(tmp_path / "b")
    assert reasons_of(tmp_path / "a").keys() >= set(range(2, 21, 2))
    sql = "SELECT line, fineweb_line_breaks FROM records ORDER BY line"
    assert tokenmill("query", tmp_path / "a", sql).ok.out == tokenmill("query", tmp_path / "b", sql).ok.out


def test_tokens_without_line_breaks_are_filtered_only_by_stored_measures(tmp_path):
    texts = [story + "\n" + "Menu\n" * 9 * (number % 2) for number, story in enumerate(stories(20))]
    source, like_t5 = put(tmp_path / "in.jsonl", texts), put(tmp_path / "t5.model", trained_model(**LIKE_T5))
    assert pack(source, tmp_path / "all", "--measure", "fineweb", tokenizer=like_t5).ok
    assert tokenmill("curate", tmp_path / "all", "--output", tmp_path / "cut", "--filter", "fineweb").ok
    assert reasons_of(tmp_path / "cut").keys() >= set(range(2, 21, 2))
    told = "does not keep line breaks", "`tokenmill pack`"
    tokenmill("curate", tmp_path / "all", "--output", tmp_path / "no", "--filter", "repetition").refused(*told)
    tokenmill("annotate", tmp_path / "all", "--measure", "gopher").refused(*told)
