"""Whole jobs that curate: their account, their id, and what they reuse."""

import json
import random
import shutil

import pytest

import tokenmill
from formats.dataset import Dataset, Snapshot
from formats.dataset.uncurated import open_uncurated
from formats.hashes import hash_bytes
from pipelines.curate.batch import Verdicts
from tests.support.commands import pack_arguments, runner, spawn
from tests.support.commands import tokenmill as command
from tests.support.curation import curate, made_up, mixed_corpus, reasons_of, texts_of, twins_of
from tests.support.files import ROOT, SAMPLE, STORIES, TOKENIZER, put, stories
from tests.support.look_alikes import LANGUAGES, prose
from tests.support.sentence_pieces import LIKE_T5, trained_model
from tests.support.without_beam import pack

GOLDEN = ROOT / "tests/golden/dataset"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return mixed_corpus(tmp_path_factory.mktemp("mixed"))


def test_every_line_has_one_fate_and_the_fates_add_up(mixed):
    records, fates = mixed.result["records"], []
    drops = {
        (drop["file"], drop["line"]): drop
        for drop in map(json.loads, command("drops", mixed.data, "--json").ok.out.splitlines())
    }
    for path in sorted(mixed.source.iterdir()):
        for line, record in enumerate(path.read_text().splitlines(), 1):
            told = tokenmill.why(mixed.data, f"{path}:{line}")
            fates.append(told.fate)
            if told.fate == "kept":
                data = tokenmill.open_dataset(mixed.data, told.split)
                assert data.decode(data[told.document][:-1]) == json.loads(record)["text"]
            assert (told.fate == "dropped") == ((path.name, line) in drops)
            assert drops.get((path.name, line), {}).items() <= told.as_dict().items()
    assert {fate: fates.count(fate) for fate in set(fates)} | {
        "read": len(fates),
        "dropped_by": records["dropped_by"],
    } == records
    kinds = ["where", "sample", "length", "repetition", "contaminated", "exact-duplicate", "near-duplicate"]
    assert list(dict.fromkeys(reason.partition(":")[0] for reason in records["dropped_by"])) == kinds
    assert command("verify", mixed.data).ok


def test_the_sources_table_counts_what_stayed(mixed):
    splits = [tokenmill.open_dataset(mixed.data, split) for split in ("train", "val")]
    for source in tokenmill.inspect(mixed.data).sources:
        its = [
            data[number] for data in splits for number in range(len(data)) if data.origin(number).file == source.name
        ]
        assert (source.documents, source.tokens) == (len(its), sum(map(len, its)))


@pytest.mark.parametrize(
    "flags", [("--task-size", "3kB", "--workers", 1), ("--task-size", "17kB", "--workers", 3), ("--task-size", "1GB")]
)
def test_the_id_is_the_same_at_any_task_size_and_worker_count(mixed, tmp_path, flags):
    assert pack(mixed.source, tmp_path, *mixed.flags, *flags).json["id"] == mixed.result["id"]


def test_pack_and_then_curate_gives_the_id_of_both_in_one(mixed, tmp_path):
    assert pack(mixed.source, tmp_path / "packed", *mixed.pack_flags).ok
    before = sorted((tmp_path / "packed").rglob("*"))
    assert curate(tmp_path / "packed", tmp_path / "out", *mixed.curation_flags).json["id"] == mixed.result["id"]
    assert sorted((tmp_path / "packed").rglob("*")) == before
    shutil.rmtree(tmp_path / "packed")
    assert command("verify", tmp_path / "out").ok


@pytest.mark.parametrize("new", ["0-first.jsonl", "z-last.jsonl"])
def test_an_append_gives_a_fresh_jobs_id_and_signs_only_what_is_new(mixed, tmp_path, new):
    source = shutil.copytree(mixed.source, tmp_path / "in")
    flags = (*mixed.flags, "--task-size", "20kB")
    first = pack(source, tmp_path / "out", *flags).json
    put(
        source / new,
        [{"text": text, "score": 5} for text in [*texts_of(mixed.data)[:10], *map(made_up, range(900, 920))]],
    )
    appended, fresh = (pack(source, tmp_path / name, *flags).json for name in ("out", "fresh"))
    assert appended["id"] == fresh["id"] != first["id"]
    assert appended["signatures"] == {
        "run": fresh["signatures"]["run"] - first["signatures"]["run"],
        "reused": first["signatures"]["run"],
    }
    assert appended["tasks"]["run"] < fresh["tasks"]["run"] / 2


def test_a_second_threshold_tokenizes_and_signs_nothing(story_data, tmp_path):
    first = curate(story_data, tmp_path, "--dedup", "near", "--min-tokens", 60).json
    curate(story_data, tmp_path, "--dedup", "near", "--min-tokens", 70).refused("min_tokens  60     70", "--overwrite")
    second = curate(story_data, tmp_path, "--dedup", "near", "--min-tokens", 70, "--overwrite").json
    assert second["signatures"] == {"run": 0, "reused": first["signatures"]["run"]}
    assert second["documents"] < first["documents"] == tokenmill.inspect(f"{tmp_path}#{first['id']}").documents


def test_curating_again_keeps_the_earlier_drops(mixed, tmp_path):
    again = tokenmill.curate(mixed.data, output=tmp_path, sample=0.5, dedup="near")
    assert again.signatures.run == 0
    assert again.records.read == mixed.result["records"]["read"]
    earlier, later = (list(tokenmill.drops(url)) for url in (mixed.data, tmp_path))
    assert [drop for drop in later if drop in earlier] == earlier
    assert len(later) - len(earlier) == mixed.result["documents"] - again.documents > 0


@pytest.mark.parametrize("name", ["chat_data", "pair_data"])
def test_chats_and_pairs_keep_their_masks(request, tmp_path, name):
    def by_origin(url):
        data = tokenmill.open_dataset(url)
        documents = {data.origin(number): data.document(number) for number in range(len(data))}
        return {
            origin: (one.tokens.tolist(), one.targets.tolist(), one.prefix.tolist())
            for origin, one in documents.items()
        }

    source = request.getfixturevalue(name)
    assert curate(source, tmp_path, "--sample", 0.6, "--dedup", "near").ok
    before, after = by_origin(source), by_origin(tmp_path)
    assert 10 < len(after) < len(before)
    assert after.items() <= before.items()


def test_unknown_tokens_are_those_of_what_stayed(tmp_path):
    texts = ["the ☃ cat ☂", "the ☃ cat ☂", "a dog ☃"]
    like_t5 = put(tmp_path / "t5.model", trained_model(**LIKE_T5))
    found = pack(put(tmp_path / "in.jsonl", texts), tmp_path / "out", "--dedup", "exact", tokenizer=like_t5).json
    plain = pack(put(tmp_path / "left.jsonl", texts[1:]), tmp_path / "plain", tokenizer=like_t5).json
    assert found["unknown_tokens"] == plain["unknown_tokens"] > 0


def test_tokens_without_a_tokenizer_allow_what_needs_no_text(tmp_path):
    source = put(tmp_path / "in.jsonl", [{"input_ids": ids} for ids in ([1, 2, 0], [3, 0], [1, 2, 0])])
    tokenmill.import_(source, output=tmp_path / "bare", vocab_size=10, eos_id=0)
    curate(tmp_path / "bare", tmp_path / "out", "--dedup", "near").refused("without its tokenizer", "--dedup exact")
    assert curate(tmp_path / "bare", tmp_path / "out", "--dedup", "exact").json["documents"] == 2
    assert "in.jsonl:1" in command("why", tmp_path / "out", "in.jsonl:3").ok.out
    tokenmill.import_(source, output=tmp_path / "known", tokenizer=TOKENIZER)
    assert curate(tmp_path / "known", tmp_path / "near", "--dedup", "near").json["documents"] == 2


def test_a_dataset_of_the_release_is_curated(tmp_path):
    golden = tokenmill.inspect(GOLDEN)
    found = tokenmill.curate(GOLDEN, output=tmp_path, sample=0.6)
    assert found.records.kept + found.records.dropped == golden.records.kept > found.records.kept
    assert tokenmill.verify(tmp_path).id == found.id


def test_the_golden_curated_dataset_explains_its_drops_and_serves_against(tmp_path):
    golden, flags = ROOT / "tests/golden/curated", ("--dedup", "near", "--min-tokens", 20)
    sources = [STORIES.read_text().splitlines()[:6], (SAMPLE / "syndicated.jsonl").read_text().splitlines()]
    source = put(tmp_path / "in.jsonl", [*(json.loads(line) for lines in sources for line in lines), "The end."])
    assert pack(source, tmp_path / "out", *flags).json["records"] == tokenmill.inspect(golden).as_dict()["records"]
    assert twins_of(tmp_path / "out") == twins_of(golden) == {7: 1, 8: 3, 9: 4}
    assert (tokenmill.verify(golden).id, reasons_of(golden)[10]) == (tokenmill.inspect(golden).id, "length")
    copies = put(tmp_path / "copies.jsonl", [*stories(7), stories(1)[0].upper()])
    found = pack(copies, tmp_path / "against", *flags, "--against", golden).json
    assert found["dropped_by"] == {"exact-duplicate": 6, "near-duplicate": 1}
    assert found["signatures"]["reused"] == 0  # Its own are of an earlier definition.


def test_the_golden_signatures_are_reused_and_the_golden_note_leads_to_what_was_curated(tmp_path):
    golden = ROOT / "tests/golden/deduplicated"
    copies = put(tmp_path / "copies.jsonl", [stories(1)[0].upper(), stories(7)[6]])
    found = pack(copies, tmp_path / "out", "--dedup", "near", "--against", golden).json
    assert (found["dropped_by"], found["signatures"]["reused"]) == ({"near-duplicate": 1}, 1)
    uncurated = Dataset(open_uncurated(Snapshot.open(golden)), "train")
    assert (
        uncurated.decode(uncurated[6][:-1])
        == json.loads((SAMPLE / "syndicated.jsonl").read_text().split("\n")[0])["text"]
    )


def test_the_golden_published_copy_has_the_documents_and_the_drops_of_its_original():
    original, copy = (ROOT / "tests/golden" / name for name in ("deduplicated", "published"))
    assert tokenmill.verify(copy).documents == 6
    assert twins_of(copy) == twins_of(original) == {7: 1, 8: 3, 9: 4}
    assert tokenmill.open_dataset(copy).columns() == tokenmill.open_dataset(original).columns()


def test_a_signatures_definition_changes_only_with_its_suffix(tmp_path):
    texts = [prose(language, random.Random(0), 20) + " x <= 2 - y" for language in LANGUAGES.values()]
    assert pack(put(tmp_path / "in.jsonl", texts), tmp_path / "out", "--dedup", "near").ok
    (stored,) = (tmp_path / "out").glob("signatures/*")
    assert (stored.suffix, hash_bytes(stored.read_bytes())) == (".near2", "56a058dc93025b82d3eeb5a3a16c507f")


def test_stored_verdicts_name_their_reasons():
    stored = [Verdicts.on([0, 2], "length").encode(), Verdicts.on([1], "a later reason").encode()]
    rows, reasons, _ = Verdicts.joined(list(map(Verdicts.decode, stored)))
    assert [reasons[code] for code in rows["reason"]] == ["length", "a later reason", "length"]


def test_each_sample_of_a_sample_takes_its_share(story_data, tmp_path):
    source = story_data
    for name in "abc":
        before = tokenmill.inspect(source).documents
        assert 0.4 < curate(source, tmp_path / name, "--sample", 0.5).json["documents"] / before < 0.6
        source = tmp_path / name


def test_a_sample_of_all_keeps_all(story_data, tmp_path):
    assert (
        curate(story_data, tmp_path, "--sample", 1).json["records"]
        == tokenmill.inspect(story_data).as_dict()["records"]
    )


def test_most_gone_is_said_and_all_gone_commits_nothing(story_data, tmp_path):
    assert "Most of the input goes" not in curate(story_data, tmp_path / "some", "--sample", 0.7).ok.err
    assert "Most of the input goes: " in curate(story_data, tmp_path / "few", "--sample", 0.2).ok.err
    curate(story_data, tmp_path / "none", "--min-tokens", 9999).refused("1,000 of 1,000", "length 1,000")
    pack(STORIES, tmp_path / "none", "--where", "text == x").refused("1,000 of 1,000", "where 1,000")
    assert not (tmp_path / "none/manifest.json").exists()


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ((), "No setting says what to drop"),
        (("--sample", 0), "leaves nothing"),
        (("--min-tokens", 9, "--max-tokens", 3), "is over"),
    ],
)
def test_settings_that_cannot_be_meant_are_refused(story_data, tmp_path, flags, told):
    curate(story_data, tmp_path, *flags).refused(told)


def test_the_runner_trains_on_it(mixed, tmp_path):
    flags = ("--steps", 2, "--seq-len", 32, "--batch-size", 2, "--device", "cpu")
    assert runner("train", mixed.data, "--output", tmp_path, *flags).ok


def test_a_plain_pack_has_no_new_key_and_does_not_import_numba(tmp_path):
    source = put(tmp_path / "in.jsonl", stories(5))
    result = spawn("tokenmill", *pack_arguments(source, tmp_path / "out"), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "apache_beam" in result.ok.err
    assert "numba" not in result.err
    assert "drop" not in result.out + (tmp_path / "out/manifest.json").read_text().replace(str(tmp_path), "")
