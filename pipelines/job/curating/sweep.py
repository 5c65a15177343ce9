"""Decide all duplicates in one pass over the signatures, with one block of them in memory.

Whether a document goes depends on whether its earlier twin stayed, so the blocks are taken in order. A document that
stays is posted to the next block that shares one of its buckets, and visits it. The result is that of one pass over
the whole corpus in memory, wherever the blocks are cut.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from formats.dataset.layout import Layout
from formats.dataset.open import read_table
from formats.dataset.tables import SourceTable
from pipelines.curate.minhash import BINS
from pipelines.curate.signatures import ROW_SIZES
from pipelines.curate.twins import EXACT, Twins, find_twins
from pipelines.curate.verdicts import REASON_CODES, Verdicts, blank_verdicts
from pipelines.job.curating.linking import LINK, blocks_of
from pipelines.job.curating.mailboxes import Mailboxes
from pipelines.job.curating.signature_files import SignatureFile
from pipelines.job.curating.work_files import read_part
from schemas.curation_stages import CurationRecipe, DecideTask, ShardSlice
from schemas.drops import Counterpart

Members = NDArray[Any]  # A row for each document: its shard's number, its own there, its line and its signature.


class Sweep:
    def __init__(self, layout: Layout, task: DecideTask, recipe: CurationRecipe, scratch: IO[bytes]) -> None:
        assert recipe.dedup
        self._layout, self._task, self._kind = layout, task, recipe.dedup
        self._dataset_ids = [None, *recipe.against]
        self._sources = [read_table(Layout(root), name, SourceTable.decode) for root, name in task.sources]
        self._datasets = np.array([scanned.dataset for scanned in task.shards])
        self._is_training = np.array([scanned.split == "train" for scanned in task.shards])
        places = [(name, "<i8") for name in ("shard", "document", "line")]
        self._member_type = np.dtype([*places, ("signature", "<u2", (ROW_SIZES[self._kind],))])
        self._visitors, self._links = Mailboxes(scratch, self._member_type), Mailboxes(scratch, LINK)

    def verdicts(self, advance: Callable[[int], None]) -> Iterator[Verdicts]:
        """Yield the verdicts on each shard in turn."""
        for key in self._task.links:
            links = np.frombuffer(read_part(self._layout, key), LINK)
            self._links.post(links["block"], links, np.arange(len(links)))
        pending: dict[int, list[Verdicts]] = defaultdict(list)
        for block, slices in enumerate(blocks_of(self._task.shards, self._task.block_size)):
            for part, verdicts in zip(slices, self._decide(block, slices), strict=True):
                pending[part.number].append(verdicts)
                advance(part.scanned.signed_bytes(part.stop - part.start))
                if part.stop == part.scanned.shard.documents:
                    yield Verdicts.joined(pending.pop(part.number))

    def _decide(self, block: int, slices: Sequence[ShardSlice]) -> list[Verdicts]:
        visitors = self._visitors.collect(block)
        _, distinct = np.unique(visitors[["shard", "document"]], return_index=True)
        members = np.concatenate([visitors[distinct], *map(self._members_of, slices)])
        must_stay = ~self._is_training[members["shard"]]
        must_stay[: len(distinct)] = True
        twins = find_twins(members["signature"].copy(), must_stay)
        self._send_ahead(block, members, twins)
        going = np.flatnonzero(twins.twin >= 0)
        shards = members["shard"][going]
        return [self._verdicts_on(going[shards == part.number], members, twins) for part in slices]

    def _members_of(self, part: ShardSlice) -> Members:
        """Read the documents of a slice that the scan has left."""
        scanned = part.scanned
        signatures, lines = SignatureFile(scanned.signatures, scanned.shard, self._kind).read(part.start, part.stop)
        left = np.flatnonzero(Verdicts.decode(read_part(self._layout, scanned.scan)).keeps(part.start, part.stop))
        members = np.empty(len(left), self._member_type)
        members["shard"], members["document"] = part.number, part.start + left
        members["line"], members["signature"] = scanned.first_line + lines[left], signatures[left]
        return members

    def _send_ahead(self, block: int, members: Members, twins: Twins) -> None:
        links = self._links.collect(block)
        if not len(links):
            return
        links = links[np.argsort(links["key"])]
        linked_keys, keys = links["key"].copy(), twins.keys[twins.is_held]
        holders, _ = np.nonzero(twins.is_held)
        found = np.minimum(np.searchsorted(linked_keys, keys), len(links) - 1)
        goes_on = linked_keys[found] == keys
        routes = np.unique(links["next_block"][found[goes_on]].astype(np.int64) * len(members) + holders[goes_on])
        self._visitors.post(routes // len(members), members, routes % len(members))

    def _verdicts_on(self, going: NDArray[Any], members: Members, twins: Twins) -> Verdicts:
        rows, agreement = blank_verdicts(members["document"][going]), twins.agreement[going]
        is_exact = agreement == EXACT
        rows["reason"] = np.where(is_exact, REASON_CODES["exact-duplicate"], REASON_CODES["near-duplicate"])
        rows["measure"] = np.where(is_exact, np.nan, agreement / BINS)
        datasets, lines = self._datasets[members["shard"][twins.twin[going]]], members["line"][twins.twin[going]]
        files: list[Counterpart] = []
        for dataset in np.unique(datasets).tolist():
            sources, is_there = self._sources[dataset], datasets == dataset
            numbers, rows["line"][is_there] = sources.place(lines[is_there])
            distinct, places = np.unique(numbers, return_inverse=True)
            rows["counterpart"][is_there] = len(files) + places
            names = (sources.name[number] for number in distinct)
            files += [Counterpart(file=name, line=0, dataset=self._dataset_ids[dataset]) for name in names]
        return Verdicts(rows, files)
