"""Put a job together: its curators, the columns that it carries over from the version it replaces, and its files."""

import shlex
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from formats.dataset import Dataset, Snapshot
from formats.dataset.layout import Layout
from formats.hashes import hash_bytes, hash_json
from pipelines.curate.curator import Context
from pipelines.curate.curators import Curation, PackConfig, chosen_curators
from pipelines.curate.dedup import Duplicates
from pipelines.curate.join import Join, plan_join
from pipelines.curate.language import Language
from pipelines.curate.measure import Measure
from pipelines.curate.repeated_lines import RepeatedLines
from pipelines.job.packing.replacing import KnownSource, check_replaces, is_rerun, known_sources
from pipelines.job.stage import PlannedJob, Stages, new_job
from pipelines.job.state import with_files
from schemas.curation_stages import CurationSettings
from schemas.errors import SettingsError
from schemas.job import Job, Task
from schemas.manifest import Manifest
from schemas.settings import Config
from schemas.stages import PackSettings
from schemas.units import some


class JobDraft:
    """A job while it is planned. `pack`, `import` and `curate` call `replace_current` before they `finish` it."""

    def __init__(self, layout: Layout, config: Config, context: Context) -> None:
        self._layout, self._overwrite = layout, getattr(config, "overwrite", False)
        self._source = source = context.dataset.manifest if context.dataset else None
        chosen = chosen_curators(config, context.command)
        measured = frozenset(source.column_names("measure") if source else ())
        self.curation = Curation(context._replace(measured=measured), chosen)
        selects_records = isinstance(config, PackConfig) and bool(config.where or config.maps)
        self.rewrites = context.command == "curate" or selects_records or bool(self.curation.context.settings)
        self._measures = set(source.provenance.measures if source else ())
        if context.share is None:
            self._measures.update(getattr(config, "measures", ()))
        self._carried: list[str] = []

    @property
    def is_curating(self) -> bool:
        return self.rewrites or bool(self.curation.planned)

    def replace_current(self, settings: dict[str, Any], sources: Sequence[KnownSource]) -> Manifest | None:
        """Refuse to replace another dataset. Return the current version, whose added columns a rerun keeps."""
        final, tokenizer = self._settings().applied_to(settings), self.curation.context.tokenizer.info
        current = check_replaces(self._layout, final, tokenizer, sources, self._overwrite)
        if current and self._source is None:
            _check_no_copy_returns(self._layout, current, final)
        if current and is_rerun(current, final):
            if missing := sorted({*current.provenance.measures} - self._measures):
                flags = msgspec.convert({"measures": missing}, Measure.Flags)
                if "language" in missing and not self.curation.context.has_language:
                    plan = Language.plan(Language.Flags(), self.curation.context)
                    self.curation.add(Language, plan, 0 if self._source else len(self.curation.planned))
                names = [plan.name for plan in self.curation.planned]
                before = [names.index(each.__name__) for each in (Language, RepeatedLines) if each.__name__ in names]
                place = max(before, default=-1) + 1
                self.curation.add(Measure, Measure.plan(flags, self.curation.context), place)
                self._measures.update(missing)
            self._carry_annotations(Snapshot(self._layout, current), sources)
        return current

    def finish(
        self, stages: Callable[[Job], Stages], tasks: Sequence[Task], packing: PackSettings | None = None
    ) -> PlannedJob:
        """`tasks` are those of the first stage."""
        settings: dict[str, Any] = msgspec.to_builtins(packing or {})
        plan = hash_bytes("".join(task.key for task in tasks).encode())
        if self.is_curating:
            curation = self._settings()
            settings["curation"], plan = msgspec.to_builtins(curation), hash_json([plan, curation.recipe])
        if self._carried:
            settings["carried"] = self._carried
        width, size = len(tasks), sum(task.size for task in tasks)
        if self._source:
            splits = self._source.splits.values()
            width, size = sum(split.shards for split in splits), sum(split.bytes for split in splits)
        job = new_job(stages, output=self._layout.root, plan=plan, width=width, size=size, settings=settings)
        return with_files(job, tasks, self.curation.context.tokenizer.stored_files(), self.curation.data)

    def _settings(self) -> CurationSettings:
        return CurationSettings(
            curators=self.curation.planned,
            rewrites=self.rewrites,
            measures=tuple(sorted(self._measures)),
            tokenizer=self.curation.context.tokenizer.info,
            overwrite=self._overwrite,
        )

    def _carry_annotations(self, current: Snapshot, sources: Sequence[KnownSource]) -> None:
        """Join the annotations by file and line. Those of a file that has changed may be of other records now."""
        inherited = self._source.column_names() if self._source else []
        made_anew = [name.lower() for name in self._settings().annotations]
        annotations = current.manifest.column_names("annotation")
        self._carried = [name for name in annotations if name not in inherited and name.lower() not in made_anew]
        if not self._carried:
            return
        import pyarrow as pa
        import pyarrow.compute as pc

        sizes = {source.name: source.size for source in sources}
        changed = [old.name for old in known_sources(current) if sizes.get(old.name, old.size) != old.size]
        if changed and not self._overwrite:
            raise SettingsError(
                f"{some(changed)} changed, so {self._layout.root}'s columns {', '.join(self._carried)} may no "
                "longer fit its lines. Give another --output, or --overwrite to leave them null there."
            )
        names = ["file", "line", "tokens", *self._carried]
        rows = pa.concat_tables(Dataset(current, split).columns(*names) for split in current.manifest.splits)
        rows = rows.filter(pc.invert(pc.is_in(rows["file"], pa.array(changed, pa.string()))))
        if len(rows):
            self.curation.add(Join, plan_join(rows, may_lose=self._overwrite), 0)


def _check_no_copy_returns(layout: Layout, current: Manifest, settings: dict[str, Any]) -> None:
    """A pack never tokenizes a blocked page, so the copies that were dropped as its duplicates would come back."""

    def block_lists(of: dict[str, Any]) -> list[Any]:
        return [curation["blocked_domains"] for curation in of.get("curation", []) if "blocked_domains" in curation]

    has_new_list = any(listed not in block_lists(current.settings) for listed in block_lists(settings))
    if has_new_list and not current.records.dropped_by.keys().isdisjoint(Duplicates.reasons):
        raise SettingsError(
            f"{layout.root} is deduplicated, and packing it again would bring back the copies of each page that "
            f"--block-domains now removes. To take pages down, run `tokenmill curate {shlex.quote(layout.root)} "
            "--block-domains FILE --output URL`. To filter the raw files anew, give another --output."
        )
