"""Run the parts of the filters' kernel that cut a text into words."""

from types import SimpleNamespace

import numpy as np

from pipelines.curate.compiled import kernel_in_place
from pipelines.curate.quality.decoding import decode, room_for
from pipelines.curate.quality.languages import adapt_words, language_of, split_by_script
from pipelines.curate.quality.splitting import split_words
from pipelines.curate.text.characters import character_classes


@kernel_in_place
def _cut(data, classes, room, language, english, by_script, by_spaces):
    text = decode(data, classes, room)
    count = split_words(text, english)
    counts = split_by_script(text, language, by_script), adapt_words(text, english[:count], language, by_spaces)
    return len(text.codes), len(text.chunks), count, *counts


def cut(data, code=""):
    """Give a text's `codes` and `chunks`, and its words by each of the three sets of rules."""
    room, words = room_for(len(data)), np.empty((3, len(data) + 2, 2), np.uint32)
    text = np.frombuffer(bytearray(data), np.uint8)
    counts = _cut(text, character_classes(), room, language_of(code, ())[0], *words)
    filled = (array[:count].tolist() for array, count in zip((room.codes, room.chunks, *words), counts, strict=True))
    return SimpleNamespace(**dict(zip(("codes", "chunks", "english", "by_script", "by_spaces"), filled, strict=True)))
