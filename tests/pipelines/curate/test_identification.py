import base64
import io
import random
import struct
import subprocess
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import fasttext
import numpy as np
import pytest
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from pipelines.curate.languages import naive_bayes
from pipelines.curate.languages.codes import language_code
from pipelines.curate.languages.identifier import Identifier
from schemas.errors import SettingsError

SENTENCES = {
    "en": "The miller opened the gate early in the morning, and the water began to turn the old wooden wheel. ",
    "de": "Der Müller öffnete früh am Morgen das Tor, und das Wasser begann, das alte hölzerne Rad zu drehen. ",
    "fr": "Le meunier a ouvert la vanne tôt le matin, et l'eau a commencé à faire tourner la vieille roue en bois. ",
    "es": "El molinero abrió la compuerta muy temprano, y el agua empezó a mover la vieja rueda de madera. ",
    "ru": "Рано утром мельник открыл ворота, и вода начала вращать старое деревянное колесо. ",
    "sr": "Рано ујутру воденичар је отворио капију, и вода је почела да окреће стари дрвени точак. ",
    "ja": "粉屋は朝早く水門を開け、水が古い木の水車を回し始めました。",
    "zh": "磨坊主一大早就打开了水闸，河水开始推动那个古老的木轮。",
    "yue": "佢哋今朝好早就開咗個水閘，啲水而家喺度推緊嗰個舊木輪。",
    "ar": "فتح الطحان البوابة في الصباح الباكر، وبدأ الماء يدير العجلة الخشبية القديمة. ",
    "hi": "चक्की वाले ने सुबह जल्दी फाटक खोला और पानी लकड़ी के पुराने पहिये को घुमाने लगा। ",
}
NO_LETTERS = ["", " \n", "12 345.6 - 7", "\ud800", "😀" * 500]


@pytest.fixture(scope="module")
def bundled():
    return Identifier()


@pytest.mark.parametrize(
    ("code", "names"),
    {
        "en": "en EN eng en-US en_GB __label__en eng_Latn",
        "de": "deu ger deu_Latn __label__deu_Latn de-CH-1996",
        "zh": "cmn_Hani zho zh-TW zh-Hant-TW zh-cmn",
        "ar": "arb_Arab ara",
        "fa": "fas pes",
        "no": "nob nb no nb-NO nor",
        "nn": "nno",
        "tl": "fil tl tgl",
        "he": "iw heb",
        "ms": "zsm msa",
        "id": "ind in",
        "sq": "als_Latn sqi",
        "sh": "sh hbs",
        "bho": "bh bho_Deva",
        "yue": "yue zh-yue",
        "arz": "arz_Arab",
        "tok": "tok_Latn",
        None: "jp english und zxx_Latn qaa en,de not_spam en-xyz e __label__",
    }.items(),
)
def test_every_spelling_of_a_language_has_one_code(code, names):
    assert {name: language_code(name) for name in names.split()} == dict.fromkeys(names.split(), code)


def test_codes_need_no_heavy_import():
    check = "import sys, pipelines.curate.languages.codes; assert not {'numpy', 'langcodes'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("repeats", [1, 5, 100])
def test_plain_text_is_identified_with_a_high_score(bundled, repeats):
    codes, scores = bundled.identify([sentence * repeats for sentence in SENTENCES.values()])
    assert codes == list(SENTENCES)
    assert all(0.65 < score <= 1 and score == round(score, 4) for score in scores)
    assert all(language_code(code) == code for code in bundled.languages)


def test_capitals_and_split_accents_change_nothing(bundled):
    text = SENTENCES["fr"].lower()
    assert len(set(zip(*bundled.identify([text, text.upper(), unicodedata.normalize("NFD", text)]), strict=True))) == 1


def test_short_texts_get_the_language_that_the_library_gives(bundled):
    library, rng = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True), random.Random(0)
    words = [sentence.split() for sentence in SENTENCES.values() if " " in sentence]
    texts = [" ".join(rng.choices(rng.choice(words), k=rng.randint(4, 14))) for _ in range(500)]
    pairs = [
        (code, language_code(label))
        for code, (label, chance) in zip(bundled.identify(texts)[0], map(library.classify, texts), strict=True)
        if chance > 0.7
    ]
    assert len(pairs) > 300
    assert [pair for pair in pairs if pair[0] != pair[1]] == []
    assert bundled.languages == {language_code(label) for label in library.labels} - {None}


def test_the_score_is_about_the_share_of_the_text_in_the_language(bundled):
    texts = [SENTENCES["en"] * english + SENTENCES["de"] * (100 - english) for english in (12, 40, 75)]
    codes, scores = bundled.identify(texts)
    assert codes == ["de", "de", "en"]
    assert scores == pytest.approx([0.88, 0.6, 0.75], abs=0.08)


def test_what_is_in_no_one_language_scores_low(bundled):
    rng = random.Random(0)
    texts = [
        base64.b64encode(rng.randbytes(3000)).decode(),
        rng.randbytes(3000).hex(),
        "".join(rng.choices("abcdefghijklmnopqrstuvwxyz    ", k=3000)),
        SENTENCES["ru"].encode().decode("latin-1") * 20,
        "for (i = 0; i < n; i++) { buf[i] = (x >> 8) & 0xff; x = f(x, k[i]); }\n" * 50,
        "".join(sentence * 10 for sentence in SENTENCES.values()),
    ]
    assert max(bundled.identify(texts)[1]) < 0.3
    assert bundled.identify(NO_LETTERS) == (["und"] * 5, [0.0] * 5)
    assert bundled.identify([]) == ([], [])


def test_a_result_depends_on_neither_the_batch_nor_other_threads(bundled):
    rng, parts = random.Random(1), [*SENTENCES.values(), *NO_LETTERS, "a" * 400, "\0"]
    texts = ["".join(rng.choices(parts, k=rng.randint(1, 20)))[: rng.randint(1, 2000)] for _ in range(300)]
    together = list(zip(*bundled.identify(texts), strict=True))
    with ThreadPoolExecutor(4) as pool:
        assert [(codes[0], scores[0]) for codes, scores in pool.map(lambda t: bundled.identify([t]), texts)] == together
    assert all(0 <= score <= 1 for _, score in together)


def test_the_unpacked_model_is_kept_and_made_again_if_it_is_damaged(tmp_path, monkeypatch):
    content, unpackings = io.BytesIO(), []
    np.save(content, np.arange(8))
    monkeypatch.setattr(naive_bayes, "_unpacked", lambda packed: unpackings.append(packed) or content.getvalue())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def count_after_loading():
        assert [array.tolist() for array in naive_bayes._stored_tables("name", b"")] == [list(range(8))]
        return len(unpackings)

    assert [count_after_loading(), count_after_loading()] == [1, 1]
    (path,) = tmp_path.glob("*/*")
    for count, damaged in enumerate([b"", path.read_bytes()[:-40], path.read_bytes().replace(b"\7", b"\6")], 2):
        path.write_bytes(damaged)
        assert [count_after_loading(), count_after_loading()] == [count, count]
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # No folder can be made there.
    assert count_after_loading() == 5


def trained(folder, examples, **options):
    lines = [f"__label__{label} {text}\n" for label, text in examples.items()]
    (folder / "lines").write_text("".join(lines * 30))
    # fastText gives each of ten threads a tenth of the weights to initialize, and with fewer leaves the rest unset.
    settings = {"dim": 8, "minn": 2, "maxn": 3, "bucket": 500, "epoch": 20, "lr": 1.0, "thread": 11, "verbose": 0}
    return fasttext.train_supervised(str(folder / "lines"), **settings | options)


def content_of(model, folder):
    model.save_model(str(folder / "model"))
    return (folder / "model").read_bytes()


LABELS = {"eng_Latn": "en", "deu_Latn": "de", "rus_Cyrl": "ru", "cmn_Hani": "zh"}


@pytest.fixture(scope="module", params=["bin", "ftz"])
def classifier(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    examples = {label: SENTENCES[code] for label, code in LABELS.items()} | {"zxx_Zzzz": "qq zz xq zx"}
    model = trained(folder, examples, loss="softmax" if request.param == "bin" else "hs")
    if request.param == "ftz":
        model.quantize(cutoff=300, qnorm=True, dsub=3)
    return model, content_of(model, folder)


def test_a_fasttext_model_gives_its_own_scores_under_our_codes(classifier, bundled, capfd):
    model, content = classifier
    identifier, texts = Identifier(content), [SENTENCES[code] for code in LABELS.values()]
    codes, scores = identifier.identify(texts)
    assert codes == list(LABELS.values())
    assert scores == pytest.approx([model.predict(text)[1][0] for text in texts], abs=1e-4)
    assert identifier.languages == set(codes)
    assert identifier.identify([*NO_LETTERS, "qq zz xq zx"]) == (["und"] * 6, [0.0] * 6)
    assert identifier.identify(["Home </s> \udc00\n" + SENTENCES["en"] * 9 + SENTENCES["de"] * 90])[0] == ["de"]
    assert Identifier(content).version == identifier.version != bundled.version
    assert capfd.readouterr() == ("", "")


def test_labels_of_one_language_add_up_and_wikipedias_als_is_alemannic(tmp_path):
    examples = {"srp_Cyrl": "da da", "srp_Latn": "da da", "als": "isch gsi", "sq": "dhe një"}
    identifier = Identifier(content_of(trained(tmp_path, examples), tmp_path))
    codes, scores = identifier.identify(["da da", "isch gsi", "dhe një"])
    assert codes == ["sr", "gsw", "sq"]
    assert scores[0] > 0.9


def test_a_file_that_is_cut_short_is_refused(classifier):
    _, content = classifier
    for size in [*range(1, 120), *range(120, len(content), 97), len(content) - 1]:
        with pytest.raises(SettingsError, match="is (cut short|no fastText model).*Give a whole"):
            Identifier(content[:size])


def test_a_file_with_any_number_changed_is_refused_or_works(classifier):
    (_, content), rng, refused = classifier, random.Random(0), 0
    for place in [*range(0, 92, 4), *rng.sample(range(92, len(content) - 4), 40)]:
        for number in (-1, 0, 2**31 - 1):
            try:
                identifier = Identifier(content[:place] + struct.pack("<i", number) + content[place + 4 :])
                assert 0 <= identifier.identify([SENTENCES["de"]])[1][0] <= 1
            except SettingsError:
                refused += 1
    assert refused > 30


def test_other_files_are_refused_with_their_cause(tmp_path):
    with pytest.raises(SettingsError, match="is no fastText model"):
        Identifier(b"version https://git-lfs.github.com/spec/v1\n")
    for labels in (["hq", "low"], ["pos", "neg"]):
        content = content_of(trained(tmp_path, dict.fromkeys(labels, "a b")), tmp_path)
        with pytest.raises(SettingsError, match="labels that are no languages"):
            Identifier(content)
    with pytest.raises(SettingsError, match="word vectors"):
        Identifier(content[:36] + struct.pack("<i", 2) + content[40:])
