"""From the flags that curate to a recipe, with the datasets and the benchmarks that it names."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from formats.dataset import Snapshot
from formats.tokenizer import Tokenizer
from formats.tokenizer.spelling import spelling_of
from formats.tokenizer.tokenizer import check_compatible
from schemas.curate import CurationFlags, curates_tokens
from schemas.curation_stages import CurationRecipe
from schemas.errors import TokenizerError, require_extra
from schemas.rules import thresholds_of


class Curation(NamedTuple):
    """`against` has a dataset for each of the recipe's ids, and `items` the benchmarks in their stored form."""

    recipe: CurationRecipe
    against: list[Snapshot]
    items: bytes


def require_numba(flags: CurationFlags) -> None:
    if curates_tokens(flags):
        require_extra("curate", "Curation", "numba")


def choose_curation(flags: CurationFlags, tokenizer: Tokenizer, warn: Callable[[str], None]) -> Curation:
    by_id = {snapshot.manifest.id: snapshot for snapshot in map(Snapshot.open, flags.against)}
    against = [by_id[name] for name in sorted(by_id)]
    recipe = CurationRecipe(
        sample=None if flags.sample == 1 else flags.sample,
        min_tokens=flags.min_tokens or 0,
        max_tokens=flags.max_tokens,
        thresholds=thresholds_of(flags.filters, flags.filter_options),
        dedup=flags.dedup,
        against=tuple(sorted(by_id)),
    )
    if (recipe.reads_text or flags.decontaminate) and not tokenizer.files:
        raise _without_text("The dataset")
    items = b""
    if flags.decontaminate:
        from pipelines.curate.benchmark_items import read_benchmarks  # It brings numba.

        benchmarks, items = read_benchmarks(flags.decontaminate, flags.decontaminate_field, tokenizer, warn)
        recipe = msgspec.structs.replace(recipe, benchmarks=benchmarks)
    if recipe.thresholds and b"\n" not in spelling_of(tokenizer).of(tokenizer.encode("a\nb")):
        warn(
            "This tokenizer does not keep line breaks, and the filters read the tokens, so they see each document as "
            "one line. Their rules on lines and paragraphs will not do what they should."
        )
    for snapshot in against:
        _check_comparable(snapshot, tokenizer, recipe, warn)
    return Curation(recipe, against, items)


def _check_comparable(
    other: Snapshot, tokenizer: Tokenizer, recipe: CurationRecipe, warn: Callable[[str], None]
) -> None:
    name = f"--against {other.layout.root}"
    if recipe.dedup == "near" and not other.manifest.tokenizer.files:
        raise _without_text(name)
    if _gives_same_ids(tokenizer, other.tokenizer):
        return
    if recipe.dedup == "exact":
        raise TokenizerError(
            f"{name} has another tokenizer, BOS or EOS, so no document's tokens can be the same. "
            "Use --dedup near, which compares words."
        )
    warn(f"{name} has another tokenizer, BOS or EOS, so its documents of under 5 words can match none.")


def _gives_same_ids(one: Tokenizer, other: Tokenizer) -> bool:
    try:
        check_compatible({"one": one, "other": other}, warn=lambda message: None)
    except TokenizerError:
        return False
    return all(one.info[name] == other.info[name] for name in ("bos_id", "eos_id", "lowercase"))


def _without_text(subject: str) -> TokenizerError:
    return TokenizerError(
        f"{subject} was imported without its tokenizer, so it has no text to read. Import it again with --tokenizer, "
        "or keep to --min-tokens, --max-tokens and --dedup exact."
    )
