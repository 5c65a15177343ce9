"""The `tokenmill` command with a plain loop in place of the Beam graph, which takes most of a small job's time."""

from unittest import mock

from pipelines.job.state import read_plan
from pipelines.job.worker import Worker
from tests.support import commands


def _run_stages(job, first_slices, runner, pool, reporter):
    worker, done = Worker(job), []
    for stage in range(len(worker.stages) - 1):
        if stage == 0 or worker.plan(stage, done):
            done += pool.run(job, stage, read_plan(job, stage))
    worker.commit(done)


def tokenmill(*arguments):
    with mock.patch("pipelines.execute.graph.run", _run_stages):
        return commands.tokenmill(*arguments)


def pack(*arguments, **options):
    return tokenmill(*commands.pack_arguments(*arguments, **options))
