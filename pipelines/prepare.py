"""All that comes before the graph: settle the tokenizer, check a sample, plan the tasks, and store the job."""

import secrets
from collections.abc import Callable, Sequence

from formats import storage, urls
from formats.layout import Layout, hash_bytes
from formats.peers.arrays import even_edges
from formats.tokenizer import Tokenizer
from formats.tokenizer.engines import HuggingFace, is_fast_api
from formats.tokenizer.resolve import resolve_tokenizer
from pipelines import importing, stages
from pipelines.accelerator import Accelerator, try_accelerator
from pipelines.commit import check_replaces
from pipelines.fidelity import loss_warning
from pipelines.kinds import text_kind
from pipelines.plan import cut_records, plan_tasks
from pipelines.sample import Sample, draw_sample
from schemas.job import Job, Recipe, Source, dump
from schemas.manifest import Frozen
from schemas.pack import ImportConfig, JobConfig, PackConfig

# The graph holds the plan as this many byte ranges at most, so a job request stays small at any size.
_MOST_SLICES = 2048
# Below this, loading a second encoder takes longer than it saves.
_ACCELERATE_FROM = 16_000_000


class Prepared(Frozen, frozen=True, kw_only=True):
    job: Job
    slices: list[tuple[int, int]]


def pack_recipe(config: PackConfig) -> Recipe:
    fields = {
        "text": (config.text_field,),
        "pairs": (config.input_field, config.target_field),
        "chat": (config.messages_field,) if config.messages_field else (),
    }
    return Recipe(
        command="pack",
        kind=config.kind,
        task_size=config.task_size,
        shard_size=config.shard_size,
        fields=fields[config.kind],
        roles=dict(sorted(role.partition("=")[::2] for role in config.roles)) if config.kind == "chat" else {},
        val_fraction=config.val_fraction,
    )


def pack_tokenizer(config: PackConfig, warn: Callable[[str], None]) -> Tokenizer:
    options = {name: getattr(config, name) for name in ("bos", "eos", "add_tokens", "lowercase", "chat_template")}
    tokenizer = resolve_tokenizer(config.tokenizer, needs_eos=config.kind != "chat", **options)
    if isinstance(tokenizer.engine, HuggingFace) and not is_fast_api():
        warn(
            "The installed tokenizers is older than 1.0 and encodes about 40 times slower, with the same ids, wherever "
            "gigatoken cannot stand in for it. For the fast path: pip install --upgrade tokenizers"
        )
    return tokenizer


def accelerator_for(config: PackConfig, tokenizer: Tokenizer, sample: Sample, size: int) -> Accelerator | None:
    worthwhile = size >= _ACCELERATE_FROM or (isinstance(tokenizer.engine, HuggingFace) and not is_fast_api())
    if config.engine == "reference" or config.kind == "chat" or not worthwhile:
        return None
    return try_accelerator(tokenizer, sample.texts)


def prepare(config: JobConfig, sources: Sequence[Source], warn: Callable[[str], None]) -> Prepared:
    layout, accelerator = Layout(urls.normalize(config.output)), None
    if isinstance(config, ImportConfig):
        tokenizer = importing.import_tokenizer(config)
        recipe, sources, cut = importing.plan_import(config, sources, tokenizer.info)
    else:
        assert isinstance(config, PackConfig)
        tokenizer, recipe, cut = pack_tokenizer(config, warn), pack_recipe(config), cut_records
    check_replaces(layout, recipe, tokenizer.info, sources, config.overwrite)
    if isinstance(config, PackConfig):
        sample = draw_sample(sources, text_kind(recipe, tokenizer), config.max_record_size, thorough=False)
        if config.on_error == "skip" and config.max_rejected < 0.5:
            sample.refuse_if_all_bad()
        if warning := loss_warning(tokenizer, sample.texts):
            warn(warning)
        accelerator = accelerator_for(config, tokenizer, sample, sum(source.size for source in sources))

    tasks = plan_tasks(sources, recipe, tokenizer.info.fingerprint, cut)
    if isinstance(config, ImportConfig):
        importing.warn_if_open_ended(config, tasks[0].pieces[0], tokenizer.info.eos_id, warn)
    lines = [dump(task) + b"\n" for task in tasks]
    job = Job(
        name=secrets.token_hex(16),
        output=layout.root,
        recipe=recipe,
        tokenizer=tokenizer.info,
        plan=hash_bytes("".join(task.key for task in tasks).encode()),
        tasks=len(tasks),
        size=sum(task.size for task in tasks),
        skip_errors=config.on_error == "skip",
        max_rejected=config.max_rejected,
        max_record_size=config.max_record_size,
        overwrite=config.overwrite,
        accelerate=accelerator is not None,
    )
    storage.write(layout.job(job.name, "tasks"), b"".join(lines))
    storage.write(layout.job(job.name, "json"), dump(job))
    tokenizer.save(layout)
    stages.remember(job, tokenizer, accelerator)
    slices, at = [], 0
    for start, stop in even_edges(len(lines), _MOST_SLICES, 1):
        slices.append((at, at := at + sum(map(len, lines[start:stop]))))
    return Prepared(job=job, slices=slices)
