"""Write tokens as Parquet, a row for each document, as pre-tokenized datasets on Hugging Face have them."""

from typing import Any

import numpy as np

from formats import storage
from formats.peers.arrays import Export
from schemas.errors import require_extra

IDS, TARGETS, PREFIX = "input_ids", "loss_mask", "prefix_mask"
ENDINGS = r"\.parquet"
KIND_KEY = b"tokenmill.kind"


def files(export: Export) -> list[str]:
    return [export.stem + ".parquet"]


def write(export: Export) -> list[str]:
    require_extra("pack", "Writing Parquet", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    ids = np.dtype(np.int32 if export.tokenizer.vocab_size <= 2**31 else np.int64)
    names = [IDS, *([TARGETS] if export.masked else []), *([PREFIX] if export.masked and export.kind != "text" else [])]
    types = [pyarrow.list_(pyarrow.from_numpy_dtype(ids if name == IDS else bool)) for name in names]
    schema = pyarrow.schema(zip(names, types, strict=True), metadata={KIND_KEY: export.kind})
    with (
        storage.writer(files(export)[0]) as file,
        pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer,
    ):
        for documents in export.batches:
            values: list[Any] = [documents.tokens.astype(ids)]
            values += [documents.target_flags(), documents.prefix_flags()] if export.masked else []
            offsets = pyarrow.array(documents.offsets, pyarrow.int32())
            columns = [pyarrow.ListArray.from_arrays(offsets, flat) for flat in values[: len(names)]]
            writer.write_table(pyarrow.Table.from_arrays(columns, schema=schema))
    return files(export)


def is_foreign(file: storage.FileInfo) -> bool:
    """Tell whether a file that is named like an export is none, such as the raw text."""
    require_extra("pack", "Writing Parquet", "pyarrow")
    import pyarrow.parquet

    with storage.reader(file.url, file.size, buffered=False) as stream:
        try:
            return KIND_KEY not in (pyarrow.parquet.read_schema(stream).metadata or {})
        except (pyarrow.ArrowException, OSError):
            return True
