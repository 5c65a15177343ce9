"""All that comes before the first stage of `curate`, or of a `pack` that curates."""

import secrets

import msgspec

from formats.dataset import Snapshot
from formats.dataset.layout import Layout
from formats.hashes import hash_bytes, hash_json
from formats.storage import urls
from pipelines.curate.choice import Curation, choose_curation
from pipelines.encode.choice import choose_tokenizer
from pipelines.job.curating.opening import open_task
from pipelines.job.curating.places import items_path
from pipelines.job.packing.prepare import Warn, plan_pack
from pipelines.job.packing.replacing import check_replaces, known_sources
from pipelines.job.stage import PlannedJob
from schemas.curate import CurateConfig
from schemas.curation_stages import CurationSettings
from schemas.job import Job
from schemas.manifest import TokenizerInfo
from schemas.pack import PackConfig
from schemas.sources import Source

_FIRST_STAGES = ("opening:OPEN", "scan:SCAN")
_DEDUP_STAGES = ("linking:KEYS", "linking:LINKS", "decide:DECIDE")
_LAST_STAGES = ("rewrite:REWRITE", "commit:COMMIT")


def prepare_pack(config: PackConfig, sources: list[Source], warn: Warn) -> PlannedJob:
    tokenizer = choose_tokenizer(config, warn)
    curation = choose_curation(config, tokenizer, warn)
    planned = plan_pack(config, sources, tokenizer, curation.recipe.applied_to, warn)
    uncommitted = msgspec.structs.replace(planned.job, stages=planned.job.stages[:-1], width=len(planned.tasks))
    return _then_curated(planned._replace(job=uncommitted), curation, tokenizer.info, config.overwrite)


def prepare_curate(config: CurateConfig, url: str, warn: Warn) -> PlannedJob:
    """`url` names the very version to curate."""
    dataset, layout = Snapshot.open(url), Layout(urls.normalize(config.output))
    manifest, contents = dataset.manifest, dataset.tokenizer.stored_files()
    curation = choose_curation(config, dataset.tokenizer, warn)
    settings = curation.recipe.applied_to(manifest.settings)
    check_replaces(layout, settings, manifest.tokenizer, known_sources(dataset), config.overwrite)
    job = Job(
        name=secrets.token_hex(16),
        output=layout.root,
        stages=(),
        plan=manifest.id,
        files=tuple(contents),
        width=sum(split.shards for split in manifest.splits.values()),
        settings={},
    )
    planned = PlannedJob(job, [open_task(dataset.layout.root, manifest)], contents)
    return _then_curated(planned, curation, manifest.tokenizer, config.overwrite)


def _then_curated(planned: PlannedJob, curation: Curation, tokenizer: TokenizerInfo, overwrite: bool) -> PlannedJob:
    """Add the stages that curate to a job, with all that they need."""
    job, recipe = planned.job, curation.recipe
    stages = (*_FIRST_STAGES, *(_DEDUP_STAGES if recipe.dedup else ()), *_LAST_STAGES)
    against = tuple(snapshot.url for snapshot in curation.against)
    name = hash_bytes(curation.items) if curation.items else None
    settings = CurationSettings(recipe=recipe, against=against, items=name, tokenizer=tokenizer, overwrite=overwrite)
    items = {items_path(name): curation.items} if name else {}
    longer = msgspec.structs.replace(
        job,
        stages=(*job.stages, *(f"pipelines.job.curating.{stage}" for stage in stages)),
        plan=hash_json([job.plan, msgspec.to_builtins(recipe)]),
        files=(*job.files, *items),
        settings=job.settings | {"curation": msgspec.to_builtins(settings)},
    )
    return planned._replace(job=longer, contents={**planned.contents, **items})
