"""Print what another tool finds in an export, as JSON. This runs in that tool's environment."""

import json
import sys
from pathlib import Path

import numpy as np


def megatron(folder, split):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    sides = [IndexedDataset(str(path.with_suffix(""))) for path in sorted(folder.glob(f"{split}*.idx"))]
    assert sides[0].document_indices.tolist() == list(range(len(sides[0]) + 1))
    return [np.concatenate([side[at] for side in sides]).tolist() for at in range(len(sides[0]))]


def modalities(folder, split):
    from modalities.dataloader.dataset import PackedMemMapDatasetBase

    data = PackedMemMapDatasetBase(folder / f"{split}.pbin", "ids")
    return [data[at]["ids"].tolist() for at in range(len(data))]


def datatrove(folder, split):
    """Read the documents as its merger does, and check that its loader finds their tokens and no others."""
    from datatrove.pipeline.tokens.merger import get_data_reader, load_doc_ends
    from datatrove.utils.dataset import DatatroveFolderDataset

    path = folder / split / f"{split}.ds"
    width = int(Path(f"{path}.metadata").read_text().splitlines()[0].rpartition("|")[2])
    with open(f"{path}.index", "rb") as index, open(path, "rb") as tokens:
        parts = get_data_reader(tokens, load_doc_ends(index), width)
        documents = [np.frombuffer(data, f"<u{width}").tolist() for data in parts]
    stream = np.concatenate(documents).tolist()
    for pattern in (".ds", "**/*.ds"):
        rows = DatatroveFolderDataset(str(path.parent), len(stream) - 1, pattern, token_size=width)
        assert (len(rows.files), rows[0]["input_ids"].tolist()) == (1, stream)
    return documents


def parquet(folder, split):
    from datasets import load_dataset

    splits = load_dataset(str(folder), cache_dir=str(folder.parent / "cache"))
    return list(splits["validation" if split == "val" else split]["input_ids"])


def tokenizer(folder, texts):
    """Load the tokenizer that datatrove's metadata names, as nanotron does, and its file as datatrove does."""
    from datatrove.utils.tokenization import load_tokenizer
    from transformers import AutoTokenizer

    name, _ = (folder / "train/train.ds.metadata").read_text().splitlines()[0].split("|")
    auto, plain = AutoTokenizer.from_pretrained(name), load_tokenizer(f"{name}/tokenizer.json")
    assert auto(texts)["input_ids"] == [plain.encode(text).ids for text in texts]
    return {"ids": [[*ids, auto.eos_token_id] for ids in auto(texts)["input_ids"]], "template": auto.chat_template}


if __name__ == "__main__":
    read, folder = globals()[sys.argv[1]], Path(sys.argv[2])
    print(json.dumps([read(folder, argument) for argument in json.load(sys.stdin)]))
