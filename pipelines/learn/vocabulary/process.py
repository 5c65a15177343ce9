"""Train in a process of its own.

rustbpe starts a pool of threads that never ends, and heeds no Ctrl-C while it merges. `--map` imports the user's code.
"""

import logging
import os
import re
from typing import Any

import msgspec

from formats.children import RESULT, Child, ChildFailedError
from formats.machine import available_cores
from formats.storage import urls
from pipelines.job import process
from pipelines.job.stage import import_path
from pipelines.learn.vocabulary.config import TokenizerConfig
from pipelines.learn.vocabulary.folder import Folder, settings_key
from schemas.errors import TokenmillError, require_extra
from schemas.reporter import Relay, Reporter, WarningKeeper
from schemas.vocabulary import TokenizerResult

Trained = tuple[TokenizerResult, dict[str, str]]

_POLL_SECONDS = 0.5


def train_tokenizer(config: TokenizerConfig, reporter: Reporter | None) -> TokenizerResult:
    require_extra("pack", "`tokenmill train-tokenizer`", "rustbpe", "isal", "pyarrow")
    folder, listener = Folder(config.output, config.overwrite), reporter or Reporter()
    folder.check_writable()
    folder.check_free(settings_key(config))

    def hear(method: str, *arguments: Any) -> None:
        (folder.check_free if method == "sampled" else getattr(listener, method))(*arguments)

    threads = min(config.workers or available_cores(), available_cores())
    environment = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", **os.environ, "RAYON_NUM_THREADS": str(threads)}
    child = process.start_process(process.__name__, environment)
    try:
        child.send(import_path(_train), urls.known_credentials(), config)
        while True:
            if Child.with_news([child], _POLL_SECONDS):
                event, (value,) = child.receive()
                if event == RESULT:
                    break
                hear(*value)
    except ChildFailedError as error:
        if error.trace:
            raise RuntimeError(f"The process that trains the tokenizer failed:\n{error.trace}") from None
        raise TokenmillError(
            f"The process that trains the tokenizer {error}, as one does when memory runs out. "
            f"Give a smaller --sample-size{', or mend the function of --map' if config.as_pack.maps else ''}."
        ) from None
    finally:
        child.reap(0)  # It writes nothing, so it has nothing to clean up.
        child.close()
    trained: Trained = msgspec.convert(value, Trained)
    result, files = trained
    folder.write(files)
    return result


def _train(config: TokenizerConfig, send: process.Send) -> Trained:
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
