"""tiktoken's encodings against tiktoken itself. No test fetches one: a ranks file or tiktoken's cache stands in."""

import base64
import hashlib
import json
import random
from pathlib import Path

import pytest
import tiktoken
from tiktoken_ext import openai_public

from formats.tokenizer.resolve import resolve_tokenizer
from formats.tokenizer.tiktoken import PATTERNS, PUBLISHED
from schemas.errors import TokenizerError
from tests.support.commands import pack, pack_arguments, spawn
from tests.support.files import TOKENIZER, documents_of, put, stories
from tokenmill import open_dataset

FRAGMENTS = [
    *["the", "The", "THE", "otter", "camelCase", "'s", "'S", "'LL", "9", "007", "123456", "½"],
    *["é", "ß", "Привет", "你好", "हिन्दी", "😀", "...", "//", "<|endoftext|>"],
    *" \t\n\r\x0b\x1c\x85\xa0\u2028\u3000\x00",
    "   ",
    "\n\n",
]
R50K_URL = "https://openaipublic.blob.core.windows.net/encodings/r50k_base.tiktoken"
NO_NETWORK = {"https_proxy": "http://127.0.0.1:9", "HTTPS_PROXY": "http://127.0.0.1:9", "no_proxy": "", "NO_PROXY": ""}


def ranks_of(tokenizer_json):
    """The ranks of a byte-level BPE, without its special tokens."""
    spec = json.loads(Path(tokenizer_json).read_text())
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    byte_of = {chr(byte): byte for byte in visible} | {chr(256 + at): byte for at, byte in enumerate(hidden)}
    special = {entry["content"] for entry in spec["added_tokens"]}
    tokens = sorted(spec["model"]["vocab"].keys() - special, key=spec["model"]["vocab"].get)
    return {bytes(map(byte_of.get, token)): rank for rank, token in enumerate(tokens)}


def ranks_file(ranks):
    return b"".join(base64.b64encode(token) + b" %d\n" % rank for token, rank in ranks.items())


def texts(count=2000):
    rng = random.Random(0)
    return [*stories(30), *("".join(rng.choices(FRAGMENTS, k=rng.randint(1, 12))) for _ in range(count))]


def differing(tokenizer, ranks, pattern, samples):
    oracle = tiktoken.Encoding("oracle", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    found = tokenizer.engine.encode(samples)
    return [text for text, ids in zip(samples, found, strict=True) if ids.tolist() != oracle.encode_ordinary(text)]


@pytest.fixture
def definitions(monkeypatch):
    """tiktoken's definition of an encoding, with the hash of its file in place of the ranks."""
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda url, expected_hash: expected_hash)
    return lambda name: openai_public.ENCODING_CONSTRUCTORS[name]()


@pytest.mark.parametrize("name", ["r50k_base", "p50k_base", "cl100k_base", "o200k_base"])
def test_the_published_files_get_tiktokens_pattern_and_special_tokens(definitions, name):
    theirs = definitions(name)
    ours = PUBLISHED[theirs["mergeable_ranks"]]
    assert (PATTERNS[ours.pattern], ours.specials) == (theirs["pat_str"], theirs["special_tokens"])


@pytest.mark.parametrize("name", PATTERNS)
def test_each_pattern_gives_tiktokens_ids_even_with_tokens_that_cross_its_cuts(tmp_path, name):
    ranks = ranks_of(TOKENIZER)
    for token in (b"\n ", b" \n", b"\n\n", b"12", b"34", b"1234", b"lC", b"'S", b"./", b"\n/", b"unreachable"):
        ranks.setdefault(token, len(ranks))
    tokenizer = resolve_tokenizer(str(put(tmp_path / "a.tiktoken", ranks_file(ranks))), split_pattern=name)
    assert differing(tokenizer, ranks, PATTERNS[name], [*texts(), "unreachable"]) == []


@pytest.mark.parametrize("seed", range(5))
def test_ranks_in_any_order_give_tiktokens_ids(tmp_path, seed):
    rng = random.Random(seed)
    words = sorted({"".join(rng.choices("abc", k=rng.randint(2, 5))).encode() for _ in range(90)})
    tokens = [*(bytes([byte]) for byte in range(256)), *rng.sample(words, len(words))]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    tokenizer = resolve_tokenizer(str(put(tmp_path / "a.tiktoken", ranks_file(ranks))), split_pattern=r"\S+|\s+")
    samples = ["".join(rng.choices("abc", k=rng.randint(1, 20))) for _ in range(1000)]
    assert differing(tokenizer, ranks, r"\S+|\s+", samples) == []


def test_an_encodings_name_gives_tiktokens_ids_and_special_token(monkeypatch):
    ranks, pattern = ranks_of(TOKENIZER), PATTERNS["cl100k_base"]
    specials = {"<|endoftext|>": len(ranks)}
    encoding = tiktoken.Encoding("cl100k_base", pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials)
    monkeypatch.setattr(tiktoken, "get_encoding", {"cl100k_base": encoding}.get)
    tokenizer = resolve_tokenizer("cl100k_base")
    assert (differing(tokenizer, ranks, pattern, texts(100)), tokenizer.info.eos_id) == ([], len(ranks))


@pytest.mark.slow
@pytest.mark.hub
def test_gpt2s_ranks_pack_as_a_file_and_by_name_and_decode_without_either(hub, tmp_path):
    ranks, samples = ranks_of(hub("openai-community/gpt2")), texts(300)
    oracle = tiktoken.Encoding("gpt2", pat_str=openai_public.r50k_pat_str, mergeable_ranks=ranks, special_tokens={})
    source = put(tmp_path / "in.jsonl", samples)
    file = put(tmp_path / "gpt2.tiktoken", ranks_file(ranks).replace(b"\n", b"\r\n"))
    by_file = pack(source, tmp_path / "file", tokenizer=file).ok
    assert "ranks file" not in by_file.err
    assert documents_of(tmp_path / "file") == [[*oracle.encode_ordinary(text), 50256] for text in samples]

    put(tmp_path / "cache" / hashlib.sha1(R50K_URL.encode()).hexdigest(), ranks_file(ranks))
    environment = NO_NETWORK | {"TIKTOKEN_CACHE_DIR": str(tmp_path / "cache")}
    by_name = spawn("tokenmill", *pack_arguments(source, tmp_path / "name", tokenizer="r50k_base"), env=environment)
    assert by_name.json["id"] == by_file.json["id"]

    file.unlink()
    data = open_dataset(tmp_path / "file")
    assert [data.decode(ids[:-1]) for ids in data] == samples


def test_a_name_that_cannot_be_fetched_is_explained(tmp_path):
    arguments = pack_arguments(put(tmp_path / "in.jsonl", ["a"]), tmp_path / "out", tokenizer="cl100k_base")
    result = spawn("tokenmill", *arguments, env=NO_NETWORK | {"TIKTOKEN_CACHE_DIR": str(tmp_path / "cache")})
    result.refused("cannot fetch the encoding cl100k_base", "TIKTOKEN_CACHE_DIR", "FILE.tiktoken")


@pytest.mark.parametrize(
    ("tokens", "name"), [([], "r50k_base"), ([b".\n", b"lC"], "cl100k_base"), ([b".\n", b"n't"], "o200k_base")]
)
def test_an_unknown_file_is_refused_with_the_pattern_that_fits(tmp_path, tokens, name):
    known = [*(bytes([byte]) for byte in range(256)), b" a", *tokens]
    path, warnings = put(tmp_path / "tokenizer.model", ranks_file({t: at for at, t in enumerate(known)})), []
    with pytest.raises(TokenizerError, match=f"--split-pattern.*pattern of {name}"):
        resolve_tokenizer(str(tmp_path))
    assert resolve_tokenizer(str(tmp_path), split_pattern=name, warn=warnings.append).info.eos_id == len(known)
    assert f"<|endoftext|> gets the next id, {len(known)}" in warnings[0]
    own = resolve_tokenizer(str(path), add_tokens=["<b>", "<e>"], eos="<e>", split_pattern=name, warn=pytest.fail)
    assert own.info.eos_id == len(known) + 1


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data + b"QUJD\n", "line 257: it is not a token"),
        (lambda data: data + b"QUJD 7\n", "line 257: its token or its rank is there twice"),
        (lambda data: data[: data.index(b" 99\n") + 4], "no token for byte 0x64"),
    ],
)
def test_a_damaged_ranks_file_is_refused(tmp_path, damage, cause):
    path = put(tmp_path / "a.tiktoken", damage(ranks_file({bytes([byte]): byte for byte in range(256)})))
    with pytest.raises(TokenizerError, match=cause):
        resolve_tokenizer(str(path))


def test_a_file_that_no_known_pattern_fits_is_refused_until_it_is_given_its_own(tmp_path):
    known = [*(bytes([byte]) for byte in range(256)), b" a", b"b a", b"c a", b"d a"]
    path = put(tmp_path / "phrases.tiktoken", ranks_file({token: rank for rank, token in enumerate(known)}))
    with pytest.raises(TokenizerError, match="does not say how text is split.*--split-pattern"):
        resolve_tokenizer(str(path))
    assert resolve_tokenizer(str(path), split_pattern=r"[^\n]+|\n").encode("b a").tolist() == [257]


def test_a_pattern_is_refused_for_a_tokenizer_that_has_its_own():
    with pytest.raises(TokenizerError, match="--split-pattern is for"):
        resolve_tokenizer(str(TOKENIZER), split_pattern="o200k_base")
