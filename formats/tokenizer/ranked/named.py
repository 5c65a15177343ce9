"""Find a tiktoken encoding by its name."""

import importlib.util
import re

from formats import storage
from formats.storage import urls, waiting
from formats.tokenizer.ranked.convert import tokenizer_json
from schemas.errors import TokenizerError

_LARGEST_DOWNLOAD = 4_000_000  # Bytes.


def is_encoding_name(spec: str) -> bool:
    """Tell whether tiktoken knows the name. A path of that name comes first, and `gpt2` is the Hub's."""
    if spec == "gpt2" or not re.fullmatch(r"[\w-]+", spec) or storage.stat(urls.normalize(spec)):
        return False
    if importlib.util.find_spec("tiktoken") is None:
        return False
    import tiktoken

    return spec in tiktoken.list_encoding_names()


def convert_named(name: str) -> bytes:
    """Have tiktoken fetch an encoding, or take it from its cache."""
    import tiktoken

    try:
        encoding = waiting.within(waiting.deadline_for(_LARGEST_DOWNLOAD), lambda: tiktoken.get_encoding(name))
    except (OSError, ValueError) as error:
        raise TokenizerError(
            f"tiktoken cannot fetch the encoding {name} ({type(error).__name__}: {str(error)[:300]}). Check the "
            f"network, set TIKTOKEN_CACHE_DIR to a cache that has it, or give its ranks file: --tokenizer FILE.tiktoken"
        ) from None
    # tiktoken's own guide to extending an encoding reads these.
    return tokenizer_json(encoding._mergeable_ranks, encoding._pat_str, encoding._special_tokens)
