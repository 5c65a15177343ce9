"""The text on which a trial is judged, as a file and as a dataset in each tokenizer that is compared."""

import unicodedata
from functools import cached_property

import msgspec
import numpy as np

from formats import storage
from formats.dataset import Dataset, Snapshot
from formats.dataset.layout import Layout
from formats.dataset.manifest import read_manifest, with_id, write_manifest
from formats.documents import Documents
from formats.hashes import hash_json
from formats.storage import urls
from formats.tokenizer import Tokenizer
from schemas.errors import SettingsError, TokenizerError, require_extra
from schemas.manifest import Kind, Manifest, Provenance, Records, TokenizerInfo

_MOST_TOKENS = 30_000_000
_FILE = "held-out.jsonl"
_WHOLE = 1 << 40  # As the size of a shard.


def splitting_of(info: TokenizerInfo) -> tuple[object, ...]:
    """Give what decides how a tokenizer splits plain text. Its templates and special tokens do not."""
    return info.lowercase, *(name for file, name in sorted(info.files.items()) if not file.endswith(".jinja"))


class HeldOut:
    """A dataset's validation split, or all of one that has none."""

    def __init__(self, dataset: Snapshot, output: str) -> None:
        self.dataset, manifest = dataset, dataset.manifest
        self.split = "val" if "val" in manifest.splits else "train"
        self.folder = urls.join(output, f"held-out/{manifest.id}")
        if (tokens := manifest.splits[self.split].tokens) > _MOST_TOKENS:
            raise SettingsError(
                f"The held-out text has {tokens:,} tokens, and the limit is {_MOST_TOKENS:,}. Take a part of it, as in "
                f"`part: {{curate: NAME, sample: {_MOST_TOKENS / 10 / tokens:.1g}}}`."
            )

    @cached_property
    def _documents(self) -> Documents:
        return Documents.joined(list(Dataset(self.dataset, self.split).batches()))

    @cached_property
    def _texts(self) -> list[str]:
        require_extra("curate", "A held-out dataset", "numba")
        from pipelines.curate.batch import Batch
        from pipelines.curate.curator import without_text

        if not self.dataset.manifest.tokenizer.files:
            raise without_text("The held-out dataset")
        return Batch.of(self._documents, self.dataset.tokenizer).texts_of(np.arange(len(self._documents)))

    def text_file(self) -> str:
        """Give a JSONL file with a line for each document."""
        if not storage.stat(url := urls.join(self.folder, _FILE)):
            storage.write(url, msgspec.json.Encoder().encode_lines({"text": text} for text in self._texts))
        return url

    def place_of(self, line: int) -> str:
        """Say where the document in a line of `text_file` came from."""
        return "{}, line {}".format(*Dataset(self.dataset, self.split).origin(line - 1))

    def check_fits(self, seq_len: int) -> None:
        """Refuse chats or pairs that are longer than a row, since no model would be judged on them."""
        if overlong := int(np.count_nonzero(self._documents.lengths > seq_len + 1)):
            raise SettingsError(
                f"{overlong:,} of the held-out examples are longer than a row of {seq_len:,} tokens. Raise `seq-len`, "
                f"or judge on `{{curate: NAME, max-tokens: {seq_len + 1}}}`."
            )

    def check_spelled_by(self, tokenizer: Tokenizer, name: str) -> None:
        """Refuse a tokenizer that changes the text, since its model would then be judged on an easier one."""
        self._check_is_as_packed(tokenizer)
        for line, (text, ids) in enumerate(zip(self._texts, tokenizer.engine.encode(self._texts), strict=True), 1):
            if unicodedata.normalize("NFC", tokenizer.decode(ids)) != unicodedata.normalize("NFC", text):
                raise TokenizerError(
                    f"The tokenizer of {name} changes the held-out text, as in {self.place_of(line)}, so its bits per "
                    "byte do not compare with another's. Give it a trial of its own, or a tokenizer that loses nothing."
                )

    def _check_is_as_packed(self, tokenizer: Tokenizer) -> None:
        """Refuse to give another tokenizer a text that the dataset's own has changed."""
        from formats.peers.jsonl import lost_by

        own = self.dataset.tokenizer
        if splitting_of(own.info) == splitting_of(tokenizer.info):
            return
        if lost := lost_by(own) or ["what became unknown tokens"] * bool(self.dataset.manifest.unknown_tokens):
            raise TokenizerError(
                f"The held-out dataset's tokenizer loses {', '.join(lost)}, so no other can be judged on its text. "
                "Pack it with one that keeps every byte, such as openai-community/gpt2."
            )

    def encoded_by(self, tokenizer: Tokenizer, most_tokens: int | None) -> str:
        """Give a dataset of the text in some tokenizer. A limit takes the same documents for every tokenizer."""
        layout = Layout(urls.join(self.folder, hash_json([tokenizer.info.fingerprint, most_tokens])))
        if read_manifest(layout):
            return layout.root
        count, total = len(self._documents), len(self._documents.tokens)
        taken = min(-(-count * (most_tokens or total) // total), count)
        numbers, kind, info = np.arange(taken) * count // taken, self.dataset.manifest.kind, tokenizer.info
        if info.fingerprint == self.dataset.manifest.tokenizer.fingerprint:
            documents = self._documents.take(numbers)
        elif kind == "text":
            self._check_is_as_packed(tokenizer)
            ids = tokenizer.engine.encode([self._texts[number] for number in numbers.tolist()])
            documents = Documents.of(ids, bos=info.bos_id, eos=info.eos_id)
            numbers, documents = numbers[documents.lengths > 0], documents.select(documents.lengths > 0)
        else:
            raise TokenizerError(
                f"The held-out dataset holds {kind}, which cannot be given another tokenizer or template. Pack it and "
                "the datasets of `train` with the same, or judge on text."
            )
        _write_dataset(layout, documents, numbers, tokenizer, kind)
        return layout.root


def _write_dataset(layout: Layout, documents: Documents, lines: np.ndarray, tokenizer: Tokenizer, kind: Kind) -> None:
    """Write one shard, in which the runner scores every token but the first."""
    from pipelines.job.packing.commit import write_locations, write_sources, write_split
    from pipelines.job.packing.replacing import KnownSource
    from pipelines.job.packing.shards import ShardSeries
    from schemas.stages import RecordCounts

    with ShardSeries(layout, tokenizer.info, _WHOLE, "train") as series:
        series.add(documents, lines, {})
        series.finish()
    tokenizer.save(layout.root)
    counts = RecordCounts(lines=int(lines[-1]) + 1, documents=len(documents), tokens=len(documents.tokens))
    locations = write_locations(layout, [KnownSource(bytes(16), _FILE, 0, "train")])
    manifest = Manifest(
        id="",
        kind=kind,
        splits={"train": write_split(layout, [(entry, 0) for entry in series.entries])},
        records=Records(read=len(documents), kept=len(documents), empty=0, rejected=0),
        repaired_records=0,
        unknown_tokens=0,
        tokenizer=tokenizer.info,
        settings={"command": "build", "kind": kind, "shard_size": _WHOLE},
        sources=write_sources(layout, [_FILE], [counts]),
        rejects=None,
        provenance=Provenance(sequence=1, plan=tokenizer.info.fingerprint, locations=locations),
    )
    write_manifest(layout, with_id(manifest))
