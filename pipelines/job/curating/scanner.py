"""The work of a scan's task. It needs numba, so only a worker that has such a task imports it."""

from collections.abc import Callable, Iterator

import msgspec

from formats.dataset.layout import Layout
from formats.hashes import read_checked
from formats.shard.reader import Shard
from formats.tokenizer import Tokenizer
from pipelines.curate.judge import Judge
from pipelines.curate.signatures import signatures_of
from pipelines.curate.text.reading import Reading, TextReader
from pipelines.curate.verdicts import Verdicts
from pipelines.job.curating.places import items_path
from pipelines.job.curating.signature_files import SignatureFile, SignedRun, write_signatures
from pipelines.job.curating.work_files import write_parts
from pipelines.job.versions import RERUN
from schemas.curate import Dedup
from schemas.curation_stages import CurationSettings, ScanReceipt, ScanTask
from schemas.job import Job

_RUN_TOKENS, _RUN_DOCUMENTS = 1 << 20, 8192


class Scanner:
    def __init__(self, job: Job) -> None:
        settings = CurationSettings.of(job)
        self._layout, self._recipe, name = Layout(job.output), settings.recipe, settings.items
        self._judge = Judge(
            self._recipe, read_checked(self._layout.url(items_path(name)), name, RERUN) if name else b""
        )
        self._readers: dict[str, TextReader] = {}

    def scan(self, task: ScanTask, shard: Shard, receipt: ScanReceipt, advance: Callable[[int], None]) -> ScanReceipt:
        """Judge a shard's documents, and sign them unless that was done before. Return the completed receipt."""
        verdicts: list[Verdicts] = []

        def judged_runs() -> Iterator[tuple[Reading, int, int]]:
            for start, stop in shard.runs(0, len(shard), _RUN_TOKENS, _RUN_DOCUMENTS):
                reading = Reading(shard.documents(start, stop), self._reader(task))
                if task.split is not None:
                    verdicts.append(self._judge.judge(reading, start, task.split == "train", task.earlier_samples))
                yield reading, start, stop
                advance(task.size * stop // len(shard) - task.size * start // len(shard))

        runs = judged_runs()
        if kind := self._recipe.dedup:
            signed = (
                (signatures_of(reading, kind, task.kind), shard.lines(start, stop)) for reading, start, stop in runs
            )
            receipt = self._with_signatures(task, kind, signed, receipt)
        if task.split is not None and self._recipe.judges:
            for _ in runs:  # Those that signing has not read.
                pass
        elif not receipt.has_signed:
            advance(task.size)
        files = write_parts(self._layout, task.key, 1, [Verdicts.joined(verdicts).encode()])
        return msgspec.structs.replace(receipt, files=receipt.files | files)

    def _with_signatures(
        self, task: ScanTask, kind: Dedup, signed: Iterator[SignedRun], receipt: ScanReceipt
    ) -> ScanReceipt:
        if stored := SignatureFile.if_whole(self._layout.root, task.shard, kind):
            return msgspec.structs.replace(receipt, files={stored.path: stored.size})
        if task.shard.root != self._layout.root and SignatureFile.if_whole(task.shard.root, task.shard, kind):
            return msgspec.structs.replace(receipt, has_signatures_beside=True)
        files = write_signatures(self._layout, task.shard.hash, kind, signed)
        return msgspec.structs.replace(receipt, files=files, has_signed=True)

    def _reader(self, task: ScanTask) -> TextReader:
        fingerprint = task.tokenizer.fingerprint
        if fingerprint not in self._readers:
            self._readers[fingerprint] = TextReader(Tokenizer.load(task.shard.root, task.tokenizer))
        return self._readers[fingerprint]
