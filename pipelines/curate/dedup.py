"""`--dedup` and `--against`: drop copies."""

from typing import TYPE_CHECKING, Annotated, Any

from pipelines.curate.curator import Context, Curator, Plan, without_text
from schemas.curation_stages import USUAL_THRESHOLD, Dedup
from schemas.errors import SettingsError, TokenizerError, require_extra
from schemas.settings import Config, about

if TYPE_CHECKING:
    from formats.dataset import Snapshot
    from formats.tokenizer import Tokenizer

_LEAST_THRESHOLD = 0.3  # Below it, a band would be so short that unlike documents fill its buckets.


class Duplicates(Curator):
    """One batch cannot show a duplicate, so this curator has stages of its own, in `job/curating/deduplicate.py`."""

    class Flags(Config, frozen=True, kw_only=True):
        dedup: Annotated[Dedup | None, about("Drop copies of a document, or near copies as well.")] = None
        dedup_threshold: Annotated[
            float | None, about("With --dedup near: the Jaccard similarity from which a copy goes. Default: 0.75.")
        ] = None
        against: Annotated[
            tuple[str, ...], about("With --dedup: also drop what this dataset has. Repeatable.", names="dataset")
        ] = ()

        def __post_init__(self) -> None:
            if self.against and not self.dedup:
                raise SettingsError("--against needs to know which copies count. Add --dedup exact or --dedup near.")
            if self.dedup_threshold is None:
                return
            if self.dedup != "near":
                raise SettingsError("--dedup-threshold says how alike near copies are. Give --dedup near with it.")
            if not _LEAST_THRESHOLD <= self.dedup_threshold <= 1:
                raise SettingsError(
                    f"--dedup-threshold cannot be {self.dedup_threshold:g}. Give a share from {_LEAST_THRESHOLD} to 1, "
                    "such as 0.8."
                )

    reasons = ("exact-duplicate", "near-duplicate")

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        from formats.dataset import Snapshot

        require_extra("curate", "--dedup", "numba")
        by_id = {snapshot.manifest.id: snapshot for snapshot in map(Snapshot.open, flags.against)}
        ids = sorted(by_id)
        for name in ids:
            _check_comparable(by_id[name], flags.dedup, context)
        settings: dict[str, Any] = {"dedup": flags.dedup, **({"against": ids} if ids else {})}
        if flags.dedup_threshold not in (None, USUAL_THRESHOLD):
            settings["dedup_threshold"] = float(flags.dedup_threshold or 0)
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
