"""The local runner's worker processes, on a job that is as small as can be."""

import psutil
import pytest

from pipelines.execute import launch
from schemas.errors import TokenmillError
from schemas.reporter import Reporter
from tests.support.files import TOKENIZER, put, stories
from tokenmill import pack


def test_a_worker_that_dies_is_reported_and_its_finished_tasks_are_kept(tmp_path, monkeypatch):
    class KillsTheWorker(Reporter):
        def progress(self, activity, done, total):
            if any(tmp_path.glob("out/receipts/*.json")):
                for worker in set(psutil.Process().children()) - before:
                    worker.kill()

    before, source = set(psutil.Process().children()), put(tmp_path / "in.jsonl", stories(200))
    options = {"output": tmp_path / "out", "tokenizer": TOKENIZER, "task_size": 2000, "workers": 1}
    with monkeypatch.context() as in_processes:
        in_processes.setattr(launch, "_BYTES_A_PROCESS", 1)
        with pytest.raises(TokenmillError, match="worker process ended with status -9.*finished tasks are kept"):
            pack(source, reporter=KillsTheWorker(), **options)
    assert set(psutil.Process().children()) == before
    rerun = pack(source, **options)
    assert (rerun.documents, rerun.tasks.reused > 0) == (200, True)
