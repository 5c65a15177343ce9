"""The settings of `tokenmill pack`, `check` and `import`."""

import codecs
from typing import Annotated, Any, Literal

import msgspec

from schemas.conditions import parse_condition
from schemas.errors import SettingsError
from schemas.manifest import Kind, TrainOn
from schemas.settings import Config, Natural, Positive, Share, Size, about
from schemas.sources import Extractor, Quoting, ReadAs, ReadingOptions

WorkersFlag = Annotated[Positive | None, about("Cores to use on the local runner. Default: all.")]
ShardSizeFlag = Annotated[Size, about("Most token bytes in a shard; a larger document gets its own.")]
OverwriteFlag = Annotated[bool, about("Replace a dataset that has other settings or other sources.")]


class JobConfig(Config, frozen=True, kw_only=True):
    """What packing and importing share."""

    inputs: Annotated[
        tuple[str, ...], about("Files, folders, globs or URLs: the whole dataset.", names="inputs", positional="INPUT")
    ]
    output: Annotated[str, about("The dataset's folder or URL.")]
    val: Annotated[tuple[str, ...], about("An input for the validation split. Repeatable.", names="inputs")] = ()
    val_fraction: Annotated[
        Share, about("The share of documents that a hash of their content sends to validation.")
    ] = 0.0
    eos: Annotated[str | None, about("The token that ends a document, or none. Default: the tokenizer's.")] = None
    encoding: Annotated[str, about("The encoding of text files that have no byte order mark, such as cp1252.")] = (
        "utf-8"
    )
    quoting: Annotated[
        Quoting | None, about("For CSV and TSV: how a quote in a cell is written. Default: as the file shows.")
    ] = None
    records_key: Annotated[
        str | None, about("For a JSON object: the key or dotted path that holds the records, or . if it is one itself.")
    ] = None
    read_as: Annotated[
        ReadAs | None, about("For .txt and unknown suffixes: a file is a table with a header, or one text.")
    ] = None
    on_error: Annotated[Literal["fail", "skip"], about("Stop at a bad record, or leave it out and list it.")] = "fail"
    max_rejected: Annotated[Share, about("With --on-error skip: the job fails past this share of records.")] = 0.01
    max_record_size: Annotated[Size, about("A larger record stops the job.")] = 256 << 20
    task_size: Annotated[Size, about("Input bytes for one task.")] = 64_000_000
    shard_size: ShardSizeFlag = 128_000_000
    workers: WorkersFlag = None
    overwrite: OverwriteFlag = False

    def __post_init__(self) -> None:
        if not self.inputs:
            raise SettingsError("INPUT is missing. Name the files, folders or URLs to read.")
        if self.val_fraction == 1:
            raise SettingsError("--val-fraction 1 leaves nothing to train on. Give a share such as 0.01.")
        _codec_name(self.encoding)

    @property
    def reading(self) -> ReadingOptions:
        encoding = _codec_name(self.encoding)
        return ReadingOptions(
            encoding="" if encoding in ("utf-8", "utf-8-sig") else encoding,
            quoting=self.quoting,
            records_key=self.records_key or None,
            read_as=self.read_as,
        )


def _codec_name(encoding: str) -> str:
    try:
        b"text".decode(encoding, "ignore")  # This refuses a codec that is not for text, such as hex.
        return codecs.lookup(encoding).name
    except (LookupError, ValueError):
        raise SettingsError(
            f'--encoding cannot be {encoding!r}. Give one that Python knows, such as cp1252 (Excel\'s "ANSI" in '
            "western Europe and the Americas), cp1251, shift_jis, gb18030 or utf-16-le."
        ) from None


class PackConfig(JobConfig, frozen=True, kw_only=True):
    """The settings of `tokenmill pack`, apart from those that its curators add."""

    tokenizer: Annotated[
        str,
        about(
            "A tokenizer.json, a SentencePiece .model, a folder, a Hub id or a tiktoken encoding.", names="tokenizer"
        ),
    ]
    kind: Annotated[Kind, about("What a record holds.")] = "text"
    text_field: Annotated[str, about("The field with the text; a dotted path reaches a nested one.")] = "text"
    html_field: Annotated[str | None, about("The field with a web page, whose main text is packed.")] = None
    extract: Annotated[
        Extractor, about("For web pages: find the main text with resiliparse, or 4 times slower with trafilatura.")
    ] = "fast"
    input_field: Annotated[
        tuple[str, ...],
        about(
            "For pairs or chat: a field of the input. Repeatable. Default: inputs, prompt, or instruction and input."
        ),
    ] = ()
    target_field: Annotated[
        tuple[str, ...],
        about("For pairs or chat: a field of the target. Repeatable. Default: targets, completion or output."),
    ] = ()
    messages_field: Annotated[
        str | None, about("For chat: the field with the turns. Default: messages, conversations or conversation.")
    ] = None
    ignore_field: Annotated[
        tuple[str, ...], about("For pairs or chat: read a record as if it lacked this field. Repeatable.")
    ] = ()
    roles: Annotated[tuple[str, ...], about("For chat: rename a role, as FROM=TO. Repeatable.", flag="--role")] = ()
    chat_template: Annotated[
        str | None, about("A Jinja file, or chatml, which has tools. Default: the tokenizer's.", names="template")
    ] = None
    train_on: Annotated[
        TrainOn, about("For chat: loss falls on what the assistant writes, on its last turn, or on every token.")
    ] = "assistant"
    template_vars: Annotated[
        tuple[str, ...], about("For chat: a variable of the template, as NAME=JSON. Repeatable.", flag="--template-var")
    ] = ()
    on_dropped_content: Annotated[
        Literal["warn", "fail"], about("For chat: what to do when the template leaves out something of a record.")
    ] = "fail"
    parse_special_tokens: Annotated[bool, about("Read text that spells a special token as that token.")] = False
    bos: Annotated[
        str | None, about("The token that starts a document, or none. Default: what the post-processor adds.")
    ] = None
    add_tokens: Annotated[
        tuple[str, ...], about("A special token to add to the vocabulary. Repeatable.", flag="--add-token")
    ] = ()
    lowercase: Annotated[bool, about("Lower-case the text, here and wherever the tokenizer goes.")] = False
    split_pattern: Annotated[
        str | None, about("For a tiktoken ranks file: its regular expression, or the encoding that has the same.")
    ] = None
    engine: Annotated[
        Literal["auto", "reference"], about("auto encodes with gigatoken where that gives the same ids.")
    ] = "auto"
    where: Annotated[tuple[str, ...], about("Keep the records for which 'FIELD OP VALUE' holds. Repeatable.")] = ()
    maps: Annotated[
        tuple[str, ...],
        about(
            "Your package.module:function, from a record to a record or to None. Repeatable.",
            names="function",
            flag="--map",
        ),
    ] = ()
    keep_fields: Annotated[
        tuple[str, ...],
        about("Keep this field as a column, or with '*' all but the text. Repeatable.", flag="--keep-field"),
    ] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for role in self.roles:
            if not all(role.partition("=")):
                raise SettingsError(f"--role cannot be {role!r}. Write FROM=TO, as in --role bot=assistant.")
        for name in ("input_field", "target_field"):
            if isinstance(field := getattr(self, name), str):  # A caller may give one field bare.
                msgspec.structs.force_setattr(self, name, (field,))
        shared = {*(self.input_field or ["inputs"])} & {*(self.target_field or ["targets"])}
        if self.kind != "text" and shared:
            raise SettingsError(f"--input-field and --target-field both name {min(shared)!r}. Change one.")
        if self.kind != "chat" and (
            self.train_on != "assistant" or self.template_vars or self.messages_field or self.roles
        ):
            raise SettingsError(
                "--train-on, --template-var, --messages-field and --role are for conversations. Add --kind chat."
            )
        if self.kind == "text" and (self.input_field or self.target_field or self.ignore_field):
            raise SettingsError("--input-field, --target-field and --ignore-field need --kind pairs or --kind chat.")
        if self.kind != "text" and (self.html_field or self.extract != "fast"):
            raise SettingsError(f"--html-field and --extract are for web pages. Leave out --kind {self.kind}.")
        if self.messages_field and (self.input_field or self.target_field):
            raise SettingsError(
                "--messages-field names the whole conversation. Leave out --input-field and --target-field, or it."
            )
        self.template_variables()
        for condition in self.where:
            parse_condition(condition)

    @property
    def reading(self) -> ReadingOptions:
        return msgspec.structs.replace(super().reading, extract=self.extract, html_field=self.html_field or "")

    def template_variables(self) -> dict[str, Any]:
        return dict(sorted(dict(map(_template_variable, self.template_vars)).items()))


def _template_variable(assignment: str) -> tuple[str, Any]:
    name, _, value = assignment.partition("=")
    if name in ("messages", "add_generation_prompt"):
        raise SettingsError(f"--template-var cannot set {name}, which each conversation has of its own. Leave it out.")
    try:
        if name.isidentifier():
            return name, msgspec.json.decode(value)
    except (ValueError, RecursionError):
        pass
    raise SettingsError(
        f"--template-var cannot be {assignment!r}. Write NAME=JSON, as in enable_thinking=false or 'effort=\"low\"'."
    )


# The settings of `pack` that `check` has no use for.
WRITING_SETTINGS = ("val_fraction", "on_error", "max_rejected", "task_size", "shard_size", "overwrite")


class ImportConfig(JobConfig, frozen=True, kw_only=True):
    """Settings of `tokenmill import`."""

    tokenizer: Annotated[
        str | None, about("The tokenizer that made the tokens: a file, a folder or a Hub id.", names="tokenizer")
    ] = None
    vocab_size: Annotated[Positive | None, about("Without a tokenizer: the size of its vocabulary.")] = None
    eos_id: Annotated[Natural | None, about("Without a tokenizer: the id that ends a document.")] = None
    ids_field: Annotated[str, about("For Parquet, Arrow and JSON: the field with the ids.")] = "input_ids"
    append_eos: Annotated[bool, about("Add EOS to each document that does not end in it.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tokenizer is not None:
            if self.vocab_size is not None or self.eos_id is not None:
                raise SettingsError("--vocab-size and --eos-id stand in for --tokenizer. Give them or it, not both.")
        elif self.vocab_size is None or self.eos_id is None:
            raise SettingsError("Say whose tokens these are: give --tokenizer, or both --vocab-size and --eos-id.")
        elif not self.eos_id < self.vocab_size <= 2**32:
            raise SettingsError(f"--eos-id {self.eos_id} must be below --vocab-size, and that at most 2^32.")
