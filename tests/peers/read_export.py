"""Print the documents of an export as JSON, read by the tool itself. This runs in that tool's environment."""

import json
import sys
from pathlib import Path

import numpy as np


def megatron(folder):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    sides = [IndexedDataset(str(path.with_suffix(""))) for path in sorted(folder.glob("train*.idx"))]
    assert sides[0].document_indices.tolist() == list(range(len(sides[0]) + 1))
    return [np.concatenate([side[at] for side in sides]).tolist() for at in range(len(sides[0]))]


def modalities(folder):
    from modalities.dataloader.dataset import PackedMemMapDatasetBase

    data = PackedMemMapDatasetBase(folder / "train.pbin", "ids")
    return [data[at]["ids"].tolist() for at in range(len(data))]


def datatrove(folder):
    from datatrove.pipeline.tokens.merger import get_data_reader, load_doc_ends

    width = int((folder / "train.ds.metadata").read_text().splitlines()[0].rpartition("|")[2])
    with open(folder / "train.ds.index", "rb") as index, open(folder / "train.ds", "rb") as tokens:
        return [
            np.frombuffer(data, f"<u{width}").tolist() for data in get_data_reader(tokens, load_doc_ends(index), width)
        ]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]))))
