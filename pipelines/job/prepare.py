"""The stages of each command's job, and all that comes before the first: the tokenizer, a sample and the plan."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from formats.dataset import Snapshot
from formats.dataset.layout import Layout
from formats.hashes import hash_json
from formats.peers import read_documents
from formats.storage import urls
from formats.tokenizer import Tokenizer
from formats.tokenizer.resolve import resolve_tokenizer
from pipelines.curate.curator import Context
from pipelines.curate.curators import AnnotateConfig, CurateConfig, PackConfig
from pipelines.curate.fields import check_kept
from pipelines.curate.mask import masked_for
from pipelines.curate.selector import Selector, UserFunction, absence_message
from pipelines.encode.choice import choose_accelerator, choose_recipe, choose_tokenizer, make_encoder
from pipelines.encode.encoder import TokenizingEncoder
from pipelines.encode.fidelity import loss_warning
from pipelines.encode.sample import draw_sample
from pipelines.job.curating.commit import CHECK_CURATED, COMMIT_COLUMNS, COMMIT_CURATED
from pipelines.job.curating.count_lines import COUNT_LINES, SUM_LINES
from pipelines.job.curating.cut import RANKING
from pipelines.job.curating.deduplicate import DEDUPLICATE
from pipelines.job.curating.opening import OPEN, open_task
from pipelines.job.curating.rewrite import REWRITE
from pipelines.job.curating.scan import SCAN
from pipelines.job.draft import JobDraft
from pipelines.job.packing import shards
from pipelines.job.packing.commit import COMMIT, tokenizing_stages
from pipelines.job.packing.plan import bounded_task_size, cut_chats, plan_tasks
from pipelines.job.packing.replacing import as_known, known_sources
from pipelines.job.stage import PlannedJob, Stages
from pipelines.process import UserProcesses
from pipelines.read.pages import extractor_versions, has_pages
from pipelines.read.pieces import cut_records
from pipelines.read.token_files import TokenSources
from schemas.curation_stages import CurationSettings
from schemas.job import Job
from schemas.manifest import Manifest
from schemas.pack import ImportConfig, JobConfig
from schemas.sources import Piece, Source
from schemas.stages import DatasetRecipe, MapFunction, PackSettings

# It goes up when a correction changes what `--where` or `--map` makes of a record, so that no earlier task is reused.
_SELECTION_VERSION = 3

Warn = Callable[[str], None]


def stages(job: Job) -> Stages:
    """List a job's stages. Its settings have a `recipe` if it tokenizes, and a `curation` if it has curators."""
    tokenizing = tokenizing_stages(job) if "recipe" in job.settings else []
    if "curation" not in job.settings:
        return [*tokenizing, COMMIT]
    settings = CurationSettings.of(job)
    if not settings.rewrites:
        return [*tokenizing, OPEN, SCAN, CHECK_CURATED.stage, COMMIT_COLUMNS]
    counting: Stages = [COUNT_LINES, SUM_LINES] if settings.max_line_repeats else []
    deduplicating = DEDUPLICATE if settings.dedup else []
    ranking = RANKING if settings.top else []
    return [*tokenizing, OPEN, *counting, SCAN, *deduplicating, *ranking, REWRITE, CHECK_CURATED.stage, COMMIT_CURATED]


def prepare_curate(config: CurateConfig, url: str, warn: Warn) -> PlannedJob:
    """`url` names the very version to curate."""
    dataset, layout = Snapshot.open(url), Layout(urls.normalize(config.output))
    draft = JobDraft(layout, config, Context("curate", dataset.tokenizer, dataset, warn))
    draft.replace_current(dataset.manifest.settings, list(known_sources(dataset)))
    return draft.finish(stages, [open_task(dataset.layout.root, dataset.manifest)])


def prepare_annotate(config: AnnotateConfig, url: str, warn: Warn) -> PlannedJob:
    dataset, share = Snapshot.open(url), None if config.sample == 1 else config.sample
    draft = JobDraft(dataset.layout, config, Context("annotate", dataset.tokenizer, dataset, warn, share=share))
    return draft.finish(stages, [open_task(dataset.layout.root, dataset.manifest)])


def prepare_pack(config: PackConfig, sources: list[Source], warn: Warn) -> PlannedJob:
    if not config.maps:
        return _plan_pack(config, sources, warn, None)
    with contextlib.ExitStack() as on_failure:
        processes = on_failure.enter_context(contextlib.closing(UserProcesses("--map")))
        planned = _plan_pack(config, sources, warn, processes)
        on_failure.pop_all()
    return planned._replace(tools=processes)


def _plan_pack(config: PackConfig, sources: list[Source], warn: Warn, processes: UserProcesses | None) -> PlannedJob:
    layout, tokenizer = Layout(urls.normalize(config.output)), choose_tokenizer(config, warn)
    draft = JobDraft(
        layout, config, Context("pack", tokenizer, None, warn, kind=config.kind, has_pages=has_pages(sources))
    )
    recipe = choose_recipe(config, processes.call(_identities, config.maps) if processes else ())
    if draft.rewrites:  # Its shards are cut anew, so the size of its tasks decides no id.
        recipe = msgspec.structs.replace(recipe, task_size=bounded_task_size(recipe.task_size, sources))
    encoder = make_encoder(recipe, tokenizer)
    check_kept(config.keep_fields, encoder.text_paths, warn)
    current = draft.replace_current(msgspec.to_builtins(recipe), list(as_known(sources)))
    earlier_fields = current.provenance.kept_fields if current and not config.overwrite else ()
    kept = tuple(dict.fromkeys((*earlier_fields, *config.keep_fields)))
    if current and _has_older_encoding(current, recipe, encoder.version):
        warn(
            f"{layout.root} was packed with version {current.provenance.encoding} of the {recipe.kind} encoding, and "
            f"in version {encoder.version} {encoder.corrections}. So all its tasks are done again, and its id may "
            f"change. The old version still opens as {layout.root}#{current.id}."
        )
    if processes:
        texts = processes.call(_mapped_sample, config, recipe, sources, hear=warn)
    else:
        texts = _checked_sample(config, recipe, sources, encoder, warn)
    if warning := loss_warning(tokenizer, texts):
        warn(warning)
    size = sum(source.size for source in sources)
    accelerator = choose_accelerator(config, tokenizer, texts, size)
    cut = cut_chats if encoder.uses_template else cut_records
    tasks = plan_tasks(sources, recipe, tokenizer.info.fingerprint, cut, encoder.version)
    early_curators = [plan for plan in draft.curation.planned if plan.works_on != "documents"]
    if recipe.where or recipe.maps or kept or early_curators:
        curators = msgspec.to_builtins(early_curators)
        selection = hash_json([_SELECTION_VERSION, kept, curators, *extractor_versions(sources)])
        tasks = [msgspec.structs.replace(task, key=hash_json([task.key, selection])) for task in tasks]
    settings = _pack_settings(
        config,
        recipe,
        tokenizer,
        accelerate=accelerator is not None,
        encoding=encoder.version,
        stops_at_dropped=config.on_dropped_content == "fail",
        kept_fields=kept,
        spares_cache=size >= shards.SPARE_CACHE_FROM and not draft.is_curating,
    )
    if accelerator and not processes:
        encoder = make_encoder(recipe, tokenizer, accelerator)
    return draft.finish(stages, tasks, settings)._replace(tools=encoder)


def _checked_sample(
    config: PackConfig, recipe: DatasetRecipe, sources: list[Source], encoder: TokenizingEncoder, warn: Warn
) -> list[str]:
    """Look for mistakes in a sample, and give its texts."""
    selector = Selector.of(encoder, recipe, config.keep_fields)
    sample = draw_sample(sources, encoder, selector.parser, config.max_record_size, thorough=False)
    sample.edit(partial(masked_for, config))
    if selector.absent_fields and sample.read:  # Only the whole job can show that no record has it.
        warn(absence_message(selector.absent_fields, "in a sample", sources, recipe))
    if config.on_error == "skip" and config.max_rejected < 0.5:
        sample.refuse_if_all_bad()
    if recipe.kind == "text" and (warning := sample.spelled_warning(encoder)):  # The other kinds count in each record.
        warn(warning)
    if warning := sample.html_warning(recipe):
        warn(warning)
    return sample.texts


def _identities(names: tuple[str, ...], warn: Warn) -> list[MapFunction]:
    return [UserFunction(name).identity for name in names]


def _mapped_sample(config: PackConfig, recipe: DatasetRecipe, sources: list[Source], warn: Warn) -> list[str]:
    tokenizer = choose_tokenizer(config, lambda message: None)  # The caller has chosen it too, and has warned.
    return _checked_sample(config, recipe, sources, make_encoder(recipe, tokenizer), warn)


def _has_older_encoding(current: Manifest, recipe: DatasetRecipe, version: int) -> bool:
    is_alike = current.kind == recipe.kind and current.settings.get("command") == recipe.command
    return is_alike and current.provenance.encoding < version


def prepare_import(config: ImportConfig, sources: list[Source], warn: Warn) -> PlannedJob:
    tokenizer = _import_tokenizer(config, warn)
    found = TokenSources(sources, tokenizer.info)
    shared = {name: getattr(config, name) for name in ("task_size", "shard_size", "val_fraction", "append_eos")}
    recipe = DatasetRecipe(command="import", kind=found.kind(), fields=(config.ids_field,), **shared)
    draft = JobDraft(Layout(urls.normalize(config.output)), config, Context("import", tokenizer, None, warn))
    draft.replace_current(msgspec.to_builtins(recipe), list(as_known(found.sources)))
    tasks = plan_tasks(found.sources, recipe, tokenizer.info.fingerprint, found.cut)
    if not config.append_eos:
        _warn_if_open_ended(tasks[0].pieces[0], tokenizer.info.eos_id, config.max_record_size, warn)
    return draft.finish(stages, tasks, _pack_settings(config, recipe, tokenizer, accelerate=False))


def _pack_settings(config: JobConfig, recipe: DatasetRecipe, tokenizer: Tokenizer, **others: Any) -> PackSettings:
    limits = {name: getattr(config, name) for name in ("max_rejected", "max_record_size", "overwrite")}
    return PackSettings(
        recipe=recipe, tokenizer=tokenizer.info, skip_errors=config.on_error == "skip", **limits, **others
    )


def _import_tokenizer(config: ImportConfig, warn: Warn) -> Tokenizer:
    if config.tokenizer is not None:
        return resolve_tokenizer(config.tokenizer, eos=config.eos, warn=warn)
    assert config.vocab_size is not None
    return Tokenizer.stand_in(config.vocab_size, config.eos_id)


def _warn_if_open_ended(piece: Piece, eos: int | None, max_record: int, warn: Warn) -> None:
    """Warn where a token file's first documents lack EOS, since a model that sees none never learns to stop."""
    if eos is None or piece.token_file is None or piece.token_file["format"] == "llmc":
        return
    documents = next(read_documents(piece, max_record), None)
    if documents is None or not len(documents.tokens):
        return
    if eos not in documents.tokens[documents.offsets[1:] - 1]:
        warn(f"The first documents of {piece.source.name} do not end in EOS (id {eos}). --append-eos adds it.")
