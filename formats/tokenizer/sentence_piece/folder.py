"""Read the configs beside a `.model` as `transformers` 5 does: the added tokens with their ids, BOS and EOS."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from formats.storage.model_files import ModelFiles
from formats.tokenizer.sentence_piece.model import AddedToken, Additions, PieceModel, PieceType, is_spelled
from schemas.errors import TokenizerError

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "legacy": False}
_INFILLING = {
    "prefix_token": "\u2581<PRE>",
    "middle_token": "\u2581<MID>",
    "suffix_token": "\u2581<SUF>",
    "eot_token": "\u2581<EOT>",
    "fill_token": "<FILL_ME>",
}
# The defaults of each class that has its own. A plain class is read as the model itself, with its configs' tokens.
_CLASSES: dict[str, dict[str, Any]] = {
    "Llama": _LLAMA,
    "CodeLlama": _LLAMA | _INFILLING | {"add_bos_token": True},
    "Gemma": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "T5": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>", "extra_ids": 100},
}
_PLAIN_CLASSES = ("", "PreTrained", "TokenizersBackend")
_CLASS_BY_MODEL_TYPE = {
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), "Gemma"),
    **dict.fromkeys(("t5", "mt5"), "T5"),
    "camembert": "Camembert",
    "mbart": "MBart",
    "pegasus": "Pegasus",
    "xlm-roberta": "XLMRoberta",
}
_LLAMA_IN_NAME_ONLY = ("mistral", "mixtral", "phi3")
_SentinelCount = Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]


@dataclass(frozen=True)
class FolderConfig:
    """`named` maps keys such as `eos_token` to tokens.

    Where `additions` is None, the model and the special tokens that are `appended` to it say all.
    """

    named: dict[str, str] = field(default_factory=dict)
    bos_token: str | None = None
    appended: tuple[str, ...] = ()
    additions: Additions | None = None


def read_folder(folder: ModelFiles, data: bytes, for_chat: bool, warn: Callable[[str], None]) -> FolderConfig:
    """Read a model's configs, unless the user has named the model's file and not its folder.

    What bears only on the text around special tokens is left out unless it is `for_chat`.
    """
    config = folder.json("tokenizer_config.json")
    if folder.file:
        if config.get("add_bos_token") or config.get("added_tokens_decoder") or folder.locate("added_tokens.json"):
            warn(f"{folder} is read without the added tokens and the BOS of its configs. For those, give its folder.")
        return FolderConfig()
    if "added_tokens_decoder" not in config:
        config |= folder.json("special_tokens_map.json")
    kind = _class_name(folder, config)
    if not (config or kind or folder.locate("added_tokens.json")):
        return FolderConfig()
    if kind not in (*_CLASSES, *_PLAIN_CLASSES):
        raise TokenizerError(
            f"{folder} is for {kind}Tokenizer, whose ids may not be those of its SentencePiece model. Give its "
            "tokenizer.json, which `save_pretrained` of transformers writes. For the model's own ids, name the "
            ".model file itself."
        )
    model = PieceModel(data)
    config = (_CLASSES.get(kind) or _own_bos_and_eos(model)) | config
    try:
        named = _named_tokens(config)
        tokens = _numbered(model, kind, config, named, _declared_tokens(folder, config))
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise TokenizerError(
            f"A token in tokenizer_config.json, special_tokens_map.json or added_tokens.json of {folder} is malformed "
            f"({error}). Mend it or fetch it again."
        ) from None
    additions = _with_spacing(tokens, model, kind, config)

    texts = {key: token.content for key, token in named.items()}
    adds_bos = config.get("add_bos_token") and kind != "T5"  # That class ignores the key.
    bos_token = texts.get("bos_token") if adds_bos else None
    if _changes_text(additions, model) or (for_chat and _changes_chats(additions)):
        return FolderConfig(texts, bos_token, additions=additions)
    appended = tuple(token.content for token_id, token in tokens.items() if token_id >= len(model.pieces))
    return FolderConfig(texts, bos_token, appended)


def _class_name(folder: ModelFiles, config: Mapping[str, Any]) -> str:
    model_config = folder.json("config.json")
    model_type = str(model_config.get("model_type"))
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    name = str(declared or _CLASS_BY_MODEL_TYPE.get(model_type, "")).removesuffix("Fast").removesuffix("Tokenizer")
    if name == "Llama" and model_type in _LLAMA_IN_NAME_ONLY:
        return ""
    return "T5" if name == "MT5" else name


def _own_bos_and_eos(model: PieceModel) -> dict[str, Any]:
    controls = {piece.text for piece in model.pieces if piece.type is PieceType.CONTROL}
    frame = {"bos_token": model.bos_piece, "eos_token": model.eos_piece}
    return {key: text for key, text in frame.items() if text in controls}


def _token(value: Any) -> AddedToken:
    return msgspec.convert({"content": value} if isinstance(value, str) else value, AddedToken)


def _special(token: AddedToken) -> AddedToken:
    return msgspec.structs.replace(token, special=True)


def _named_tokens(config: Mapping[str, Any]) -> dict[str, AddedToken]:
    """Find the tokens that have a role, in the order in which they get ids."""
    values = dict.fromkeys(_ROLES) | {key: value for key, value in config.items() if key.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        values |= extra
    return {key: _special(_token(value)) for key, value in values.items() if isinstance(value, str | dict)}


def _listed_specials(config: Mapping[str, Any]) -> Iterator[AddedToken]:
    for key in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(config.get(key), list):
            yield from (_special(_token(value)) for value in config[key])


def _declared_tokens(folder: ModelFiles, config: Mapping[str, Any]) -> dict[int, AddedToken]:
    """Find the tokens that come with an id."""
    if "added_tokens_decoder" in config:
        return msgspec.convert(config["added_tokens_decoder"], dict[int, AddedToken], str_keys=True)
    specials = {token.content for token in _listed_specials(config)}
    ids = msgspec.convert(folder.json("added_tokens.json"), dict[str, int])
    return {token_id: AddedToken(content=text, special=text in specials) for text, token_id in ids.items()}


def _numbered(
    model: PieceModel,
    kind: str,
    config: Mapping[str, Any],
    named: Mapping[str, AddedToken],
    declared: Mapping[int, AddedToken],
) -> dict[int, AddedToken]:
    """Give each token its id: its piece's, or else the next free one. A declared id mostly just sets the order."""
    ids = {piece.text: token_id for token_id, piece in enumerate(model.pieces)}
    declared_id_renames_piece = model.is_bpe and kind not in _CLASSES
    if declared_id_renames_piece:
        for token_id, token in declared.items():
            if 0 <= token_id < len(model.pieces) and token.content not in ids:
                del ids[model.pieces[token_id].text]
                ids[token.content] = token_id
    extra_ids = msgspec.convert(config["extra_ids"], _SentinelCount) if kind == "T5" else 0
    sentinels = [f"<extra_id_{number}>" for number in reversed(range(extra_ids))]
    by_text = {text: AddedToken(content=text) for text in sentinels}
    by_text |= {token.content: token for _, token in sorted(declared.items())}
    for token in (*named.values(), *_listed_specials(config)):
        by_text.setdefault(token.content, token)
    by_text.pop("", None)

    specials = {piece.text for piece in model.pieces if piece.is_reserved}
    specials |= {*sentinels, *(token.content for token in named.values())}
    tokens = {}
    for text, token in by_text.items():
        token_id = ids.setdefault(text, len(ids))
        tokens[token_id] = _special(token) if text in specials else token
    return dict(sorted(tokens.items()))


def _with_spacing(tokens: dict[int, AddedToken], model: PieceModel, kind: str, config: Mapping[str, Any]) -> Additions:
    """Settle what becomes of the spaces beside the tokens."""
    is_llama = kind in ("Llama", "CodeLlama")
    spaced = Additions(tokens=tokens, keeps_spaces=is_llama and model.squeezes_spaces)
    if not model.dummy_prefix or kind == "T5":
        return spaced
    if kind == "Gemma" or (is_llama and config.get("add_prefix_space") is False):
        return msgspec.structs.replace(spaced, dummy_prefix="none")
    if kind == "CodeLlama" or not config.get("legacy", True):
        return msgspec.structs.replace(spaced, dummy_prefix="first")
    return msgspec.structs.replace(spaced, dummy_prefix="unspaced") if is_llama else spaced


def _changes_text(additions: Additions, model: PieceModel) -> bool:
    """Tell whether the additions do more to plain text than to append special tokens."""
    cuts_are_free = model.is_bpe and not (model.dummy_prefix or model.squeezes_spaces)

    def changes(token_id: int, token: AddedToken) -> bool:
        if token_id >= len(model.pieces):
            return not token.special
        piece = model.pieces[token_id]
        if piece.text != token.content:
            return True
        if token.special:
            return is_spelled(piece.text, piece.type)
        # The model keeps a user-defined piece whole by itself.
        return token.has_rules or not (piece.type is PieceType.USER_DEFINED and cuts_are_free)

    return additions.dummy_prefix == "none" or any(map(changes, additions.tokens, additions.tokens.values()))


def _changes_chats(additions: Additions) -> bool:
    has_rules = any(token.has_rules for token in additions.tokens.values())
    return has_rules or additions.keeps_spaces or additions.dummy_prefix != "each"
