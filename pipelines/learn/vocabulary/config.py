"""The settings of `tokenmill train-tokenizer`."""

from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from pipelines.curate.curators import PackConfig
from schemas.errors import SettingsError
from schemas.settings import Config, Natural, Positive, Size, about
from schemas.units import format_size, plural

# The flags of `pack` that decide which text is read.
_READING_FLAGS = (
    *("encoding", "quoting", "records_key", "read_as", "on_error", "max_rejected", "max_record_size"),
    *("kind", "text_field", "html_field", "extract"),
    *("input_field", "target_field", "messages_field", "ignore_field", "roles"),
    *("where", "maps", "block_domains", "url_field", "masks", "languages", "language_model", "min_language_score"),
)
_LARGEST_VOCABULARY = 1 << 22
_DEFAULT_SAMPLE = 200_000_000
_LARGEST_SAMPLE = 2_000_000_000  # rustbpe counts pairs in 31 bits, and does not notice an overflow.


class _OwnFlags(Config, frozen=True, kw_only=True):
    inputs: Annotated[
        tuple[str, ...], about("Files, folders, globs or URLs, as for pack.", names="inputs", positional="INPUT")
    ]
    vocab_size: Annotated[Positive, about("The number of ids, with the 256 bytes and the special tokens.")]
    output: Annotated[str, about("The tokenizer's folder or URL.")]
    eos: Annotated[str, about("The special token that ends a document.")] = "<|endoftext|>"
    bos: Annotated[str | None, about("A special token that starts each document. Default: none.")] = None
    special_tokens: Annotated[
        tuple[str, ...], about("A further special token. Repeatable.", flag="--special-token")
    ] = ()
    split_pattern: Annotated[
        str | None,
        about("A regular expression that matches each word, or r50k_base, cl100k_base or o200k_base. Default: Qwen's."),
    ] = None
    sample_size: Annotated[
        Size | None,
        about("The most text to train on. Default: 200MB, or less where most is Chinese, Japanese or Thai."),
    ] = None
    seed: Annotated[Natural, about("Chooses the sample and the held-out text.")] = 0
    val: Annotated[
        tuple[str, ...], about("An input to measure on, and not to train on. Repeatable.", names="inputs")
    ] = ()
    compare: Annotated[
        tuple[str, ...],
        about("A tokenizer to measure on the same text, named as for pack. Repeatable.", names="tokenizer"),
    ] = ()
    workers: Annotated[Positive | None, about("Cores to use. Default: all.")] = None
    overwrite: Annotated[bool, about("Replace another tokenizer in the folder.")] = False


if TYPE_CHECKING:
    _Flags = _OwnFlags
else:
    _fields = {field.name: (field.name, field.type, field.default) for field in msgspec.structs.fields(PackConfig)}
    _Flags = msgspec.defstruct(
        "TokenizerConfig", map(_fields.get, _READING_FLAGS), bases=(_OwnFlags,), frozen=True, kw_only=True
    )


class TokenizerConfig(_Flags, frozen=True, kw_only=True):
    """Settings of `tokenmill train-tokenizer`."""

    def __post_init__(self) -> None:
        if not self.output:
            raise SettingsError("--output cannot be empty. Name the tokenizer's folder.")
        if self.eos.lower() == "none":
            raise SettingsError("--eos cannot be none here. Leave it out, and give --eos none to `tokenmill pack`.")
        for token in self.specials:
            _check_special(token)
        if not 256 + len(self.specials) <= self.vocab_size <= _LARGEST_VOCABULARY:
            raise SettingsError(
                f"--vocab-size cannot be {self.vocab_size}. It counts the 256 bytes and "
                f"{plural(len(self.specials), 'special token')}, so give {256 + len(self.specials)} to "
                f"{_LARGEST_VOCABULARY}, such as 32768."
            )
        if self.sample_limit > _LARGEST_SAMPLE:
            raise SettingsError(
                f"--sample-size cannot be {format_size(self.sample_limit)}, which would overflow the trainer's counts. "
                "Give 2GB or less."
            )

    @property
    def as_pack(self) -> PackConfig:
        """The settings of a pack that reads the same text. Making them checks them."""
        flags: dict[str, Any] = {name: getattr(self, name) for name in _READING_FLAGS}
        if flags["kind"] == "chat":  # A conversation with no answer still has text.
            flags["train_on"] = "all"
        return PackConfig(inputs=self.inputs, val=self.val, output="", tokenizer="", **flags)

    @property
    def sample_limit(self) -> int:
        return self.sample_size or _DEFAULT_SAMPLE

    @property
    def start_token(self) -> str | None:
        return None if self.bos is None or self.bos.lower() == "none" else self.bos

    @property
    def specials(self) -> tuple[str, ...]:
        """The special tokens, in the order of their ids."""
        from formats.tokenizer.chat import CHATML_MARKERS

        markers = CHATML_MARKERS if self.as_pack.kind == "chat" else ()
        start = () if self.start_token is None else (self.start_token,)
        return tuple(dict.fromkeys((self.eos, *start, *self.special_tokens, *markers)))


def _check_special(token: str) -> None:
    from formats.tokenizer.tiktoken import BYTE_LETTERS

    is_utf8 = token.encode(errors="ignore").decode() == token
    if not token.strip() or len(token.encode(errors="ignore")) == 1 or not is_utf8:
        reason = "it is blank, a single byte or not UTF-8"
    elif not token.isascii() and set(token) <= set(BYTE_LETTERS):
        reason = "a byte-level tokenizer would decode its accented letters as other bytes"
    else:
        return
    raise SettingsError(f"A special token cannot be {token!r}: {reason}. Give one such as '<|pad|>'.")
