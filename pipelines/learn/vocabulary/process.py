"""Train in a process of its own.

rustbpe is the only fast trainer that takes a split pattern.
It starts a pool of threads that never ends, and heeds no Ctrl-C while it merges. `--map` imports the user's code.
"""

import contextlib
import logging
import re
from typing import Any

from pipelines.learn.vocabulary.config import TokenizerConfig
from pipelines.learn.vocabulary.folder import Folder, settings_key
from pipelines.learn.vocabulary.worker import Worker
from pipelines.process import Send
from schemas.errors import require_extra
from schemas.reporter import Relay, Reporter, WarningKeeper
from schemas.vocabulary import TokenizerResult


def train_tokenizer(config: TokenizerConfig, reporter: Reporter | None) -> TokenizerResult:
    require_extra("pack", "`tokenmill train-tokenizer`", "rustbpe", "isal", "pyarrow")
    folder, listener = Folder(config.output, config.overwrite), reporter or Reporter()
    folder.check_writable()
    folder.check_free(settings_key(config))

    def hear(call: list[Any]) -> None:
        method, *arguments = call
        (folder.check_free if method == "sampled" else getattr(listener, method))(*arguments)

    with contextlib.closing(Worker(config)) as worker:
        result, files = worker.call(_train, hear=hear)
    folder.write(files)
    return result


def _train(config: TokenizerConfig, send: Send) -> tuple[TokenizerResult, dict[str, str]]:
    from pipelines.learn.vocabulary.train import train

    reporter = WarningKeeper(merges := _MergeProgress(lambda *call: send(call)))
    log = logging.getLogger("rustbpe")
    log.setLevel(logging.INFO)
    log.addFilter(merges.take_line)
    return train(config, reporter, lambda training: send(("sampled", training)))


class _MergeProgress(Relay):
    """Turns rustbpe's log of its merges into progress, as a share of the bytes whose words it has counted."""

    _size = 0

    def progress(self, activity: str, done: int, total: int) -> None:
        self._size = total
        super().progress(activity, done, total)

    def take_line(self, record: logging.LogRecord) -> bool:
        if self._size and (found := re.match(r"Starting BPE|Progress: (\d+)%", record.getMessage())):
            share = (int(found[1] or 0) / 100) ** 0.2  # The first 1% of the merges take about 40% of the time.
            self.progress("Merging", round(self._size * share), self._size)
        return False
