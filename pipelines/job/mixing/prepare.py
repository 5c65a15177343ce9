"""Plan a mixture's job: check that its datasets go together, and size its partitions and bundles."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

import msgspec
import numpy as np
from numpy.typing import NDArray

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.layout import Layout, columns_path
from formats.dataset.manifest import read_manifest
from formats.dataset.open import tokenizers_of
from formats.hashes import hash_bytes, hash_json
from formats.storage import urls
from formats.text import printable
from formats.tokenizer import Tokenizer
from formats.tokenizer.tokenizer import check_compatible
from pipelines.job.curating.opening import open_shard, places_of
from pipelines.job.mixing.bundles import BUNDLE, check_epochs, document_hashes, wanted_tokens
from pipelines.job.mixing.commit import CHECK_MIXED, COMMIT_MIXED
from pipelines.job.mixing.inputs import MergedSources, task_key
from pipelines.job.mixing.sampling import TENTHS
from pipelines.job.mixing.shuffle import SEND, WRITE
from pipelines.job.packing.replacing import check_replaces
from pipelines.job.stage import PlannedJob, Stages, new_job
from pipelines.job.state import with_files
from schemas.curation_stages import ShardPlace
from schemas.errors import DatasetError, SettingsError, TokenizerError
from schemas.job import Job
from schemas.manifest import TokenizerInfo
from schemas.mix import BundleTask, MixConfig, MixInput, MixSettings

# These decide a mixture's id. A partition has 16 MB, or a 4,000th of the mixture if that is more, and fits one shard.
_LEAST_PARTITION, _FEW_PARTITIONS = 16_000_000, 4000
_BUNDLES_A_PARTITION = 64  # So it draws on about as many shards, and needs as many reads.
_BUNDLES_A_TENTH = 256  # At least, of each dataset. A tenth then has its share of it to within 0.4%.
_SPARE_DOCUMENTS = 4096  # Offered beyond twice the need, so that a small mixture has enough lengths to choose from.


def stages(job: Job) -> Stages:
    return [BUNDLE, SEND, WRITE, CHECK_MIXED.stage, COMMIT_MIXED]


def prepare_mix(config: MixConfig, versions: list[str], warn: Callable[[str], None]) -> PlannedJob:
    """`versions` name the very versions to mix."""
    layout, datasets = Layout(urls.normalize(config.output)), list(map(Snapshot.open, versions))
    _check_go_together(layout, datasets, warn)
    settings, tokenizer = _settings(config, datasets), _widest_tokenizer(datasets)
    check_replaces(layout, settings.stored, tokenizer.info, MergedSources(datasets).known, config.overwrite)
    plan, numbers = _plan_of(settings), count()
    tasks = [
        BundleTask(
            index=(index := next(numbers)),
            key=task_key(plan, "bundle", index),
            size=shard.size,
            dataset=number,
            split=split,
            shard=shard,
            first_line=first_line,
            columns=files,
        )
        for number, dataset in enumerate(datasets)
        for split in sorted(dataset.manifest.splits)
        for (shard, first_line), files in zip(places_of(dataset, split), dataset.column_files[split], strict=True)
    ]
    validation = _validation_hashes(datasets)
    settings = msgspec.structs.replace(settings, validation=hash_bytes(validation) if validation else None)
    width, size = max(len(tasks), settings.partitions), sum(task.size for task in tasks)
    job = new_job(stages, output=layout.root, plan=plan, width=width, size=size, settings=msgspec.to_builtins(settings))
    return with_files(
        job, tasks, tokenizer.stored_files(), {settings.validation: validation} if settings.validation else {}
    )


def finished_mixture(config: MixConfig, datasets: Sequence[Snapshot]) -> Snapshot | None:
    """Find this very mixture in the output, with all its files. The job would shuffle again to learn as much."""
    layout = Layout(urls.normalize(config.output))
    try:
        current = read_manifest(layout)
        if current is None or current.provenance.plan != _plan_of(_settings(config, datasets)):
            return None
        mixture = Snapshot(layout, current)
        places = [place for split in current.splits for place, _ in places_of(mixture, split)]
        list(storage.in_parallel(lambda place: open_shard(place, current.tokenizer).hash, places, layout.root))
        names = [name for group in current.provenance.columns for name in mixture.files_of(group) if name]
        found = storage.in_parallel(storage.stat, [layout.url(columns_path(name)) for name in names], layout.root)
        return mixture if all(found) and mixture.tokenizer and mixture.sources and mixture.locations else None
    except DatasetError:
        return None


def _plan_of(settings: MixSettings) -> str:
    provenances = {each.name: each.manifest.provenance for each in settings.inputs}
    inputs = [(name, provenance.locations, provenance.columns) for name, provenance in provenances.items()]
    return hash_json([settings.stored, msgspec.to_builtins(inputs)])


def _settings(config: MixConfig, datasets: Sequence[Snapshot]) -> MixSettings:
    splits, tokenizer = [dataset.manifest.splits["train"] for dataset in datasets], _widest_tokenizer(datasets).info
    weights = [weight / max(config.weights) for weight in config.weights]
    settings = MixSettings(
        inputs=(),
        shares=tuple(float(f"{weight / sum(weights):.12g}") for weight in weights),
        tokens=config.tokens,
        seed=config.seed,
        shard_size=config.shard_size,
        tokenizer=tokenizer,
        partitions=0,
        partition_size=0,
        overwrite=config.overwrite,
    )
    wanted = wanted_tokens(settings, [split.tokens for split in splits])
    size = sum(wanted) * tokenizer.token_width
    partition_size = max(_LEAST_PARTITION, min(size // _FEW_PARTITIONS, config.shard_size * 9 // 10))
    partitions = TENTHS * (size // (TENTHS * partition_size) + 1)
    inputs, bundle_tokens = [], sum(wanted) // (partitions * _BUNDLES_A_PARTITION)
    for dataset, name, split, tokens in zip(datasets, config.names or _names(datasets), splits, wanted, strict=True):
        check_epochs(name, tokens, split.tokens)
        inputs.append(
            MixInput(
                root=dataset.layout.root,
                manifest=dataset.manifest,
                name=printable(name),
                offered=min(2 * tokens / split.tokens + _SPARE_DOCUMENTS / split.documents, 1),
                bundle_tokens=max(min(bundle_tokens, tokens // (TENTHS * _BUNDLES_A_TENTH)), 1),
            )
        )
    return msgspec.structs.replace(settings, inputs=tuple(inputs), partitions=partitions, partition_size=partition_size)


def _names(datasets: Sequence[Snapshot]) -> list[str]:
    """Name each dataset by its folder, with as many above it as tell them apart, or else with its number."""
    paths = [dataset.layout.root.partition("?")[0].split("/") for dataset in datasets]
    for depth in range(1, 4):
        names = ["/".join(path[-depth:]) for path in paths]
        if len({*names}) == len(names):
            return names
    return [f"{number}/{path[-1]}" for number, path in enumerate(paths, 1)]


def _widest_tokenizer(datasets: Sequence[Snapshot]) -> Tokenizer:
    def width(dataset: Snapshot) -> tuple[int, bool]:
        return dataset.manifest.tokenizer.vocab_size, bool(dataset.manifest.tokenizer.files)

    return max(datasets, key=width).tokenizer


def _check_go_together(layout: Layout, datasets: Sequence[Snapshot], warn: Callable[[str], None]) -> None:
    first, name = datasets[0].manifest, datasets[0].layout.root
    for dataset in datasets:
        if urls.is_same(dataset.layout.root, layout.root):
            raise SettingsError(f"--output {layout.root} is one of the datasets to mix. Give another folder.")
        if dataset.manifest.kind != first.kind:
            raise SettingsError(
                f"{name} holds {first.kind} and {dataset.layout.root} holds {dataset.manifest.kind}, and a dataset has "
                "one kind. Give both to `runner train`, whose --weights mix any kinds."
            )
    check_compatible(tokenizers_of(datasets), warn)
    templates = datasets[0].tokenizer.template_files
    for dataset in datasets:
        ours, theirs = first.tokenizer, dataset.manifest.tokenizer
        differing = {
            "EOS": ours.eos_id != theirs.eos_id,
            "BOS": bool(ours.files and theirs.files) and ours.bos_id != theirs.bos_id,
            "--lowercase": ours.lowercase != theirs.lowercase,
            "chat template": first.kind == "chat" and dataset.tokenizer.template_files != templates,
        }
        for what in filter(differing.get, differing):
            raise TokenizerError(
                f"{name} and {dataset.layout.root} differ in their {what}, and a dataset has one tokenizer. "
                "Pack them with the same."
            )


def _validation_hashes(datasets: Sequence[Snapshot]) -> bytes:
    def hashes_of(info: TokenizerInfo, place: ShardPlace) -> NDArray[np.uint64]:
        return document_hashes(open_shard(place, info), info)

    hashes = [np.empty(0, np.uint64)]
    for dataset in datasets:
        places = [place for place, _ in places_of(dataset, "val")] if "val" in dataset.manifest.splits else []
        hashes += storage.in_parallel(partial(hashes_of, dataset.manifest.tokenizer), places, dataset.layout.root, 8)
    return np.unique(np.concatenate(hashes)).tobytes()
