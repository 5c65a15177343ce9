"""The last stage of `mix`: write the tables and the manifest, and remove the copy that the shuffle made."""

from collections import defaultdict
from dataclasses import replace

from formats import storage
from formats.dataset.columns import with_groups, with_provenance, without_columns
from formats.dataset.layout import Layout
from formats.dataset.manifest import with_id
from formats.tokenizer import Tokenizer
from pipelines.job.mixing.bundles import BUNDLE, training_receipts, wanted_tokens
from pipelines.job.mixing.inputs import Mixture, source_column
from pipelines.job.mixing.shuffle import SEND, WRITE
from pipelines.job.packing import commit
from pipelines.job.packing.check import FileCheck
from pipelines.job.packing.counts import PlacedShard, added_unknowns, read_source_counts
from pipelines.job.packing.replacing import check_replaces
from pipelines.job.packing.shards import adds_up
from pipelines.job.stage import Earlier, TaskContext
from schemas.errors import DatasetError
from schemas.job import Job
from schemas.manifest import Manifest, MixedDataset, Provenance, Records
from schemas.mix import MixSettings
from schemas.stages import CommitReceipt, PackSummary
from schemas.train import USEFUL_EPOCHS

_SHARE_TOLERANCE = 0.001


def _run(task: commit.CommitTask, context: TaskContext) -> CommitReceipt:
    job, earlier, mixture = context.job, task.earlier, Mixture(context.job)
    layout, settings = Layout(job.output), mixture.settings
    CHECK_MIXED.finish(job, earlier)
    Tokenizer.load(layout.root, settings.tokenizer)  # Reading its files checks them.
    manifest = _write_tables(job, earlier, mixture)
    # Once more, since another job may have committed while this one ran.
    current = check_replaces(layout, settings.stored, settings.tokenizer, mixture.sources.known, settings.overwrite)
    if current and current.id == manifest.id:  # It keeps the columns that `annotate` has given it.
        current = with_provenance(without_columns(current, current.provenance.mixed_columns), measures=())
        manifest = with_provenance(
            manifest, columns=with_groups(current, manifest.provenance.columns).provenance.columns
        )
    warnings = commit.publish_version(job, current, manifest)
    receipts = [*earlier[BUNDLE].receipts, *earlier[SEND].receipts]
    sent = [layout.url(path) for receipt in receipts for path in receipt.files]
    list(storage.in_parallel(storage.delete, sent, layout.root))
    read = sum(each.size for each in earlier[SEND].tasks)
    return commit.commit_receipt(task, manifest, PackSummary(input_bytes=read), warnings)


def _write_tables(job: Job, earlier: Earlier, mixture: Mixture) -> Manifest:
    layout, settings, written, sources = Layout(job.output), mixture.settings, earlier[WRITE], mixture.sources
    shards: dict[str, list[PlacedShard]] = defaultdict(list)
    for shard in (shard for receipt in written.receipts for shard in receipt.shards):
        shards[shard.split].append((shard, 0))
    by_source = read_source_counts(layout, [task.key for task in written.tasks], sources.lines)
    entries = [shard for placed in shards.values() for shard, _ in placed]
    sent = sum(task.size for task in earlier[SEND].tasks) // settings.tokenizer.token_width
    if not adds_up(by_source, entries) or sent != sum(shard.tokens for shard in entries):
        raise DatasetError(
            "The shards do not hold the documents that were chosen, so nothing was committed. "
            f"Delete {layout.url('receipts')} and run the command again."
        )
    documents, kind = sum(shard.documents for shard in entries), mixture.manifests[0].kind
    unknown = sum(receipt.unknown_tokens for receipt in written.receipts)
    unknown -= documents * added_unknowns(settings.tokenizer, kind)
    manifest = Manifest(
        id="",
        kind=kind,
        splits={split: commit.write_split(layout, shards[split]) for split in sorted(shards)},
        records=Records(read=documents, kept=documents, empty=0, rejected=0),
        repaired_records=0,
        unknown_tokens=max(unknown, 0) if any(each.unknown_tokens for each in mixture.manifests) else 0,
        tokenizer=settings.tokenizer,
        settings=settings.stored,
        sources=commit.write_sources(layout, [source.name for source in sources.known], by_source),
        rejects=None,
        mixture=_mixed_datasets(settings, earlier),
        provenance=Provenance(
            sequence=1,
            plan=job.plan,
            locations=commit.write_locations(layout, sources.known),
            commits={name: at for each in mixture.manifests for name, at in each.provenance.commits.items()},
            encoding=min(each.provenance.encoding for each in mixture.manifests),
            columns=commit.write_column_groups(layout, shards, ()),
            measures=tuple(sorted(set.intersection(*({*each.provenance.measures} for each in mixture.manifests)))),
            mixed_names=tuple(each.name for each in settings.inputs),
            source_column=source_column(mixture.manifests),
            mixed_columns=(*mixture.columns, source_column(mixture.manifests)),
        ),
    )
    return with_id(manifest)


def _mixed_datasets(settings: MixSettings, earlier: Earlier) -> tuple[MixedDataset, ...]:
    written, bundled = earlier[WRITE], training_receipts(earlier[BUNDLE], len(settings.inputs))
    training = [each for task, each in zip(written.tasks, written.receipts, strict=True) if task.split == "train"]
    available = [sum(receipt.tokens for receipt in receipts.values()) for receipts in bundled]
    return tuple(
        MixedDataset(
            id=settings.inputs[number].manifest.id,
            available_tokens=available[number],
            wanted_tokens=wanted,
            tokens=sum(receipt.tokens[number] for receipt in training),
            documents=sum(receipt.documents[number] for receipt in training),
            own_repeats=settings.inputs[number].manifest.repeats,
            validation_copies=sum(receipt.validation_copies for receipt in bundled[number].values()),
        )
        for number, wanted in enumerate(wanted_tokens(settings, available))
    )


def mixture_warnings(manifest: Manifest) -> list[str]:
    """Tell what in a new mixture may not be what its user meant."""
    if not manifest.mixed:
        return []
    warnings, total = [], sum(each.wanted_tokens for each in manifest.mixed.values())
    for name, mixed in manifest.mixed.items():
        if mixed.epochs > USEFUL_EPOCHS:
            warnings.append(
                f"{name} is repeated {mixed.epochs:,.1f} times to fill its share. Past {USEFUL_EPOCHS} times, repeated "
                "text adds little. Lower its weight or --tokens."
            )
        if abs(mixed.tokens - mixed.wanted_tokens) > _SHARE_TOLERANCE * total:
            warnings.append(
                f"{name} has {mixed.tokens:,} tokens where its weight asks for {mixed.wanted_tokens:,}, since no "
                "document is cut. More --tokens would come nearer."
            )
        if mixed.validation_copies:
            warnings.append(
                f"{mixed.validation_copies:,} of the training documents of {name} are left out, since validation has "
                "the same text."
            )
    if (column := manifest.provenance.source_column) != "source":
        warnings.append(f"A dataset has its own column `source`, so each document's dataset is in `{column}`.")
    return warnings


CHECK_MIXED = FileCheck("Check", (WRITE,), lambda job: MixSettings.of(job).tokenizer)
COMMIT_MIXED = replace(commit.COMMIT, run=_run, needs=(BUNDLE, SEND, WRITE, CHECK_MIXED.stage))
