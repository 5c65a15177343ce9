"""Count what a task's encoder noticed, by kind, and keep the first place of each."""

from collections import Counter
from collections.abc import Iterable

from pipelines.encode.findings import dropped_reason
from pipelines.read.pieces import place
from pipelines.read.records import Notice
from schemas.errors import InputError
from schemas.manifest import FindingKind
from schemas.stages import EncodeTask, TaskFinding


class FindingLog:
    def __init__(self, task: EncodeTask, stops_at_dropped: bool) -> None:
        self._task, self._stops_at_dropped = task, stops_at_dropped
        self._counts: Counter[FindingKind] = Counter()
        self._firsts: dict[FindingKind, tuple[int, Notice]] = {}

    def add(self, notices: Iterable[tuple[int, Notice]]) -> None:
        """Enter notices in order, each with the number of its piece, from whose start its line counts."""
        for piece, notice in notices:
            if self._stops_at_dropped and notice.kind != "spelled":
                raise InputError(f"{place(self._task.pieces[piece], notice.line)}: {dropped_reason(notice.kind)}")
            self._counts[notice.kind] += 1
            self._firsts.setdefault(notice.kind, (piece, notice))

    def finish(self) -> dict[FindingKind, TaskFinding]:
        return {
            kind: TaskFinding(records=self._counts[kind], piece=piece, line=notice.line, token=notice.token)
            for kind, (piece, notice) in self._firsts.items()
        }
