"""python -m benchmarks.curation_probes STEP DATASET SCRATCH: print a step's MB of text for each CPU-second.

Each starts from a dataset's tokens, so reading their text or words from the ids is part of its time.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path

from formats.dataset import Dataset, Snapshot
from pipelines.curate.batch import Batch
from pipelines.curate.benchmark_items import read_benchmarks
from pipelines.curate.decontaminate import Decontaminate
from pipelines.curate.quality.rules import PASSED, QualityFilters
from pipelines.curate.signatures import minhashes
from pipelines.curate.text.reading import Reading, TextReader
from pipelines.curate.thresholds import thresholds_of
from schemas.rules import RULES

Step = Callable[[Reading], object]

_PASSES = 10  # One takes too little time to measure.


def minhash(readings: list[Reading], scratch: Path) -> Step:
    return lambda reading: minhashes(reading.words)


def filters(readings: list[Reading], scratch: Path) -> Step:
    """Write whether each filter keeps each text.

    The step lets each text pass Gopher's rules once they are measured, so that all three filters see it, as the peer's.
    """
    kept = []
    for name in ("gopher", "repetition", "fineweb"):
        judge = QualityFilters(thresholds_of([name], [])).judge
        kept.append([rule == PASSED for reading in readings for rule in judge(reading.texts)[0].tolist()])
    (scratch / "filters.json").write_text(json.dumps(list(zip(*kept, strict=True))))
    lenient = {rule.name: 0 if rule.is_floor else math.inf for rule in RULES}
    every_rule = QualityFilters(lenient | thresholds_of(["repetition", "fineweb"], []))
    return lambda reading: every_rule.judge(reading.texts)


def quotes(readings: list[Reading], scratch: Path) -> Step:
    _, items = read_benchmarks([str(scratch / "items.jsonl")], (), readings[0].reader.tokenizer, print)
    curator = Decontaminate({}, items)
    return lambda reading: curator.apply(
        Batch(reading.documents.lengths, lambda: reading.documents, lambda: reading.reader)
    )


def main(name: str, url: str, scratch: str) -> None:
    snapshot = Snapshot.open(url)
    reader = TextReader(snapshot.tokenizer)
    readings = [Reading(documents, reader) for documents in Dataset(snapshot, "train").batches(1 << 20)]
    size = sum(int((reading.texts.stops - reading.texts.starts).sum()) for reading in readings)
    step = {"minhash": minhash, "filters": filters, "quotes": quotes}[name](readings, Path(scratch))
    step(readings[0])  # It loads its compiled code on first use.
    started = time.process_time()
    for reading in readings * _PASSES:
        step(Reading(reading.documents, reader))
    print(json.dumps({"rate": _PASSES * size / 1e6 / (time.process_time() - started)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
