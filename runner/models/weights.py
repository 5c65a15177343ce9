"""Weights in files: a safetensors file, and a model's folder as `transformers` stores it."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from formats import storage
from formats.hashes import hash_file
from formats.storage import urls
from formats.storage.model_files import ModelFiles
from formats.tokenizer import Tokenizer
from formats.tokenizer.chat import ChatTemplate
from formats.tokenizer.export import transformers_files
from formats.tokenizer.tokenizer import TOOL_TEMPLATE_FILE
from runner.models.configs import FAMILIES, architecture_of, config_of, weight_names
from schemas.errors import RunError, StorageError
from schemas.run import Architecture

Tensors = dict[str, Tensor]
# Gives a path at which the file at a location can be read, within a block.
LocalCopy = Callable[[str], AbstractContextManager[str]]

# The files that `from_pretrained` may read beside ours, or in their place.
_WEIGHT_FILES = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|adapter_config\.json")
_TOKENIZER_FILES = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|chat_template)\.json"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|(merges|vocab)\.txt|chat_template\.jinja"
)
# For `trust_remote_code`. It marks the class that it loads, and a mark on the base class would break every later save.
_TOKENIZER_MODULE = b"import transformers\n\n\nclass StoredTokenizer(transformers.PreTrainedTokenizerFast):\n    pass\n"


def write_tensors(url: str, tensors: Tensors) -> str:
    """Write a safetensors file, whole or not at all, and return its hash."""
    with storage.staging(urls.parent(url)) as path, _in_utf8(path) as plain_path:
        usual_mode = os.stat(path).st_mode
        try:
            safetensors.torch.save_file(tensors, plain_path, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise StorageError(f"Cannot write {url}: {error}. Free some space, or check the permissions.") from None
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            os.chmod(path, usual_mode)  # safetensors makes a file that only its owner can read.
        digest = hash_file(path, os.path.getsize(path))
        storage.publish(path, url)
    return digest


def read_tensors(path: str) -> Tensors:
    with _in_utf8(path) as plain_path:
        return safetensors.torch.load_file(plain_path)


@contextlib.contextmanager
def _in_utf8(path: str) -> Iterator[str]:
    """Give a file a path that safetensors takes. Linux allows any bytes in a folder's name, and it does not."""
    if path == os.fsencode(path).decode(errors="replace"):
        yield path
        return
    folder, name = os.path.split(path)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/dev/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


def read_architecture(files: ModelFiles) -> tuple[Architecture, int]:
    """Read the architecture and the vocabulary's size."""
    config = files.json("config.json")
    if not config:
        raise RunError(f"{files} has no config.json and no run.json. Give a run, a model's folder or a Hub id.")
    shape, vocab_size = architecture_of(config, str(files)), config.get("vocab_size")
    if not isinstance(vocab_size, int):
        raise RunError(f"config.json of {files} lacks its vocab_size. Fetch it again.")
    return shape, vocab_size


def read_weights(files: ModelFiles, shape: Architecture, local_copy: LocalCopy) -> Tensors:
    index = {} if files.locate("model.safetensors") else files.json("model.safetensors.index.json")
    theirs: Tensors = {}
    for name in sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]:
        if (url := files.locate(urls.base_name(name))) is None:
            raise RunError(
                f"{files} has no {name}, and a pickled checkpoint is never loaded. Convert it to safetensors."
            )
        try:
            with local_copy(url) as path:
                theirs |= read_tensors(path)
        except safetensors.SafetensorError as error:
            raise RunError(f"{url} is damaged ({error}). Fetch it again.") from None
    names = weight_names(shape)
    _check_names(files, theirs, {name for stacked in names.values() for name in stacked})
    return {ours: torch.cat([theirs.pop(name) for name in stacked]).float() for ours, stacked in names.items()}


def _check_names(files: ModelFiles, weights: Tensors, expected: set[str]) -> None:
    extra = {name for name in weights.keys() - expected if not name.endswith("rotary_emb.inv_freq")}
    embedding = weights.get("model.embed_tokens.weight", torch.empty(0))
    if "lm_head.weight" in extra and torch.equal(weights["lm_head.weight"], embedding):  # A tied head, saved twice.
        extra.remove("lm_head.weight")
    if odd := sorted(extra | (expected - weights.keys())):
        fault = "extra" if odd[0] in extra else "missing"
        raise RunError(f"The weights of {files} do not match its config: {odd[0]} is {fault}. Fetch both again.")


def write_model(
    folder: str, shape: Architecture, weights: Tensors, tokenizer: Tokenizer, seq_len: int, warn: Callable[[str], None]
) -> list[str]:
    """Write what `from_pretrained` loads, config.json last, and return the files."""
    info = tokenizer.info
    turn_end = ChatTemplate(tokenizer).end_of_turn if tokenizer.chat_template else None
    stops = [token for token in dict.fromkeys([info.eos_id, turn_end]) if token is not None]
    tokens = {"bos_token_id": info.bos_id, "eos_token_id": info.eos_id}
    config = config_of(shape, len(weights["embedding.weight"]), seq_len) | tokens
    files = transformers_files(tokenizer, warn) if tokenizer.files else {}
    forced_split = json.dumps(FAMILIES[shape.family].forced_split).strip('"').encode()
    if files and forced_split not in files["tokenizer.json"]:
        # `AutoTokenizer` would split text in the family's own way. It heeds the files only if they have an `auto_map`.
        own_class = {"auto_map": {"AutoTokenizer": [None, "tokenization.StoredTokenizer"]}}
        files["tokenization.py"] = _TOKENIZER_MODULE
        files["tokenizer_config.json"] = json.dumps(json.loads(files["tokenizer_config.json"]) | own_class).encode()
    files["generation_config.json"] = json.dumps(tokens | {"eos_token_id": stops or None}, indent=2).encode()
    files["config.json"] = json.dumps(config, indent=2).encode()
    write_tensors(urls.join(folder, "model.safetensors"), _unstacked(shape, weights))
    for name in ("chat_template.jinja", TOOL_TEMPLATE_FILE):
        storage.delete(urls.join(folder, name))
    for name, data in files.items():
        storage.write(urls.join(folder, name), data)
    return [urls.join(folder, name) for name in ("model.safetensors", *files)]


def remove_others(folder: str, written: list[str], has_tokenizer: bool) -> None:
    """Remove what an earlier model left, which `transformers` would mix with the one just written."""
    for file in storage.files_in(folder):
        name = urls.base_name(file.url)
        is_read = _WEIGHT_FILES.fullmatch(name) or (has_tokenizer and _TOKENIZER_FILES.fullmatch(name))
        if is_read and file.url not in written:
            storage.delete(file.url)


def _unstacked(shape: Architecture, weights: Tensors) -> Tensors:
    qkv_rows = [heads * shape.head_dim for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
    theirs: Tensors = {}
    for ours, names in weight_names(shape).items():
        parts = [part.clone() for part in weights[ours].split(qkv_rows)] if len(names) > 1 else [weights[ours]]
        theirs |= dict(zip(names, parts, strict=True))
    return theirs
