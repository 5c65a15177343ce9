"""A pair: BOS, the input, the target and EOS. The two texts are encoded apart, so no token spans both."""

from collections.abc import Mapping
from typing import Any

from formats.documents import Documents
from pipelines.encode.encoder import TokenizingEncoder, text_field
from pipelines.read.records import RecordBatch
from schemas.pack import PackConfig


class PairEncoder(TokenizingEncoder):
    @staticmethod
    def recipe_settings(config: PackConfig) -> dict[str, Any]:
        return {"fields": (config.input_field, config.target_field)}

    def parse(self, record: Mapping[str, Any]) -> tuple[str, str] | None:
        pair = text_field(record, self.paths[0], "--input-field"), text_field(record, self.paths[1], "--target-field")
        return pair if any(pair) else None

    def texts(self, value: tuple[str, str]) -> list[str]:
        return list(value)

    def encode(self, batch: RecordBatch) -> Documents:
        ids = self._tokenize([text for pair in batch.values for text in pair])
        batch.keep(list(map(len, ids[1::2])), "its target is empty")
        pairs = [(first, second) for first, second in zip(ids[::2], ids[1::2], strict=True) if len(second)]
        bos, eos = self._info.bos_id, self._info.eos_id
        inputs = Documents.of([first for first, _ in pairs], self._dtype, bos=bos)
        targets = Documents.of([second for _, second in pairs], self._dtype, eos=eos)
        documents = Documents.paired(inputs, targets)
        self._count_unknown(batch, documents, (bos, eos))
        return documents
