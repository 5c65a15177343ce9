"""Write a dataset's text as JSONL, a line for each document, with its origin and its columns."""

import json
import unicodedata
from collections.abc import Iterator
from itertools import accumulate, islice
from typing import Any

from formats import storage
from formats.documents import Documents
from formats.peers.arrays import Export
from formats.text import passages
from formats.tokenizer import Tokenizer
from schemas.errors import TokenizerError
from schemas.manifest import Manifest

ENDINGS = r"-\d{5,}\.jsonl"
_FILE_DOCUMENTS = 100_000
# What a tokenizer may lose, with a text that shows it.
_PROBES = {
    "letter case": "Aa Zz",
    "line breaks": "a\nb\n\n\nc\r\nd\n",
    "tabs": "a\tb",
    "runs of spaces": "a  b    c ",
    "leading spaces": " a",
    "the spaces around punctuation": "a , b.c (d) it's",
    "accents": "caf\u00e9 na\u00efve",
    "some characters": "x\u00b2 \ufb01 \uff21 a\u00a0b \u2026",
    "other scripts": "\u4e2d\u6587 \u0440\u0443\u0441 \u0639\u0631\u0628 \u0939\u093f \U0001f600",
}


def lost_by(tokenizer: Tokenizer) -> list[str]:
    """Name what a tokenizer changes in a text, apart from unknown tokens. Composing accents (NFC) loses nothing."""
    lost = []
    for what, text in _PROBES.items():
        ids = tokenizer.encode(text)
        is_unknown = tokenizer.info.unk_id in ids.tolist()
        if not is_unknown and unicodedata.normalize("NFC", tokenizer.decode(ids)) != text:
            lost.append(what)
    return lost


def check_lossless(tokenizer: Tokenizer, manifest: Manifest, allows_loss: bool) -> None:
    """Refuse tokens that do not decode to the text they were made from."""
    if not tokenizer.files:
        raise TokenizerError(
            "The dataset was imported without its tokenizer, so it has no text. Import it again with --tokenizer."
        )
    lost = [f"what became {manifest.unknown_tokens:,} unknown tokens"] if manifest.unknown_tokens else []
    lost += lost_by(tokenizer)
    if lost and not allows_loss:
        raise TokenizerError(
            f"This dataset's tokenizer loses {', '.join(lost)}, so the export would not be the text that was packed. "
            "Accept that with --allow-lossy, or export to parquet, whose `file` and `line` lead to the raw records."
        )


def files(export: Export) -> list[str]:
    return [f"{export.stem}-{number:05}.jsonl" for number in range(-(-export.documents // _FILE_DOCUMENTS))]


def write(export: Export, tokenizer: Tokenizer) -> list[str]:
    lines = _lines(export, tokenizer)
    for url in files(export):
        with storage.writer(url) as file:
            file.writelines(islice(lines, _FILE_DOCUMENTS))
    return files(export)


def _lines(export: Export, tokenizer: Tokenizer) -> Iterator[bytes]:
    from formats.dataset.column_types import json_line, python_values

    for documents, columns in zip(export.batches, export.columns, strict=True):
        rows = zip(*map(python_values, columns.values()), strict=True)
        names = [f"field_{name}" if name == "loss_spans" else name for name in columns]
        for number, row in enumerate(rows):
            yield json_line(
                _text_of(documents.slice(number, number + 1), export, tokenizer) | dict(zip(names, row, strict=True))
            )


def _text_of(document: Documents, export: Export, tokenizer: Tokenizer) -> dict[str, Any]:
    """Decode a document. A chat keeps all that its template wrote, and any other loses its BOS and EOS."""
    tokens, info = document.tokens, tokenizer.info
    start = int(export.kind != "chat" and len(tokens) > 1 and tokens[0] == info.bos_id)
    within = slice(start, len(tokens) - int(export.kind != "chat" and tokens[-1] == info.eos_id))
    if not export.masked:
        return {"text": tokenizer.decode(tokens[within])}
    parts = passages(tokenizer.decode, tokens[within], document.target_flags()[within], None)
    stops = accumulate(len(part.text) for part in parts)
    spans = [[stop - len(part.text), stop] for part, stop in zip(parts, stops, strict=True) if part.role == "target"]
    return {"text": "".join(part.text for part in parts), "loss_spans": spans}


def is_foreign(file: storage.FileInfo) -> bool:
    """Tell whether a file that is named like an export is none, such as the raw text."""
    with storage.reader(file.url, file.size) as stream:
        try:
            return not {"text", "file", "line"} <= json.loads(stream.readline()).keys()
        except (ValueError, AttributeError, RecursionError):
            return True
