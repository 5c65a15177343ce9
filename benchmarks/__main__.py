"""python -m benchmarks CORPUS: print a Markdown table of medians, ratios and targets."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import (
    chats,
    columns,
    curation,
    deduplication,
    gpu,
    machines,
    one_file,
    packing,
    recipes,
    running,
    scoring,
    searching,
    shapes,
    viewing,
    vocabulary,
    web,
)
from benchmarks.measure import Bench

CASES = {case.__name__: case for case in (packing.code, packing.prose, packing.tokenizers)}
CASES |= {case.__name__: case for case in (shapes.shapes, shapes.scripts, machines.cores, machines.s3)}
CASES |= {case.__name__: case for case in (packing.codecs, packing.tiny_files, packing.verify, chats.chats)}
CASES |= {case.__name__: case for case in (curation.curation_kernels, curation.first_curation, curation.curation_jobs)}
CASES |= {case.__name__: case for case in (curation.near_duplicates, deduplication.many_documents)}
CASES |= {case.__name__: case for case in (deduplication.templates, deduplication.notices, deduplication.billion)}
CASES |= {one_file.one_file.__name__: one_file.one_file}
CASES |= {vocabulary.vocabulary.__name__: vocabulary.vocabulary}
CASES |= {case.__name__: case for case in (columns.kept_fields, columns.stored_measure, columns.queries, viewing.view)}
CASES |= {case.__name__: case for case in (scoring.scorer_speed, scoring.scorer_quality, scoring.scorer_judge)}
CASES |= {case.__name__: case for case in (running.loader, running.scale, running.start, searching.find)}
CASES |= {case.__name__: case for case in (running.record, running.cpu, gpu.gpu)}
CASES |= {case.__name__: case for case in (recipes.mix, recipes.build)}
_WEB_CASES = {case.__name__: case for case in (web.crawl_speed, web.crawl_growth, web.crawl_quality)}
CASES |= _WEB_CASES
_CRAWL_FILES = ("articles.warc.gz", "handbook.warc.gz", "truth.jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "corpus", type=Path, help="a folder with prose/ and code/, or one of JSONL files that serves as both"
    )
    parser.add_argument("--only", nargs="+", choices=CASES)
    parser.add_argument("--crawl", type=Path, help="a folder of WARC files; default: CORPUS/crawl, if it is there")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    corpus = options.corpus.absolute()
    prose, code = (corpus / name if (corpus / name).is_dir() else corpus for name in ("prose", "code"))
    if not (packing.files_of(prose) and packing.files_of(code)):
        parser.error(f"{corpus} has no .jsonl files")
    crawl = (options.crawl or corpus / "crawl").absolute()
    has_crawl = all((crawl / name).exists() for name in _CRAWL_FILES)
    if not has_crawl and (options.crawl or _WEB_CASES.keys() & {*(options.only or ())}):
        parser.error(f"{crawl} must have {', '.join(_CRAWL_FILES)}")
    chosen = options.only or [name for name in CASES if name != "gpu" and (has_crawl or name not in _WEB_CASES)]
    with tempfile.TemporaryDirectory(prefix="tokenmill-bench-") as scratch:
        bench = Bench(prose, code, crawl, Path(scratch), options.repeats)
        findings = [finding for name in chosen for finding in CASES[name](bench)]
    header = ["Work", "Tokenmill", "Beside", "Its figure", "Ratio", "Target"]
    for cells in (header, ["---"] * len(header), *(finding.cells() for finding in findings)):
        print(f"| {' | '.join(cells)} |")


main()
