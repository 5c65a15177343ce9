"""Look for a pattern in one shard at a time."""

import numpy as np

from formats.dataset import Snapshot
from formats.documents import Int64
from formats.search.pattern import AnchorByte, Pattern

_TOKENS_AT_ONCE = 1 << 22
_SAMPLE = 1 << 17  # Tokens.


class Searcher:
    def __init__(self, snapshot: Snapshot, split: str, pattern: Pattern) -> None:
        self.table, self._snapshot, self._pattern = snapshot.shards(split), snapshot, pattern
        self._anchor: AnchorByte | None = None

    def search(self, number: int) -> Int64:
        """Give two rows: the place in the shard of each match's first token, and of its last. Any thread may call."""
        found = []
        for shard, start, stop in self._snapshot.runs(self.table, number, _TOKENS_AT_ONCE):
            offsets = shard.offsets[start : stop + 1]
            base = int(offsets[0])
            tokens = shard.tokens(base, int(offsets[-1]))
            if self._anchor is None or (start == 0 and len(tokens) >= _TOKENS_AT_ONCE):  # Shards differ in kind.
                self._anchor = self._pattern.anchor_for(tokens[:: max(len(tokens) // _SAMPLE, 1)])
            hits = self._pattern.find(tokens, offsets - base, self._anchor)
            found.append(base + np.stack([hits.first, hits.last]))
        return np.concatenate(found, axis=1)
