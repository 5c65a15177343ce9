"""Choose the recipe, the tokenizer and the encoder from `pack`'s settings."""

from collections.abc import Callable, Iterable

from formats.tokenizer import Tokenizer
from formats.tokenizer.engines import HuggingFace, is_fast_api
from formats.tokenizer.resolve import resolve_tokenizer
from pipelines.encode.accelerator import Accelerator, splits_digits_first, try_accelerator
from pipelines.encode.chat import ChatEncoder
from pipelines.encode.encoder import TokenizingEncoder
from pipelines.encode.pairs import PairEncoder
from pipelines.encode.text import TextEncoder
from schemas.conditions import parse_condition
from schemas.manifest import Kind
from schemas.pack import PackConfig
from schemas.stages import DatasetRecipe, MapFunction

ENCODERS: dict[Kind, type[TokenizingEncoder]] = {"text": TextEncoder, "pairs": PairEncoder, "chat": ChatEncoder}

# Below this many input bytes, loading a second encoder takes longer than it saves.
_ACCELERATE_FROM = 16_000_000


def choose_recipe(config: PackConfig, maps: Iterable[MapFunction] = ()) -> DatasetRecipe:
    return DatasetRecipe(
        command="pack",
        kind=config.kind,
        task_size=config.task_size,
        shard_size=config.shard_size,
        val_fraction=config.val_fraction,
        parse_special_tokens=config.parse_special_tokens,
        ignored_fields=tuple(sorted(set(config.ignore_field))),
        where=tuple(map(parse_condition, config.where)),
        maps=tuple(maps),
        extract=config.extract,
        html_field=config.html_field or "",
        **ENCODERS[config.kind].recipe_settings(config),
    )


def choose_tokenizer(config: PackConfig, warn: Callable[[str], None]) -> Tokenizer:
    names = ("bos", "eos", "add_tokens", "lowercase", "chat_template", "split_pattern")
    options = {name: getattr(config, name) for name in names}
    needs_eos = not ENCODERS[config.kind].uses_template
    tokenizer = resolve_tokenizer(config.tokenizer, needs_eos=needs_eos, warn=warn, **options)
    if _is_on_slow_library(tokenizer):
        warn(
            "The installed tokenizers is older than 1.0 and encodes about 40 times slower, with the same ids, wherever "
            "gigatoken cannot stand in for it. For the fast path: pip install --upgrade tokenizers"
        )
    return tokenizer


def choose_accelerator(config: PackConfig, tokenizer: Tokenizer, sample: list[str], size: int) -> Accelerator | None:
    """Give the accelerator where it is allowed, pays for `size` bytes of input, and agrees on the sample."""
    if config.engine == "reference" or config.parse_special_tokens or ENCODERS[config.kind].uses_template:
        return None
    # Where digits are split first, gigatoken is no faster than tokenizers 1.0.
    beats_fast_library = size >= _ACCELERATE_FROM and not splits_digits_first(getattr(tokenizer.engine, "spec", {}))
    if not (beats_fast_library or _is_on_slow_library(tokenizer)):
        return None
    return try_accelerator(tokenizer, sample)


def make_encoder(
    recipe: DatasetRecipe, tokenizer: Tokenizer, accelerator: Accelerator | None = None
) -> TokenizingEncoder:
    return ENCODERS[recipe.kind](recipe, tokenizer, (accelerator or tokenizer.engine).encode)


def _is_on_slow_library(tokenizer: Tokenizer) -> bool:
    return isinstance(tokenizer.engine, HuggingFace) and not is_fast_api()
