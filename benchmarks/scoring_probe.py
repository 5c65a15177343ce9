"""python -m benchmarks.scoring_probe DATASET MODEL: print the CPU-seconds of `annotate --score`'s tasks.

A task opens a shard, checks its blocks, scores its documents and writes their column.
"""

import json
import sys
import time

from formats.dataset import Snapshot
from formats.keywords import configure
from pipelines.curate.curators import AnnotateConfig
from pipelines.job.curating.scan import SCAN
from pipelines.job.prepare import prepare_annotate
from pipelines.job.stage import TaskContext
from pipelines.job.state import read_plan
from pipelines.job.worker import Worker
from schemas.stored import load

_PASSES = 10  # One takes too little time to measure.


def main(url: str, model: str) -> None:
    config = configure(AnnotateConfig, {"url": url, "score": f"quality={model}"})
    worker, _ = Worker.start(prepare_annotate(config, Snapshot.open(url).url, print))
    stage = worker.stages.index(SCAN)
    worker.plan(stage, [worker.do_task(0, task, 1) for task in read_plan(worker.job, 0)])
    tasks = [load(line, SCAN.task_type) for line in read_plan(worker.job, stage)]
    context = TaskContext(worker.job, worker.tools(stage), 1, lambda size: None)
    SCAN.run(tasks[0], context)  # It loads its compiled code on first use.
    started = time.process_time()
    for task in tasks * _PASSES:
        SCAN.run(task, context)
    print(json.dumps({"work": (time.process_time() - started) / _PASSES}))


if __name__ == "__main__":
    main(*sys.argv[1:])
