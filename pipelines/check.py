"""`tokenmill check`: what a pack would make of a corpus, from a sample, before any of it is written."""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from formats import storage, terminal
from formats.machine import available_cores
from formats.sniff import COMPRESSED, Content, sniff
from formats.tokenizer import Tokenizer
from pipelines import fidelity, jsonl, parquet
from pipelines.batch import BadRecord, Batch, field_paths
from pipelines.decompress import Decompressed
from pipelines.inputs import find_sources
from pipelines.kinds import Chat, Pairs, Text, text_kind
from pipelines.prepare import accelerator_for, pack_recipe, pack_tokenizer
from pipelines.sample import Sample, draw_sample
from schemas.errors import InputError, require_extra
from schemas.job import Source
from schemas.pack import PackConfig
from schemas.units import format_duration, format_size, plural

_ASCII = list(map(chr, range(128)))
_START_UP = 2.0  # Seconds, about, for Beam and the tokenizer to load.
_READ_RATE = 500e6  # Characters a second, about, that one core reads and parses.


def check(config: PackConfig) -> dict[str, Any]:
    """The findings, as `--json` prints them."""
    require_extra("pack", "`tokenmill check`", "isal", "pyarrow")
    inputs = find_sources(config.inputs, config.val)
    warnings = inputs.warnings
    tokenizer = pack_tokenizer(config, warnings.append)
    kind = text_kind(pack_recipe(config), tokenizer)
    sample = draw_sample(inputs.sources, kind, config.max_record_size, thorough=True)
    if not sample.texts:
        cause = sample.first_reject() if sample.rejects else "the sampled records are empty"
        raise InputError(f"No usable record in the sample: {cause}.")
    if sample.rejects:
        warnings.append(
            f"{len(sample.rejects):,} of {sample.read:,} sampled records are bad, and stop a pack that lacks "
            f"--on-error skip. The first: {sample.first_reject()}."
        )
    found = fidelity.measure(tokenizer, sample.texts)
    if warning := fidelity.loss_warning(tokenizer, sample.texts, found):
        warnings.append(warning)
    size = sum(source.size for source in inputs.sources)
    accelerator = accelerator_for(config, tokenizer, sample, size)
    started = time.perf_counter()
    (accelerator.encode if accelerator else tokenizer.engine.encode)(sample.texts)
    seconds_a_character = (time.perf_counter() - started) / found.characters + 1 / _READ_RATE
    example, added = _example(tokenizer, kind, sample, found)
    tokens = round(sample.characters * found.tokens / found.characters + sample.records * added)
    cores = config.workers or available_cores()
    return {
        "files": len(inputs.sources),
        "bytes": size,
        "passed_over": len(inputs.passed_over),
        "sampled_records": sample.read,
        "fields": _fields(sample.sources),
        "example": example,
        "unknown_rate": found.unknown_rate,
        "lost_share": found.lost_share,
        "dropped_characters": "".join(own for own in _ASCII if own in fidelity.measure(tokenizer, [f"a{own}a"]).lost),
        "bytes_per_token": found.bytes / max(found.tokens, 1),
        "projected": {
            "documents": round(sample.records),
            "tokens": tokens,
            "bytes": round(tokens * tokenizer.info.token_width + 16 * sample.records),
            "seconds": _START_UP + sample.characters * seconds_a_character / cores,
            "cores": cores,
        },
        "warnings": warnings,
    }


def render(findings: dict[str, Any]) -> str:
    projected, example = findings["projected"], findings["example"]
    rows = [
        ("inputs", f"{plural(findings['files'], 'file')}, {format_size(findings['bytes'])}"),
        ("sampled", plural(findings["sampled_records"], "record")),
        ("fields", ", ".join(findings["fields"])),
        ("before", example["before"]),
        ("after", example["after"]),
        *([("document", example["document"])] if "document" in example else []),
        ("unknown tokens", f"{findings['unknown_rate']:.3%}"),
        ("text lost", f"{findings['lost_share']:.3%}"),
        ("ASCII it cannot keep", findings["dropped_characters"] or "none"),
        ("bytes a token", f"{findings['bytes_per_token']:.2f}"),
        ("projected tokens", f"{projected['tokens']:,} in {plural(projected['documents'], 'document')}"),
        ("projected storage", format_size(projected["bytes"])),
        ("projected time", f"{format_duration(projected['seconds'])} on {plural(projected['cores'], 'core')}"),
    ]
    return terminal.table(rows)


def _example(
    tokenizer: Tokenizer, kind: Text | Pairs | Chat, sample: Sample, found: fidelity.Fidelity
) -> tuple[dict[str, str], float]:
    """A text before and after a round trip, and the tokens that framing or a template adds to a document."""
    info = tokenizer.info
    before, after = fidelity.marked(tokenizer, fidelity.excerpt(tokenizer, found.worst or sample.texts[0]))
    if isinstance(kind, Text):
        bos, eos = ("" if token is None else tokenizer.engine.vocabulary[token] for token in (info.bos_id, info.eos_id))
        return {"before": before, "after": f"{bos}{after}{eos}"}, bool(bos) + bool(eos)
    batch = Batch(values=sample.values, lines=list(range(len(sample.values))))
    documents = kind.encode(batch)
    if not len(documents):
        raise InputError(f"No sampled record gives a document: {batch.rejects[0][1]}.")
    own = sum(len(tokenizer.encode(text)) for value in batch.values for text in kind.texts(value))
    first = documents.slice(0, 1)
    shown = terminal.roles_text(tokenizer.decode, first.tokens[:400], first.targets, first.prefix, colour=False)
    return {"before": before, "after": after, "document": shown}, (len(documents.tokens) - own) / len(documents)


def _fields(sources: Sequence[Source]) -> list[str]:
    """The fields of each source's first records, the commonest first."""
    found: Counter[str] = Counter()
    for source in sources[:: -(-len(sources) // 16)]:
        content = sniff(storage.read(source.url, 0, 8), source.name)
        if content is Content.PARQUET:
            found.update(parquet.fields(source))
            continue
        with storage.reader(source.url, source.size) as file:
            stream: Any = Decompressed(file, content, source.url) if content in COMPRESSED else file
            head = bytearray(4 << 20)
            del head[stream.readinto(memoryview(head)) :]
        for line in head.split(b"\n", 200)[:200]:
            with contextlib.suppress(BadRecord):
                found.update(field_paths(jsonl.load_record(bytes(line))))
    return [name for name, _ in found.most_common(40)]
