"""Spelling beside each tokenizer's own decoder, and words beside a plain loop."""

import unicodedata

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from formats.documents import Documents
from formats.tokenizer.resolve import resolve_tokenizer
from pipelines.curate.text.texts import Speller, Texts
from pipelines.curate.text.words import WordReader, words_of
from schemas.errors import DamagedError
from tests.support.curation import reference_words
from tests.support.files import SENTENCEPIECE, TOKENIZER, stories

HARD = ["  two  spaces\n\ttab\r\n", "naïve Straße Привет 你好 😀", "a<|endoftext|>b", "=" * 300 + " " * 70 + "x"]


def spelled(tokenizer, texts):
    documents = Documents.of(list(map(tokenizer.encode, texts)), bos=tokenizer.info.bos_id, eos=tokenizer.info.eos_id)
    return strings(Speller(tokenizer).spell(documents))


def strings(texts):
    return [texts.data[start:stop].tobytes().decode() for start, stop in zip(texts.starts, texts.stops, strict=True)]


def hashes(text):
    return words_of(Texts.of([text])).hashes.tolist()


def assert_same_words(speller, documents):
    for direct, by_text in zip(WordReader(speller).words(documents), words_of(speller.spell(documents)), strict=True):
        assert direct.tolist() == by_text.tolist()


@pytest.fixture(scope="module")
def speller():
    return Speller(resolve_tokenizer(str(TOKENIZER), warn=print))


def test_a_byte_level_tokenizer_spells_the_text_itself():
    assert spelled(resolve_tokenizer(str(TOKENIZER), warn=print), HARD + stories(50)) == HARD + stories(50)


def test_sentencepiece_spells_what_its_decoder_gives():
    tokenizer = resolve_tokenizer(str(SENTENCEPIECE), warn=print)
    assert spelled(tokenizer, stories(50)) == [tokenizer.decode(tokenizer.encode(text)) for text in stories(50)]


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    ("repository", "is_lossless"),
    [
        ("openai-community/gpt2", True),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", True),
        ("google-t5/t5-small", False),
        ("FacebookAI/xlm-roberta-base", False),
        ("sentence-transformers/all-MiniLM-L6-v2", False),
    ],
)
def test_real_tokenizers_spell_the_same_words(hub, repository, is_lossless):
    tokenizer = resolve_tokenizer(hub(repository), needs_eos=False, warn=print)
    texts = [*stories(20), "Unbelievably, tokenization (of 12,345 words) isn't hard.\nIs it?"]
    assert list(map(reference_words, spelled(tokenizer, texts))) == list(map(reference_words, texts))
    assert (spelled(tokenizer, HARD) == HARD) == is_lossless


def test_a_seam_and_an_inner_special_token_part_words():
    tokenizer = resolve_tokenizer(str(TOKENIZER), warn=print)
    one, other = (tokenizer.encode(text) for text in ("France", "Paris"))
    pair = Documents.paired(Documents.of([one]), Documents.of([other], eos=0))
    assert strings(Speller(tokenizer).spell(pair)) == ["France\nParis"]
    assert strings(Speller(tokenizer).spell(Documents.of([np.r_[0, one, 0, other, 0]]))) == ["France\nParis"]


def test_an_id_beyond_the_vocabulary_is_refused_before_a_loop_reads_it():
    with pytest.raises(DamagedError, match="beyond its vocabulary"):
        Speller(resolve_tokenizer(str(TOKENIZER), warn=print)).spell(Documents.of([np.array([5, 10**6])]))


LETTERS = "abAB1\u00e9\u00c9\u00df\u03c2\u03a3\u0301\u0323\u1ec7\u4f60\u304c\ud55c\u0e01\u0e48\uff41\U00020000"


@given(st.lists(st.text(LETTERS + "_ .\n-+*/<=>()\U0001f600", max_size=40), max_size=6))
def test_words_are_equal_where_the_references_are(texts):
    words = words_of(Texts.of(texts))
    expected = [reference_words(text) for text in texts]
    assert np.diff(words.edges).tolist() == list(map(len, expected))
    flat = [word for text in expected for word in text]
    assert len(set(zip(flat, words.hashes.tolist(), strict=True))) == len(set(flat)) == len(set(words.hashes.tolist()))


@given(st.lists(st.lists(st.integers(0, 1023), min_size=2, max_size=60), min_size=1, max_size=4), st.booleans())
def test_words_from_any_ids_are_those_of_their_text(speller, runs, has_prefix):
    documents = Documents.of([np.array(run) % len(speller.token_bytes.sizes) for run in runs])
    if has_prefix:
        documents = Documents.paired(documents, documents)
    assert_same_words(speller, documents)


@pytest.mark.hub
def test_so_are_those_of_a_whole_real_vocabulary(hub):
    tokenizer = resolve_tokenizer(hub("HuggingFaceTB/SmolLM2-135M-Instruct"), needs_eos=False)
    ids = np.random.default_rng(0).permutation(tokenizer.info.vocab_size)
    assert_same_words(Speller(tokenizer), Documents.of([ids, *map(tokenizer.encode, HARD)]))


@pytest.mark.parametrize(
    "texts", [[""], ["a"], ["一二三四五六七八九十" * 40], ["a", "一二三四五六七八九十 b+" * 99, "", "c"]]
)
def test_so_are_those_of_tokens_that_have_many_words(tmp_path, texts):
    library = tokenizers.Tokenizer.from_file(str(TOKENIZER))
    library.add_tokens(["一二三四五六七八九十"])
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer = resolve_tokenizer(str(tmp_path / "tokenizer.json"), warn=print)
    assert_same_words(Speller(tokenizer), Documents.of([tokenizer.encode(text) for text in texts]))


def test_case_and_punctuation_do_not_count_and_digits_do():
    assert hashes("Die Straße, ὁδός; route_66") == hashes("DIE STRASSE\nὉΔΌΣ route 66")
    assert hashes("route 66") != hashes("route 67")


@pytest.mark.parametrize(
    "text", ["Tiếng Việt ở đây", "한국어 문장", "がぎぐ ﾊﾟﾝ", "น้ำทำ ນ້ຳ", "क़लम पढ़ो", "ᾠδή ＡＢ１２ ﬁn", "x ≠ y − 2 ＋ z"]
)
def test_each_normal_form_has_the_same_words(text):
    for form in ("NFC", "NFD", "NFKC", "NFKD"):
        assert hashes(unicodedata.normalize(form, text)) == hashes(text)


def test_accents_count():
    assert len({*hashes("ma má mà mả mã mạ")}) == 6


def test_operators_count_and_layout_does_not():
    signs = ["+", "-", "*", "/", "<", "<=", "==", "!=", "×", "÷", "≤", "%", "&&", "||"]
    sums = ["7 ** 3", *(f"{one} {sign} {other}" for one, other in ("ab", "73") for sign in signs)]
    assert len({tuple(hashes(text)) for text in sums}) == len(sums)
    assert hashes("(1+2)*3 = -x") == hashes("( 1 + 2 ) * 3=-x") != hashes("1+(2*3) = -x")
    layouts = [
        "> one well-known\n> fact",
        " * one **well** known\n * fact",
        "- one (well - known)\n+ fact",
        "one well known\n// fact",
    ]
    assert {tuple(hashes(text)) for text in layouts} == {tuple(hashes("one well known fact"))}


@given(st.binary(max_size=30))
def test_bytes_that_are_no_text_cost_no_ascii_word(noise):
    data = np.frombuffer(bytearray(b"one " + noise + b" two"), np.uint8)
    found = words_of(Texts(data, np.array([0]), np.array([len(data)]))).hashes.tolist()
    assert [found[0], found[-1]] == hashes("one two")
