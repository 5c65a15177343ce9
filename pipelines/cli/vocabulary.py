"""The result of `tokenmill train-tokenizer` as text."""

import shlex

from formats.console.terminal import sections, table
from schemas.units import format_size, plural, some
from schemas.vocabulary import SourceCompression, TokenizerResult


def trained(result: TokenizerResult) -> str:
    specials = [f"{token} {number}" for token, number in result.special_tokens.items()]
    overview = [
        ("folder", result.url),
        ("vocabulary", plural(result.vocab_size, "id")),
        ("special tokens", some(specials)),
        ("read", f"{plural(result.records, 'record')} of {plural(result.files, 'file')}"),
    ]
    if result.dropped_by:
        overview.append(("dropped", ", ".join(f"{reason} {count:,}" for reason, count in result.dropped_by.items())))
    overview.append(("next", f"tokenmill pack INPUT --tokenizer {shlex.quote(result.url)} --output DATA"))

    def row(name: str, figures: SourceCompression | TokenizerResult) -> tuple[str, ...]:
        rates = [figures.bytes_per_token, *map(figures.compared.get, result.compared)]
        sizes = map(format_size, (figures.sample_bytes, figures.held_out_bytes))
        return name, *sizes, *(f"{rate:.2f}" if rate else "-" for rate in rates)

    header = ("source", "trained on", "held out", "this one", *result.compared)
    rows = [header, *(row(source.source, source) for source in result.sources), row("total", result)]
    report = table(rows, right=range(1, len(header)))
    return sections({"Tokenizer": table(overview), "Bytes a token on held-out text (more is better)": report})
