"""A record of plain text: BOS if the tokenizer has one, the text, and EOS."""

from collections.abc import Mapping
from typing import Any

from formats.documents import Documents
from pipelines.encode.encoder import TokenizingEncoder, text_field
from pipelines.read.records import RecordBatch
from schemas.pack import PackConfig


class TextEncoder(TokenizingEncoder):
    @staticmethod
    def recipe_settings(config: PackConfig) -> dict[str, Any]:
        return {"fields": (config.text_field,)}

    def parse(self, record: Mapping[str, Any]) -> str | None:
        value = record.get(self.paths[0])
        if type(value) is not str:
            value = text_field(record, self.paths[0], "--text-field")
        return value or None

    def texts(self, value: str) -> list[str]:
        return [value]

    def encode(self, batch: RecordBatch) -> Documents:
        bos_and_eos = self._info.bos_id, self._info.eos_id
        ids = self._without_bos_and_eos(self.tokenize(batch.values), *bos_and_eos)
        if not all(map(len, ids)):  # A tokenizer can make nothing of a text, as of spaces.
            batch.keep(list(map(len, ids)))
            ids = [run for run in ids if len(run)]
        documents = Documents.of(ids, self._dtype, *bos_and_eos)
        self._count_unknown(batch, documents, bos_and_eos)
        return documents
