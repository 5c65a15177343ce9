"""Generate examples/sample: stories from a small grammar, copies, chats and pairs of them, and two tokenizers.

Run it with `make sample`. It needs tokenizers 0.23, since 1.0 has no trainers.
"""

import io
import json
import random
import textwrap
from pathlib import Path

import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

FOLDER = Path(__file__).parent.parent / "examples" / "sample"
ANIMALS = ["otter", "heron", "badger", "vole", "wren", "toad", "hare", "marten", "newt", "finch", "stoat", "beetle"]
TEMPERS = ["patient", "stubborn", "sleepy", "curious", "careful", "cheerful", "restless", "shy"]
PLACES = [
    "the mill pond",
    "the old weir",
    "the barley field",
    "the stone bridge",
    "the grain loft",
    "the reed bed",
    "the orchard",
]
THINGS = [
    "a brass key",
    "a sack of flour",
    "a torn map",
    "a wooden cog",
    "a blue lantern",
    "a coil of rope",
    "a copper bell",
]
TIMES = ["At dawn", "One wet morning", "Before the harvest", "Late in autumn", "On market day", "After the storm"]
TROUBLES = [
    "the wheel stopped turning",
    "the river rose",
    "the gate was stuck",
    "the fog came down",
    "the millstone cracked",
]
ENDINGS = ["The wheel turned again.", "They shared the bread.", "Nobody was late for supper.", "The water ran clear."]


def story(rng: random.Random) -> dict[str, str]:
    hero, friend = rng.sample(ANIMALS, 2)
    home, away = rng.sample(PLACES, 2)
    thing = rng.choice(THINGS)
    middle = [
        f"The {hero} counted {rng.randint(2, 99)} steps to {away}.",
        f'"Bring {thing}," said the {friend}.',
        f"The {friend} was {rng.choice(TEMPERS)}, so they went slowly.",
        f"They looked behind {rng.choice(PLACES)} and found {rng.choice(THINGS)}.",
        f'"Is it far?" asked the {hero}.',
    ]
    sentences = [
        f"The {rng.choice(TEMPERS)} {hero} lived by {home}.",
        f"{rng.choice(TIMES)} {rng.choice(TROUBLES)}, and the {hero} went to ask the {friend} for help.",
        *rng.sample(middle, rng.randint(0, 5)),
        f"Together they carried {thing} back to {home}.",
        rng.choice(ENDINGS),
    ]
    return {"text": " ".join(sentences), "hero": hero, "home": home}


def write_lines(name: str, records: list[dict[str, object]]) -> None:
    (FOLDER / name).write_text("".join(json.dumps(record) + "\n" for record in records))


def main() -> None:
    rng = random.Random(0)
    stories = [story(rng) for _ in range(1000)]
    texts = [story["text"] for story in stories]
    asked = [
        (f"{story['text'].split('. ')[0]}. Where did the {story['hero']} live?", f"By {story['home']}.")
        for story in stories[:200]
    ]
    write_lines("stories.jsonl", [{"text": text} for text in texts])
    copies = [texts[0], textwrap.fill(texts[2].upper(), 40), f"{texts[3]} Share this story!"]
    write_lines("syndicated.jsonl", [{"text": text} for text in copies])
    hosts = ("acme.example", "www.acme.example", "notacme.example", "tales.example", "library.example")
    pages = [
        {
            "text": text,
            "url": f"https://{hosts[number % 5]}/{number}",
            "license": ("cc-by", "cc0", None)[number % 3],
            "score": number * 7 % 50 / 10,
        }
        for number, text in enumerate(texts[:60])
    ]
    write_lines("pages.jsonl", pages)
    write_lines("pairs.jsonl", [{"inputs": question, "targets": " " + answer} for question, answer in asked])
    turns = (
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}] for question, answer in asked
    )
    write_lines("chats.jsonl", [{"messages": messages} for messages in turns])

    corpus = [*texts, *(text for pair in asked for text in pair)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.save(str(FOLDER / "tokenizer.json"), pretty=False)

    model = io.BytesIO()
    options = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus),
        model_writer=model,
        vocab_size=560,
        model_type="bpe",
        num_threads=1,
        minloglevel=2,
        **options,
    )
    (FOLDER / "sentencepiece.model").write_bytes(model.getvalue())


if __name__ == "__main__":
    main()
