"""Build the manifest from the receipts, and commit it. Until the last write the earlier version stands whole."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import msgspec
import xxhash

from formats import storage, tables
from formats.dataset import Snapshot
from formats.layout import Layout
from formats.manifest import read_manifest, with_id, write_manifest
from formats.tables import LocationTable
from pipelines.inputs import some
from schemas.errors import DamagedError, DatasetError, InputError, SettingsError
from schemas.job import Job, Outcome, Receipt, Recipe, Reject, ShardEntry, Source, Tally, Task, dump, load
from schemas.manifest import Manifest, Provenance, Records, Split, TokenizerInfo
from schemas.settings import differences


def check_replaces(
    layout: Layout, recipe: Recipe, tokenizer: TokenizerInfo, sources: Sequence[Source], overwrite: bool
) -> Manifest | None:
    """The current version, after refusing to replace it with anything but an extension of itself."""
    try:
        current = read_manifest(layout)
    except DamagedError:
        if overwrite:
            return None
        raise
    if current is None or overwrite:
        return current
    remedy = "Give another --output, or replace it with --overwrite."
    saved = _described(current.settings, current.tokenizer)
    if changes := differences(saved, _described(msgspec.to_builtins(recipe), tokenizer)):
        raise SettingsError(f"{layout.root} was made with another tokenizer or other settings:\n{changes}\n{remedy}")
    snapshot = Snapshot(layout, current)
    old = snapshot.table(current.provenance.locations, LocationTable.decode)
    here = set(map(_location, sources))
    # A corpus that was moved is known by its names and sizes.
    moved = {(source.name, source.size, source.split) for source in sources}
    rows = zip(snapshot.sources.name, old.size.tolist(), old.split, old.hash, strict=True)
    if dropped := [
        name for name, size, split, at in rows if bytes(at) not in here and (name, size, split) not in moved
    ]:
        raise SettingsError(
            f"{layout.root} holds sources that this run would drop or move to another split: {some(dropped)}. "
            f"INPUT is always the whole dataset, so name them too. Otherwise: {remedy}"
        )
    return current


def commit(job: Job, tasks: Sequence[Task], receipts: Mapping[int, Receipt]) -> Outcome:
    """`receipts` maps each task's index to its receipt."""
    layout = Layout(job.output)
    if missing := len(tasks) - len(receipts):
        raise DatasetError(f"{missing:,} tasks returned no receipt, so nothing was committed. Run the command again.")
    sources: list[Source] = []
    tallies: list[Tally] = []
    shards: dict[str, list[tuple[ShardEntry, int]]] = {}
    with_rejects: list[tuple[Task, list[int]]] = []
    total = Tally()
    for task in tasks:
        receipt, starts, rejected = receipts[task.index], [], total.rejected
        for shard in receipt.shards:
            shards.setdefault(shard.split, []).append((shard, total.lines))
        for piece, tally in zip(task.pieces, receipt.tallies, strict=True):
            if not piece.start:
                sources.append(piece.source)
                tallies.append(Tally())
            starts.append(tallies[-1].lines)
            tallies[-1].add(tally)
            total.add(tally)
        if total.rejected > rejected:
            with_rejects.append((task, starts))

    read = total.documents + total.empty + total.rejected
    records = Records(read=read, kept=total.documents, empty=total.empty, rejected=total.rejected)
    _check_counts(job, records, "train" in shards, _rejects(layout, with_rejects[:1]))
    _check_present(layout, shards)
    # Once more, since another job may have committed while this one ran.
    current = check_replaces(layout, job.recipe, job.tokenizer, sources, job.overwrite)
    source_columns = {name: [getattr(tally, name) for tally in tallies] for name in ("lines", "documents", "tokens")}
    source_names = tables.encode_names([source.name for source in sources])
    locations: dict[str, Any] = {
        "hash": b"".join(map(_location, sources)),
        "size": [source.size for source in sources],
        "split": tables.encode_names([source.split for source in sources]),
    }
    manifest = Manifest(
        id="",
        kind=job.recipe.kind,
        splits={split: _write_split(layout, shards[split]) for split in sorted(shards)},
        records=records,
        repaired_records=total.repaired,
        unknown_tokens=total.unknown_tokens,
        tokenizer=job.tokenizer,
        settings=msgspec.to_builtins(job.recipe),
        sources=layout.put_table(tables.encode({"name": source_names, **source_columns})),
        rejects=_write_rejects(layout, with_rejects) if with_rejects else None,
        provenance=Provenance(sequence=1, plan=job.plan, locations=layout.put_table(tables.encode(locations))),
    )
    manifest = with_id(manifest)
    if current:
        sequence = current.provenance.sequence + (current.id != manifest.id)
        provenance = msgspec.structs.replace(manifest.provenance, sequence=sequence)
        manifest = msgspec.structs.replace(manifest, provenance=provenance)
    write_manifest(layout, manifest)
    run = sum(receipt.job == job.name for receipt in receipts.values())
    return Outcome(id=manifest.id, run=run, reused=len(tasks) - run)


def _described(settings: Mapping[str, Any], tokenizer: TokenizerInfo) -> dict[str, Any]:
    described = {**settings, **{f"tokenizer {key}": value for key, value in msgspec.to_builtins(tokenizer).items()}}
    described |= described.pop("tokenizer files")
    return dict(msgspec.json.decode(msgspec.json.encode(described)))


def _location(source: Source) -> bytes:
    return xxhash.xxh3_128_digest(os.fsencode(f"{source.split}:{source.url}"))


def _check_counts(job: Job, records: Records, has_train: bool, rejects: Iterator[Reject]) -> None:
    if records.rejected > job.max_rejected * records.read or (records.rejected and not records.kept):
        first = next(rejects)
        raise InputError(
            f"{records.rejected:,} of {records.read:,} records ({records.rejected / records.read:.2%}) were rejected, "
            f"and the ceiling is {job.max_rejected * 100:g}%, so nothing was committed. The first: {first.file}, "
            f"line {first.line}: {first.reason}. Mend the cause, or raise --max-rejected: finished tasks are reused."
        )
    if not records.kept:
        raise InputError(
            f"No usable record: the inputs hold {records.read:,}, none with any text. Check INPUT and the field."
        )
    if not has_train:
        raise InputError("Every document went to validation, so nothing is left to train on. Lower --val-fraction.")


def _check_present(layout: Layout, shards: Mapping[str, list[tuple[ShardEntry, int]]]) -> None:
    sizes = {file.url: file.size for file in storage.walk(layout.at("shards"))}
    for entries in shards.values():
        for shard, _ in entries:
            if sizes.get(url := layout.shard(shard.hash)) != shard.size:
                raise DatasetError(
                    f"{url} is gone since its task ended, so nothing was committed. "
                    "Check that every worker sees the same --output, and run the command again."
                )


def _write_split(layout: Layout, entries: list[tuple[ShardEntry, int]]) -> Split:
    shards = [shard for shard, _ in entries]
    counts = {name: [getattr(shard, name) for shard in shards] for name in ("size", "documents", "tokens")}
    hashes = bytes.fromhex("".join(shard.hash for shard in shards))
    return Split(
        documents=sum(counts["documents"]),
        tokens=sum(counts["tokens"]),
        shards=len(shards),
        bytes=sum(counts["size"]),
        lengths=tuple(map(sum, zip_longest(*(shard.lengths for shard in shards), fillvalue=0))),
        table=layout.put_table(tables.encode({"hash": hashes, **counts, "first_line": [line for _, line in entries]})),
    )


def _rejects(layout: Layout, tasks: Sequence[tuple[Task, list[int]]]) -> Iterator[Reject]:
    """A task knows a line only from the start of its piece. Here it gets its place in the file."""
    listings = storage.in_parallel(lambda entry: storage.read(layout.receipt_rejects(entry[0].key)), tasks, layout.root)
    for (task, starts), listing in zip(tasks, listings, strict=True):
        for entry in listing.splitlines():
            number, line, reason = load(entry, tuple[int, int, str])
            yield Reject(file=task.pieces[number].source.name, line=starts[number] + line + 1, reason=reason)


def _write_rejects(layout: Layout, tasks: Sequence[tuple[Task, list[int]]]) -> str:
    digest = xxhash.xxh3_128()
    with storage.staging(layout.at("rejects")) as path:
        with open(path, "wb") as file:
            for reject in _rejects(layout, tasks):
                file.write(line := dump(reject) + b"\n")
                digest.update(line)
        storage.publish(path, layout.rejects(digest.hexdigest()))
    return digest.hexdigest()
