"""A tokenizer's exact files together with the options that it is used with."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import msgspec
import numpy as np

from formats import storage
from formats.documents import Ids
from formats.hashes import hash_bytes, hash_json, read_checked
from formats.storage import urls
from formats.tokenizer.engines import Engine, HuggingFace
from formats.tokenizer.sentence_piece.engine import SentencePiece
from formats.tokenizer.sentence_piece.model import Additions
from schemas.errors import TokenizerError
from schemas.manifest import TokenizerFile, TokenizerInfo

# Their ids are part of the fingerprint, so these strings never change within a format version.
PROBES = (
    "The quick brown fox's 12,345.6 jumps... don't THEY?",
    "  two spaces\tand a tab\n\nline\r\nend  ",
    "def f(x):\n    return {x: [1, 2]}  # <ok>",
    "na\u00efve Stra\u00dfe \u041f\u0440\u0438\u0432\u0435\u0442 \u4f60\u597d "
    "\u0645\u0631\u062d\u0628\u0627 \U0001f600",
    "a<|endoftext|>b </s> <s> [SEP] <|im_end|>",
)
NO_HASH = "0" * 32
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"  # Where `transformers` keeps it.


def stored_paths(info: TokenizerInfo) -> dict[TokenizerFile, str]:
    """Name the place of each of a tokenizer's files, below a dataset's or a run's folder."""
    return {name: f"tokenizers/{info.fingerprint}/{name}" for name in info.files}


class Tokenizer:
    def __init__(self, info: TokenizerInfo, files: Mapping[TokenizerFile, bytes], engine: Engine | None = None) -> None:
        self.info, self.files = info, dict(files)
        if engine:
            self.engine = engine

    @classmethod
    def create(cls, files: Mapping[TokenizerFile, bytes], engine: Engine, **options: Any) -> "Tokenizer":
        """Fingerprint the files, the options, and the ids that the probes really get."""
        hashes = {name: hash_bytes(data) for name, data in files.items()}
        size = len(engine.vocabulary)
        info = TokenizerInfo(fingerprint=NO_HASH, files=hashes, vocab_size=size, unk_id=engine.unk_id, **options)
        return cls(_fingerprinted(info, [ids.tolist() for ids in engine.encode(PROBES)]), files, engine)

    @classmethod
    def stand_in(cls, vocab_size: int, eos_id: int | None) -> "Tokenizer":
        """Stand in for a tokenizer that is not at hand. The result neither encodes nor decodes."""
        info = TokenizerInfo(fingerprint=NO_HASH, files={}, vocab_size=vocab_size, eos_id=eos_id)
        return cls(_fingerprinted(info, []), {})

    @classmethod
    def load(cls, folder: str, info: TokenizerInfo) -> "Tokenizer":
        paths = stored_paths(info)
        return cls(info, {name: read_checked(urls.join(folder, paths[name]), info.files[name]) for name in paths})

    def stored_files(self) -> dict[str, bytes]:
        """Map each file's place below a folder to its content."""
        return {path: self.files[name] for name, path in stored_paths(self.info).items()}

    def save(self, folder: str) -> None:
        for path, content in self.stored_files().items():
            storage.write(urls.join(folder, path), content)

    @cached_property
    def engine(self) -> Engine:
        if not self.files:
            raise TokenizerError(
                "These tokens came without their tokenizer, so they have no text. "
                "Show them with --ids, or import them again with --tokenizer."
            )
        return make_engine(self.files, self.info.added_tokens, self.info.lowercase)

    @property
    def chat_template(self) -> str | None:
        data = self.files.get("chat_template.jinja")
        return None if data is None else data.decode()

    @property
    def tool_template(self) -> str | None:
        """The template for conversations that have tools, where that is another."""
        data = self.files.get("tool_use.jinja")
        return None if data is None else data.decode()

    @property
    def template_files(self) -> dict[TokenizerFile, bytes]:
        return {name: data for name, data in self.files.items() if name.endswith(".jinja")}

    def encode(self, text: str) -> Ids:
        """Encode plain text, with no BOS or EOS."""
        return self.engine.encode([text])[0]

    def decode(self, ids: Any) -> str:
        known = self.engine.vocabulary
        in_range = [token for token in np.asarray(ids).tolist() if 0 <= token < len(known)]
        return self.engine.decode([token for token in in_range if known[token] is not None])

    def is_encoded_by(self, encode: Callable[[Sequence[str]], list[Ids]]) -> bool:
        """Tell whether an encoder gives the probes the ids that went into the fingerprint."""
        return _fingerprinted(self.info, [ids.tolist() for ids in encode(PROBES)]) == self.info

    def check_fingerprint(self) -> None:
        """Refuse to encode where this machine's library gives other ids than the one that planned the job."""
        if not self.is_encoded_by(self.engine.encode):
            raise TokenizerError(
                "This worker's tokenizer library gives other ids than the launcher's. Install the same version on both."
            )

    def changed(self, add: Iterable[str] = (), files: Mapping[TokenizerFile, bytes] | None = None) -> "Tokenizer":
        """Make a copy with more special tokens, or with other chat templates in place of its own."""
        add = list(add)
        if not self.files:
            return Tokenizer.stand_in(self.info.vocab_size + len(add), self.info.eos_id)
        merged = self.files | dict(files or {})
        if files and "tool_use.jinja" not in files:
            merged.pop("tool_use.jinja", None)
        added = (*self.info.added_tokens, *(token for token in add if token not in self.engine.specials))
        kept = {name: getattr(self.info, name) for name in ("bos_id", "eos_id", "lowercase", "template_tokens")}
        return Tokenizer.create(merged, make_engine(merged, added, self.info.lowercase), added_tokens=added, **kept)


def make_engine(files: Mapping[TokenizerFile, bytes], added: Sequence[str], lowercase: bool) -> Engine:
    if "tokenizer.json" in files:
        return HuggingFace(files["tokenizer.json"], added, lowercase)
    additions = msgspec.json.decode(files.get("additions.json", b"{}"), type=Additions)
    return SentencePiece(files["tokenizer.model"], additions, added, lowercase)


def check_compatible(tokenizers: Mapping[str, Tokenizer], warn: Callable[[str], None]) -> None:
    """Refuse unless all of them go together. The keys say whose they are."""
    distinct = {tokenizer.info.fingerprint: (owner, tokenizer) for owner, tokenizer in tokenizers.items()}
    for (one, first), (other, second) in combinations(distinct.values(), 2):
        if reason := _disagreement(first, second):
            raise TokenizerError(
                f"The vocabularies of {one} and {other} disagree: {reason}. "
                "Pack the data with one and the same tokenizer."
            )
    if len(tokenizers) > 1 and (bare := [owner for owner, tokenizer in tokenizers.items() if not tokenizer.files]):
        warn(f"{bare[0]} has no tokenizer, so only the vocabulary's size and EOS were compared.")


def _disagreement(first: Tokenizer, second: Tokenizer) -> str | None:
    """Say why two tokenizers do not go together, or return None where one's vocabulary equals or extends the other's.

    Where either has no files, only the size and EOS can be compared.
    """
    a, b = first.info, second.info
    if not (a.files and b.files):
        if (a.vocab_size, a.eos_id) == (b.vocab_size, b.eos_id):
            return None
        return f"one has {a.vocab_size:,} tokens and EOS {a.eos_id}, the other {b.vocab_size:,} and EOS {b.eos_id}"
    for token, (left, right) in enumerate(zip(first.engine.vocabulary, second.engine.vocabulary, strict=False)):
        if left != right:
            return f"id {token} is {left!r} in one and {right!r} in the other"
    return None


def _fingerprinted(info: TokenizerInfo, probes: list[list[int]]) -> TokenizerInfo:
    described = {key: value for key, value in msgspec.to_builtins(info).items() if key != "fingerprint"}
    return msgspec.structs.replace(info, fingerprint=hash_json([described, probes]))
