"""What lasts from one page to the next."""

import contextlib
import os
import threading

from formats.dataset import Snapshot
from formats.dataset.manifest import parse_location
from pipelines.tools.browse.conditions import ConditionRunner
from pipelines.tools.browse.dataset import BrowsedDataset
from schemas.errors import TokenmillError


class DatasetBrowser:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.root, version = parse_location(location)
        self._location = f"{self.root}#{version}" if version else self.root
        self._dataset = BrowsedDataset(Snapshot.open(location), self._location)
        self._lock = threading.Lock()
        self.conditions = ConditionRunner()

    def current(self) -> BrowsedDataset:
        """Read the manifest again, so that a page shows what an append or `annotate` has added since the last."""
        snapshot = Snapshot.open(self._location)
        with self._lock:
            if snapshot.manifest != self._dataset.manifest:
                self._dataset.columns.clear()  # Its parts refer to it, so it would wait for the garbage collector.
                self._dataset = BrowsedDataset(snapshot, self._location)
            return self._dataset

    def prepare(self) -> None:
        """Load what later pages need. The page that needs it reports a failure."""
        with contextlib.suppress(TokenmillError):
            self.conditions.start()
            self._dataset.text.pattern("a")

    def close(self) -> None:
        self.conditions.close()
