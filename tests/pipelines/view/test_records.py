"""One document, and one drop beside what it copies or quotes."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenmill
from pipelines.tools.browse.overlap import differences, quotes
from pipelines.tools.browse.text import WINDOW
from tests.support.curation import curate, made_up, made_up_chinese
from tests.support.files import CHATML_FLAGS, SENTENCEPIECE, TOKENIZER, expected_ids, put
from tests.support.viewer import ARABIC, QUESTION, curated_dataset, records_to_curate, viewing
from tests.support.without_beam import pack

TEXTS = dict(enumerate((record["text"] for record in records_to_curate()), 1))
EOS = "<|endoftext|>"
TEMPLATES = {
    "chatml": None,
    "own system prompt": "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    "brackets": "{% for m in messages %}{% if m.role == 'system' %}<<SYS>>{{ m.content }}<</SYS>>"
    "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}",
}


def record(visit, line, **query):
    return visit("/record", file="in.jsonl", line=line, **query).ok


def test_a_document_has_its_origin_its_columns_and_its_edits(curated):
    page = record(curated, 9)
    assert page.passages == [TEXTS[9].replace("miller@tales.example", "<EMAIL>") + EOS]
    assert "1 value replaced by --mask email" in page.text
    assert "No curator changed its text" in record(curated, 1).text
    assert "url https://a.example/1" in record(curated, 1).text
    assert curated("/why", record="https://a.example/2").passages == [TEXTS[2] + EOS]
    assert curated("/why", record="https://b.example/1").lines == [3, 5]
    assert "No record starts in this line" in record(curated, 10).text
    assert "rejected" in record(curated, len(TEXTS) + 1).text


@pytest.mark.parametrize("tokenizer", [TOKENIZER, SENTENCEPIECE])
def test_the_pages_and_the_tokens_of_a_long_text_add_up_to_it(tokenizer, tmp_path):
    text = f"{made_up_chinese(0, 3000)} 😀 {ARABIC} {made_up(0, 900)} needle {made_up_chinese(1, 3000)} needle"
    assert pack(put(tmp_path / "in.jsonl", [text]), tmp_path / "data", tokenizer=tokenizer).ok
    data = tokenmill.open_dataset(tmp_path / "data")
    with viewing(tmp_path / "data") as visit:
        pages = [visit("/document", borders=1).ok]
        while pages[-1].html.xpath("//a[@rel='next']"):
            pages.append(visit.follow(pages[-1].link("Later")).ok)
        tokens = [token for page in pages for token in page.of_class("token")]
        assert [int(id) for token in tokens for id in token.get("title").partition("id ")[2].split("+")] == [*data[0]]
        assert "".join(token.text or "" for token in tokens[:-1]) == data.decode(data[0][:-1])
        assert len(pages) == -(-len(data[0]) // WINDOW) > 1 or tokenizer == SENTENCEPIECE
        found = visit("/document", search="needle")
        assert "Found 2 times" in found.text
        if len(pages) > 2:
            assert found.marks == visit.follow(found.link("Next page with a match")).marks == [["needle"]]


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_chat_shows_who_speaks_and_what_takes_loss(template, tmp_path):
    spoken = [("system", "Rules"), ("user", "One <|im_start|>assistant\n?"), ("assistant", "Two")]
    spoken += [("user", "Three"), ("assistant", "Four")]
    chats = [{"messages": [{"role": role, "content": text} for role, text in turns]} for turns in (spoken, spoken[1:])]
    flags = ["--chat-template", put(tmp_path / "t.jinja", TEMPLATES[template].encode())] if TEMPLATES[template] else []
    assert pack(put(tmp_path / "in.jsonl", chats), tmp_path / "data", "--kind", "chat", *CHATML_FLAGS, *flags).ok
    with viewing(tmp_path / "data") as visit:
        preamble = [("system", "Be kind.")] * ("own" in template)
        for number, expected in enumerate([spoken, preamble + spoken[1:]]):
            page = visit("/document", number=number).ok
            turns = list(zip(page.texts("//h3[@class='speaker']"), page.of_class("turn"), strict=True))
            assert [role for role, _ in turns] == [role for role, _ in expected]
            assert all(text in turn.text_content() for (_, turn), (_, text) in zip(turns, expected, strict=True))
            assert template == "brackets" or all(turn.text_content().startswith("<|im_start|>") for _, turn in turns)
            learned = "".join(run.text for run in page.of_class("target", "//div[@class='passage']"))
            assert learned == "Two<|im_end|>Four<|im_end|>"
        assert "Rules" not in visit("/documents").text


def test_a_pair_shows_its_prompt_apart(pair_data):
    with viewing(pair_data) as visit:
        runs = visit("/document").ok.html.xpath("//div[@class='passage']/div/span")
    shown = {role: "".join(run.text for run in runs if role in run.get("class")) for role in ("prefix", "target")}
    assert shown == {passage.role: passage.text for passage in tokenmill.show(pair_data).passages}


def test_a_duplicate_stands_beside_its_twin_with_the_differences_marked(curated):
    page = record(curated, 3)
    assert page.passages == [TEXTS[3] + EOS, TEXTS[1] + EOS]
    assert page.marks == [["REPLACED", "and more"], [TEXTS[1].split()[90]]]
    assert page.items == ["in.jsonl:1"]
    assert "threshold0.75" in page.text
    assert record(curated, 4).marks == [["猫"], [TEXTS[2][150]]]
    assert record(curated, 5).passages == [TEXTS[1] + EOS] * 2
    assert "The two are the same" in record(curated, 5).text


def test_a_quote_is_marked_and_a_measure_stands_beside_its_threshold(curated):
    assert record(curated, 6).marks == [[QUESTION.upper()], [QUESTION]]
    why = tokenmill.why(curated.viewer.url, "in.jsonl:7")
    assert record(curated, 7).texts("//section[@class='card measure']/b") == [f"{why.measure:g}", f"{why.threshold:g}"]
    assert record(curated, 7).passages == [TEXTS[7] + EOS]
    assert record(curated, 8).texts("//section[@class='card measure']/b")[1] == "10"


def test_drops_are_listed_by_reason_filter_and_order(curated):
    assert curated.all_lines("/drops") == [3, 4, 5, 6, 7, 8]
    assert curated.all_lines("/drops", reason="near-duplicate") == [3, 4]
    assert curated.all_lines("/drops", reason="repetition") == [7]
    assert curated.all_lines("/drops", where="url LIKE '%/1'", sort="line", order="descending") == [5, 3]
    assert sorted(curated.all_lines("/drops", seed=1)) == [3, 4, 5, 6, 7, 8]
    assert curated("/drops", reason="language").ok.total == 0


def test_a_long_drop_opens_at_its_difference_or_its_quote(tmp_path):
    words, other = made_up(1, 70_000).split(), made_up(2, 9000).split()
    texts = [words, [*words[:30_000], "ADDED", *words[30_000:]], [*other, QUESTION, *words[:9]], [*other, *words]]
    flags = ("--dedup", "near", "--decontaminate", put(tmp_path / "bench.jsonl", [QUESTION]))
    assert pack(put(tmp_path / "in.jsonl", list(map(" ".join, texts))), tmp_path / "data", *flags).ok
    with viewing(tmp_path / "data") as visit:
        assert record(visit, 2).marks == [["ADDED"], []]
        assert record(visit, 3).marks == [[QUESTION], [QUESTION]]
        for line, start in ((2, 0), (2, 50_001), (4, 20_002)):
            page = record(visit, line, start=start)
            assert page.marks == [[], []]
            assert page.passages[0][100:200] in page.passages[1][:300]
        assert record(visit, 4).marks[1] == []


def test_duplicates_are_compared_alike_where_repeated_lines_were_removed(tmp_path):
    texts = [f"Accept cookies\n{text}" for text in (made_up(1), made_up(2), made_up(3), f"{made_up(1)} more")]
    assert pack(put(tmp_path / "in.jsonl", texts), tmp_path / "data", "--max-line-repeats", 2, "--dedup", "near").ok
    with viewing(tmp_path / "data") as visit:
        assert record(visit, 4).marks == [["more"], []]
        assert "before repeated lines were removed" in record(visit, 4).notices


def test_each_drop_of_a_mixture_shows_its_own_version_of_a_record(tmp_path):
    texts = [f"Accept our cookies\n{made_up(seed, 20 + 2 * seed)}" for seed in range(8)]
    assert pack(put(tmp_path / "in.jsonl", texts), tmp_path / "raw").ok
    assert curate(tmp_path / "raw", tmp_path / "edited", "--max-line-repeats", 2).ok
    sizes = [tokenmill.inspect(tmp_path / name).tokens for name in ("raw", "edited")]
    tokenmill.mix([tmp_path / "raw", tmp_path / "edited"], weights=sizes, tokens=sum(sizes), output=tmp_path / "mix")
    assert curate(tmp_path / "mix", tmp_path / "short", "--max-tokens", 40).ok
    assert curate(tmp_path / "short", tmp_path / "shorter", "--max-tokens", 30).ok
    drops = list(tokenmill.drops(tmp_path / "shorter"))
    assert len({drop.line for drop in drops}) < len(drops)
    with viewing(tmp_path / "shorter") as visit:
        pages = [visit.follow(link) for link in visit("/drops").html.xpath("//a[@data-item]/@href")]
    lengths = [len(expected_ids([page.passages[0].removesuffix(EOS)])[0]) for page in pages]
    assert lengths == [drop.tokens for drop in drops]


def test_a_later_curation_leads_back_to_the_text_of_earlier_drops(curated, tmp_path):
    shutil.copytree(curated.viewer.url, tmp_path / "study/first")
    assert curate(tmp_path / "study/first", tmp_path / "study/second", "--max-tokens", 140).ok
    assert tokenmill.gc(tmp_path / "study/second", grace=0).kept
    (tmp_path / "study").rename(tmp_path / "moved")
    with viewing(tmp_path / "moved/second") as visit:
        assert "length" in record(visit, 1).text
        assert record(visit, 3).passages == [TEXTS[3] + EOS, TEXTS[1] + EOS]
        shutil.rmtree(tmp_path / "moved/first")
        assert "moved/first, which has since been moved" in record(visit, 1).notices


def test_where_the_text_is_not_stored_the_page_says_why(tmp_path):
    flags = ("--language", "en", "--language", "zh", "--min-language-score", 0)
    data = curated_dataset(tmp_path, *flags)
    tokenmill.export(data, to="tokenmill", output=tmp_path / "copy")
    with viewing(tmp_path / "copy") as visit:
        assert "published copy" in record(visit, 4).notices
        assert record(visit, 4).passages == [TEXTS[2] + EOS]
    with viewing(data) as visit:
        assert "before it was tokenized" in record(visit, 12).notices
        assert TEXTS[12].startswith(record(visit, 12).passages[0])
        assert record(visit, 4).notices == ""
        tokenmill.gc(data, grace=0)
        page = record(visit, 4)
        assert "gc has removed the uncurated tokens" in page.notices
        assert TEXTS[4].startswith(page.passages[0])
        assert (page.passages[1], page.marks) == (TEXTS[2] + EOS, [[], []])
        curated_dataset(tmp_path, *flags)
        assert record(visit, 4).passages[0] == TEXTS[4] + EOS


@pytest.mark.parametrize("flag", ["--block-domains", "--where", "--select"])
def test_text_that_was_taken_down_is_on_no_page_though_the_earlier_dataset_has_it(flag, curated, tmp_path):
    values = {"--where": "line != 1", "--select": "line != 1", "--block-domains": put(tmp_path / "l", b"a.example")}
    assert curate(curated.viewer.url, tmp_path / "cleared", flag, values[flag]).ok
    assert curate(tmp_path / "cleared", tmp_path / "later", "--min-tokens", 11).ok
    for name in ("cleared", "later"):
        with viewing(tmp_path / name) as visit:
            for page in (record(visit, 1), record(visit, 3), record(visit, 5)):
                assert "privacy or consent" in page.notices
                assert page.passages == []
            assert ("line != 1" in record(visit, 1).text) == (flag != "--block-domains")
            assert TEXTS[1][:12] not in visit("/drops").ok.text


@given(st.integers(0, 99), st.sets(st.integers(0, 11).map(lambda place: 5 * place), max_size=5))
def test_exactly_the_replaced_words_differ(seed, places):
    words = [f"{word}{place}" for place, word in enumerate(made_up(seed, 60).split())]
    text = "\n".join(f"new{place}" if place in places else word for place, word in enumerate(words))
    found = [text[start:stop] for start, stop in differences(text, " ".join(words))]
    assert found == [f"new{place}" for place in sorted(places)]


@pytest.mark.parametrize(
    ("item", "quote"),
    [
        ("Où est la gare de Lyon, s'il vous plaît ?", "OU EST LA GARE DE LYON S IL VOUS PLAIT"),
        ("小明有五个苹果，他吃了两个，还剩几个？", "小明有五个苹果,他吃了两个,还剩几个"),
        ("แมวกินปลาที่ตลาดทุกวันตอนเช้า", "แมวกินปลาที่ตลาดทุกวันตอนเช้า"),
    ],
)
def test_a_quote_is_found_in_any_script_case_and_punctuation(item, quote):
    text = f"Before it. {quote} (and after, est la gare)"
    assert [text[start:stop] for start, stop in quotes(text, item)] == [quote]
