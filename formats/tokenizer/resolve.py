"""Load what `--tokenizer` names, and choose its BOS, EOS and chat template."""

from collections.abc import Callable, Sequence
from typing import Any

from formats import storage
from formats.sniff import Content, sniff
from formats.storage import urls
from formats.storage.model_files import ModelFiles
from formats.tokenizer.chat import CHATML, CHATML_FLAGS, CHATML_MARKERS, PLAIN_CHATML
from formats.tokenizer.engines import Engine
from formats.tokenizer.sentence_piece.folder import FolderConfig, read_folder
from formats.tokenizer.tiktoken import convert_file, convert_named, is_encoding_name, is_ranks_file
from formats.tokenizer.tokenizer import PROBES, TOOL_TEMPLATE_FILE, Tokenizer, make_engine
from schemas.errors import TokenizerError, TokenmillError
from schemas.manifest import TokenizerFile
from schemas.stored import dump

MAIN_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_END_TOKENS = frozenset(
    [
        "</s>",
        "<eos>",
        "[eos]",
        "<|eos|>",
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<end_of_turn>",
        "<|end|>",
        "[sep]",
    ]
)


def resolve_tokenizer(
    spec: str | ModelFiles,
    *,
    bos: str | None = None,
    eos: str | None = None,
    add_tokens: Sequence[str] = (),
    lowercase: bool = False,
    chat_template: str | None = None,
    split_pattern: str | None = None,
    needs_eos: bool = True,
    warn: Callable[[str], None] = lambda message: None,
) -> Tokenizer:
    """Load a tokenizer. `bos` and `eos` are a token, "none", or None to leave the choice to its files.

    Pass `needs_eos=False` for chats, whose template writes the end of each document.
    """
    folder = ModelFiles(spec, "tokenizer") if isinstance(spec, str) else spec
    is_named_encoding = isinstance(spec, str) and is_encoding_name(spec)
    name, data = ("", convert_named(str(spec))) if is_named_encoding else _main_file(folder)
    if is_ranks_file(data):
        data = convert_file(data, str(folder), split_pattern, add_tokens, warn)
    elif split_pattern is not None:
        raise TokenizerError(f"--split-pattern is for a tiktoken ranks file, and {folder} has its own. Leave it out.")
    is_json = sniff(data[:4096]) is Content.JSONL
    files: dict[TokenizerFile, bytes] = {"tokenizer.json" if is_json else "tokenizer.model": data}
    # The configs in a folder describe its standard tokenizer, not any file that lies beside them.
    config = _config(folder) if name in MAIN_FILES else {}
    if "" in add_tokens:
        raise TokenizerError("--add-token cannot be empty. Give the token's text, such as '<|im_start|>'.")
    engine = _usable_engine(folder, files, (), lowercase)

    folder_config = FolderConfig()
    if name in MAIN_FILES and not is_json:
        folder_config = read_folder(folder, data, for_chat=not needs_eos, warn=warn)
    if folder_config.additions:
        files["additions.json"] = dump(folder_config.additions)
        engine = _usable_engine(folder, files, (), lowercase)
    added = tuple(
        token for token in dict.fromkeys([*folder_config.appended, *add_tokens]) if token not in engine.specials
    )
    if added:
        engine = _usable_engine(folder, files, added, lowercase)

    configured = {key: text for key, value in config.items() if key.endswith("_token") and (text := _token_text(value))}
    named = configured | folder_config.named
    eos_id = _default_eos(engine, named, folder, name, added) if eos is None else _chosen(engine, "--eos", eos)
    if eos_id is None and eos is None and needs_eos:
        raise TokenizerError(
            f"{folder} does not say which token ends a document. {_listing(engine)} Choose one with --eos TOKEN, "
            "add one with --add-token TOKEN --eos TOKEN, or do without: --eos none."
        )
    bos_id = _default_bos(engine, folder_config) if bos is None else _chosen(engine, "--bos", bos)

    variables = {key: named[key] for key in configured}
    if template := _template(chat_template, folder, name, config, engine):
        files["chat_template.jinja"] = template.encode()
    if template and not needs_eos:
        tool_template = _tool_template(folder, name, config) if chat_template is None else None
        if tool_template:
            files["tool_use.jinja"] = tool_template.encode()
        variables |= _missing_variables(template + (tool_template or ""), folder_config, bos_id, eos_id)
    if folder.assumed_absent:
        warn(
            f"HF_HUB_OFFLINE is set, and the cache does not say whether {folder} has "
            f"{', '.join(folder.assumed_absent)}. If it has, the EOS or the chat template may be wrong. "
            "To be sure, run the command once without it."
        )
    options = {"added_tokens": added, "lowercase": lowercase, "template_tokens": dict(sorted(variables.items()))}
    return Tokenizer.create(files, engine, bos_id=bos_id, eos_id=eos_id, **options)


def _main_file(folder: ModelFiles) -> tuple[str, bytes]:
    for name in [folder.file] if folder.file else MAIN_FILES:
        if (data := folder.read(name)) is not None:
            return name, data.removeprefix(b"\xef\xbb\xbf")
    raise TokenizerError(f"{folder} has none of {', '.join(MAIN_FILES)}. Name the tokenizer's file itself.")


def _usable_engine(
    folder: ModelFiles, files: dict[TokenizerFile, bytes], added: Sequence[str], lowercase: bool
) -> Engine:
    try:
        engine = make_engine(files, added, lowercase)
        engine.encode(PROBES)
        engine.bos_and_eos()
    except TokenmillError:
        raise
    except Exception as error:  # Both libraries raise bare Exceptions.
        raise TokenizerError(
            f"{folder} is not a usable tokenizer ({_cause(error, files)}). Give a tokenizer.json, a SentencePiece "
            ".model, a folder with one of them, a Hub id or a tiktoken encoding."
        ) from None
    return engine


def _cause(error: Exception, files: dict[TokenizerFile, bytes]) -> str:
    if isinstance(error, RecursionError):
        return "its JSON nests too deeply"
    if files.keys() == {"tokenizer.model"}:
        return f"it is {sniff(files['tokenizer.model'][:4096]).value}"
    return f"{type(error).__name__}: {str(error)[:200]}"


def _config(folder: ModelFiles) -> dict[str, Any]:
    config = folder.json("tokenizer_config.json")
    return config if config.get("eos_token") else folder.json("special_tokens_map.json") | config


def _token_text(value: Any) -> str | None:
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None


def _listing(engine: Engine) -> str:
    tokens = sorted(engine.specials, key=engine.specials.__getitem__)
    more = f" and {len(tokens) - 20} more" if len(tokens) > 20 else ""
    return f"Its special tokens: {', '.join(tokens[:20]) or 'none'}{more}."


def _chosen(engine: Engine, flag: str, token: str) -> int | None:
    if token.lower() == "none":
        return None
    if token not in engine.vocabulary:
        raise TokenizerError(f"{flag} {token!r} is not in the vocabulary. {_listing(engine)} --add-token adds one.")
    return engine.vocabulary.index(token)


def _default_bos(engine: Engine, folder_config: FolderConfig) -> int | None:
    if folder_config.bos_token is not None and folder_config.bos_token in engine.vocabulary:
        return engine.vocabulary.index(folder_config.bos_token)
    return engine.bos_and_eos()[0]


def _default_eos(
    engine: Engine, named: dict[str, str], folder: ModelFiles, name: str, added: Sequence[str]
) -> int | None:
    if "eos_token" in named and named["eos_token"] in engine.vocabulary:
        return engine.vocabulary.index(named["eos_token"])
    if (own_eos := engine.bos_and_eos()[1]) is not None:
        return own_eos
    declared = folder.json("config.json").get("eos_token_id") if name in MAIN_FILES else None
    if isinstance(declared, int) and declared in engine.specials.values():
        return declared
    candidates = [
        token_id for token, token_id in engine.specials.items() if token.lower() in _END_TOKENS and token not in added
    ]
    return candidates[0] if len(candidates) == 1 else None


def _missing_variables(
    template: str, folder_config: FolderConfig, bos_id: int | None, eos_id: int | None
) -> dict[str, str]:
    """Pick the tokens that a template uses and does not get as BOS and EOS. No other may enter the fingerprint."""
    given = {"bos_token": bos_id, "eos_token": eos_id}
    return {key: text for key, text in folder_config.named.items() if key in template and given.get(key) is None}


def _template(asked: str | None, folder: ModelFiles, name: str, config: dict[str, Any], engine: Engine) -> str | None:
    has_markers = all(marker in engine.specials for marker in CHATML_MARKERS)
    if asked == "chatml":
        if not has_markers:
            raise TokenizerError(f"ChatML's role markers are not special tokens of {folder}. Add them: {CHATML_FLAGS}")
        return CHATML
    if asked is not None:
        url = urls.normalize(asked)
        found = storage.stat(url)
        text = ModelFiles(url, "chat template").text(urls.base_name(url)) if found and not found.is_folder else None
        if text is None:
            raise TokenizerError(f"--chat-template {url} does not exist. Give a Jinja file, or the word chatml.")
        return text
    bundled = (folder.text("chat_template.jinja") if name in MAIN_FILES else None) or config.get("chat_template")
    if isinstance(bundled, list):
        bundled = _named_template(bundled, "default")
    if isinstance(bundled, str):
        return bundled
    return PLAIN_CHATML if has_markers else None


def _tool_template(folder: ModelFiles, name: str, config: dict[str, Any]) -> str | None:
    """Find the template named `tool_use`. Files displace the config's list, as in `transformers`."""
    if name in MAIN_FILES and folder.locate("chat_template.jinja"):
        return folder.text(TOOL_TEMPLATE_FILE)
    return _named_template(config.get("chat_template"), "tool_use")


def _named_template(entries: Any, name: str) -> str | None:
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict) and entry.get("name") == name and isinstance(entry.get("template"), str):
            return str(entry["template"])
    return None
