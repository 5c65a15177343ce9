"""Write tokens as Parquet, as pre-tokenized datasets on Hugging Face have them, with origins and columns."""

import contextlib
from typing import Any

import numpy as np

from formats import storage
from formats.peers.arrays import Export

IDS, TARGETS, PREFIX = "input_ids", "loss_mask", "prefix_mask"
ENDINGS = r"\.parquet"
# A stored column of such a name would be taken for the tokens' own, by `import` or by a trainer.
_TOKEN_COLUMNS = (IDS, TARGETS, PREFIX, "labels", "attention_mask")
KIND_KEY = b"tokenmill.kind"


def files(export: Export) -> list[str]:
    return [export.stem + ".parquet"]


def write(export: Export) -> list[str]:
    import pyarrow
    import pyarrow.parquet

    ids = np.dtype(np.int32 if export.tokenizer.vocab_size <= 2**31 else np.int64)
    names = [IDS, *([TARGETS] if export.masked else []), *([PREFIX] if export.masked and export.kind != "text" else [])]
    with storage.writer(files(export)[0]) as file, contextlib.ExitStack() as stack:
        writer = None
        for documents, others in zip(export.batches, export.columns, strict=True):
            values: list[Any] = [documents.tokens.astype(ids)]
            values += [documents.target_flags(), documents.prefix_flags()] if export.masked else []
            offsets = pyarrow.array(documents.offsets, pyarrow.int32())
            columns = {
                name: pyarrow.ListArray.from_arrays(offsets, flat) for name, flat in zip(names, values, strict=False)
            }
            columns |= {f"field_{name}" if name in _TOKEN_COLUMNS else name: array for name, array in others.items()}
            table = pyarrow.table(columns, metadata={KIND_KEY: export.kind})
            writer = writer or stack.enter_context(
                pyarrow.parquet.ParquetWriter(file, table.schema, compression="zstd")
            )
            writer.write_table(table)
    return files(export)


def is_foreign(file: storage.FileInfo) -> bool:
    """Tell whether a file that is named like an export is none, such as the raw text."""
    import pyarrow.parquet

    with storage.reader(file.url, file.size, buffered=False) as stream:
        try:
            return KIND_KEY not in (pyarrow.parquet.read_schema(stream).metadata or {})
        except (pyarrow.ArrowException, OSError):
            return True
