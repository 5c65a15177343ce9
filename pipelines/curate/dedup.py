"""`--dedup` and `--against`: drop copies."""

from typing import TYPE_CHECKING, Annotated

from pipelines.curate.curator import Context, Curator, Plan, without_text
from schemas.curation_stages import Dedup
from schemas.errors import SettingsError, TokenizerError, require_extra
from schemas.settings import Config, about

if TYPE_CHECKING:
    from formats.dataset import Snapshot
    from formats.tokenizer import Tokenizer


class Duplicates(Curator):
    """One batch cannot show a duplicate, so this curator has stages of its own, in `job/curating/deduplicate.py`."""

    class Flags(Config, frozen=True, kw_only=True):
        dedup: Annotated[Dedup | None, about("Drop copies of a document, or near copies as well.")] = None
        against: Annotated[tuple[str, ...], about("With --dedup: also drop what this dataset has. Repeatable.")] = ()

        def __post_init__(self) -> None:
            if self.against and not self.dedup:
                raise SettingsError("--against needs to know which copies count. Add --dedup exact or --dedup near.")

    reasons = ("exact-duplicate", "near-duplicate")

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        from formats.dataset import Snapshot

        require_extra("curate", "--dedup", "numba")
        by_id = {snapshot.manifest.id: snapshot for snapshot in map(Snapshot.open, flags.against)}
        ids = sorted(by_id)
        for name in ids:
            _check_comparable(by_id[name], flags.dedup, context)
        settings = {"dedup": flags.dedup, **({"against": ids} if ids else {})}
        return Plan(settings, {"urls": [by_id[name].url for name in ids]}, reads_text=flags.dedup == "near")


def _check_comparable(other: "Snapshot", dedup: Dedup | None, context: Context) -> None:
    name = f"--against {other.layout.root}"
    if dedup == "near" and not other.manifest.tokenizer.files:
        raise without_text(name)
    if _gives_same_ids(context.tokenizer, other.tokenizer):
        return
    if dedup == "exact":
        raise TokenizerError(
            f"{name} has another tokenizer, BOS or EOS, so no document's tokens can be the same. "
            "Use --dedup near, which compares words."
        )
    context.warn(f"{name} has another tokenizer, BOS or EOS, so its documents of under 5 words can match none.")


def _gives_same_ids(one: "Tokenizer", other: "Tokenizer") -> bool:
    from formats.tokenizer.tokenizer import check_compatible

    try:
        check_compatible({"one": one, "other": other}, warn=lambda message: None)
    except TokenizerError:
        return False
    return all(one.info[name] == other.info[name] for name in ("bos_id", "eos_id", "lowercase"))
