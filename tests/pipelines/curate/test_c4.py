"""C4's line edits and measures, beside a plain implementation."""

import random
import re

import pytest

from pipelines.curate.quality.c4 import cleaned
from schemas.rules import C4_EDITS, C4_RULES

LINE = "The mill stands by the river."
ALL_OFF = dict.fromkeys(edit.name for edit in C4_EDITS)
PUNCTUATED = {"c4:remove-unpunctuated-lines": 1}


def measures(text, settings=None):
    return dict(zip((rule.name for rule in C4_RULES), cleaned(text, settings or {}).measures, strict=True))


def test_prose_is_left_as_it_is():
    text = "\n".join([LINE] * 5)
    assert cleaned(text, {}) == (text, 0, (0, 0, 5))
    assert cleaned("", {}) == ("", 0, (0, 0, 0))


@pytest.mark.parametrize(
    ("line", "edit"),
    [
        ("Read more", "c4:fewest-line-words"),
        (f"The key is {'k' * 1001}", "c4:longest-word"),
        ("Please enable JavaScript to go on.", "c4:remove-javascript-lines"),
        ("This site Uses Cookies, as all do.", "c4:remove-policy-lines"),
    ],
)
def test_an_edit_removes_its_lines_unless_it_is_off(line, edit):
    text = f"{LINE}\n{line}\n{LINE}"
    assert cleaned(text, {})[:2] == (f"{LINE}\n{LINE}", 1)
    assert cleaned(text, {edit: None})[:2] == cleaned(text, {edit: 0})[:2] == (text, 0)


def test_the_limits_of_words_can_be_moved():
    assert cleaned(LINE, {"c4:fewest-line-words": 6, "c4:longest-word": 6}).text == LINE
    assert cleaned(LINE, {"c4:fewest-line-words": 7}).text == cleaned(LINE, {"c4:longest-word": 5}).text == ""
    assert cleaned(LINE, {"c4:fewest-line-words": 1e300}).text == ""


def test_citations_are_removed():
    text = "It was built[1] in 1820.[citation needed] See [the map].[edit]"
    assert cleaned(text, {})[:2] == ("It was built in 1820. See [the map].", 1)
    assert cleaned(text, {"c4:remove-citations": None}).text == text


def test_lines_with_no_final_punctuation_go_only_on_request():
    ended = [LINE, 'She said "go on"', "他说：“我们明天再来。”", "ฉันชอบอ่านหนังสือตอนเย็นทุกวัน"]
    text = "\n".join([*ended, "A title with no dot", "And then it went...", "这是一个没有句号的标题"])
    assert cleaned(text, {}).text == text
    assert cleaned(text, PUNCTUATED).text == "\n".join(ended)


def test_only_lines_that_stay_are_held_against_a_page():
    assert measures("Lorem Ipsum dolor sit amet.")["c4:max-lorem-ipsum"] == 1
    assert measures("Lorem ipsum")["c4:max-lorem-ipsum"] == 0
    assert measures("if (a) { b { c")["c4:max-curly-brackets"] == 2
    assert measures("a {\nsome javascript { here")["c4:max-curly-brackets"] == 0


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("One came. Two left! Did three? Yes", 4),
        ('"Stop there." She did (at once.) Then what?! Nothing.', 4),
        ("Dr. Lee met Mrs. J. Smith on Jan. 5, e.g. at the U.S. office.", 1),
        ("It costs 3.50 at shop.example.org... or so I hear.", 1),
        ("A space was lost.Then it went on.", 2),
        ("It isn't. So we left.", 2),
        ("Мы пришли домой. Было поздно.", 2),
        ("今天下雨了。我们没有出门！你呢？", 3),
        ("「もう帰ります。」と彼は言った。雨が降っていた。", 3),
        ("वह घर गया। फिर वह सो गया।", 2),
        ("ខ្ញុំចូលចិត្តអានសៀវភៅ។ គាត់ទៅផ្សារ។", 2),
        ("ကျွန်တော်စာဖတ်တယ်။ သူဈေးသွားတယ်။", 2),
        ("วันนี้อากาศดีมากเราจึงออกไปเดินเล่น ตอนเย็นเรากลับบ้านไปทำอาหาร แล้วก็เข้านอน", 3),
        ("ມື້ນີ້ອາກາດດີຫຼາຍພວກເຮົາຈຶ່ງອອກໄປ ຕອນແລງພວກເຮົາກັບບ້ານ", 2),
    ],
)
def test_sentences_are_counted_in_any_script(line, count):
    assert cleaned(line, {}) == (line, 0, (0, 0, count))


def test_words_are_counted_where_no_space_parts_them():
    paragraph = "我们沿着河边走了很久，" * 200
    assert cleaned(f"首页\nログイン\nหน้าแรก\n{paragraph}\n{paragraph}{'k' * 1001}", {}).text == paragraph


@pytest.mark.parametrize("unit", [".", "!)", ". ", "[1", "“", "。", "า "])
def test_long_rows_of_marks_end(unit):
    text = f"a b c. {unit * 100_000}".strip()
    assert cleaned(text, ALL_OFF).text == text


def plain(text, settings):
    fewest, longest, citations, javascript, policies, unpunctuated = (settings[edit.name] for edit in C4_EDITS)
    kept, lorem, brackets = [], 0, 0
    for line in map(str.strip, text.splitlines()):
        words = line.split()
        if len(words) < (fewest or 0) or (longest and any(len(word) > longest for word in words)):
            continue
        line = re.sub(r"\[(\d*|edit)\]", "", line) if citations else line
        if unpunctuated and (not line.endswith((".", "!")) or line.endswith("...")):
            continue
        lorem += line.lower().count("lorem ipsum")
        if not (javascript and "javascript" in line.lower()):
            brackets += line.count("{")
            if not (policies and "terms of use" in line.lower()):
                kept.append(line)
    return "\n".join(kept).strip(), (lorem, brackets)


def test_random_pages_are_edited_as_the_plain_rules_say():
    chance = random.Random(0)
    pieces = ["mill", "Über", ".", "...", "!", "{", "[2]", "[edit]", "Java", "script", "Lorem ipsum", "Terms of use"]
    pieces += [" ", " ", " ", " ", "\t", "\u00a0", "\n", "\r\n"]
    for _ in range(3000):
        text = "".join(chance.choices(pieces, k=chance.randrange(60)))
        settings = {edit.name: chance.choice([None, 0, 1, 1]) for edit in C4_EDITS}
        settings |= {
            "c4:fewest-line-words": chance.choice([None, 1, 2.5, 3]),
            "c4:longest-word": chance.choice([0, 14]),
        }
        result = cleaned(text, settings)
        assert (result.text, result.measures[:2]) == plain(text, settings)
        assert (result.changes == 0) == (result.text == text)
