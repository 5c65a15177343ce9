"""List and count the records that a task drops before it tokenizes them."""

from collections import Counter

from formats.dataset.drops import DropWriter
from formats.dataset.layout import Layout
from pipelines.read.records import RecordBatch
from schemas.drops import StoredDrop


class DropLog(DropWriter):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.counts: Counter[str] = Counter()

    def enter(self, batch: RecordBatch) -> None:
        """Enter a batch whose lines count from the start of the task."""
        self.add([StoredDrop(line=line, reason=reason) for line, reason in batch.drops])
        self.counts.update(reason for _, reason in batch.drops)
