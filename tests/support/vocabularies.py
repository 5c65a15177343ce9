"""`train-tokenizer` within the test's process, which saves starting another."""

import json
from pathlib import Path

from formats.keywords import configure
from formats.tokenizer.tiktoken import BYTE_LETTERS
from pipelines.learn.vocabulary.config import TokenizerConfig
from pipelines.learn.vocabulary.folder import Folder
from pipelines.learn.vocabulary.sample import draw_sample
from pipelines.learn.vocabulary.train import train
from pipelines.read.inputs import find_sources
from schemas.reporter import Reporter, WarningKeeper

MULTILINGUAL = [
    "हिन्दी भाषा सरल है। ภาษาไทยง่าย",
    "日本語の文。 Привет, мир! می\u200cخواهم 👩\u200d🔬",
    "def f(x):\r\n\treturn x**2 + 12345  # I'M done\n\n  ",
]


def train_here(inputs, output, **flags):
    config = configure(TokenizerConfig, {"inputs": inputs, "output": output, **flags})
    result, files = train(config, WarningKeeper(None), lambda training: None)
    Folder(config.output, config.overwrite).write(files)
    return result


def sample_of(inputs, reporter=None, **flags):
    config = configure(TokenizerConfig, {"inputs": inputs, "output": "unused", "vocab_size": 300, **flags})
    sources = find_sources(config.inputs, config.val, reading=config.as_pack.reading).sources
    return draw_sample(config, sources, reporter or Reporter())


def words_in(folder):
    """The bytes of each token, in the order of the ids."""
    vocabulary = json.loads(Path(folder, "tokenizer.json").read_text())["model"]["vocab"]
    return [bytes(map(BYTE_LETTERS.index, token)) for token in sorted(vocabulary, key=vocabulary.get)]
