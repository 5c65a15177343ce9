"""Other tools' token files as {name: bytes}, written plainly from their layouts."""

import itertools
import pickle
import struct

import numpy as np

DOCUMENTS = [[5, 6, 0], [7, 8, 9, 10, 11, 12, 0], [13, 0], [14, 127, 0]]


def _flat(documents, dtype):
    return np.array(list(itertools.chain(*documents)), dtype).tobytes()


def _ends(documents):
    return list(itertools.accumulate(map(len, documents)))


def megatron(sequences, dtype="<u2", boundaries=None, name="a", modes=b""):
    boundaries = boundaries or list(range(len(sequences) + 1))
    code = {"u1": 1, "<i2": 3, "<i4": 4, "<i8": 5, "<u2": 8}[dtype]
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(boundaries))
    index += np.array(list(map(len, sequences)), "<i4").tobytes()
    index += (np.array([0, *_ends(sequences)[:-1]], "<i8") * np.dtype(dtype).itemsize).tobytes()
    return {
        f"{name}.bin": _flat(sequences, dtype),
        f"{name}.idx": index + np.array(boundaries, "<i8").tobytes() + modes,
    }


def modalities(documents, order="<", width=2, first=0, has_width=True, index=None):
    tokens = _flat(documents, f"{order}u{width}")
    header = struct.pack(f"{order}Q", len(tokens)) + (struct.pack(f"{order}I", width) if has_width else b"")
    entries = [
        (first + (end - len(ids)) * width, len(ids) * width)
        for ids, end in zip(documents, _ends(documents), strict=True)
    ]
    return {"a.pbin": header + tokens + pickle.dumps(index or entries)}


def datatrove(documents, dtype="<u2"):
    return {"a.ds": _flat(documents, dtype), "a.ds.index": np.array(_ends(documents), "<u8").tobytes()}


def llmc(documents, magic=20240520, version=1, dtype="<u2"):
    header = struct.pack("<3i", magic, version, _ends(documents)[-1]).ljust(1024, b"\0")
    return {"a.bin": header + _flat([[0, *ids[:-1]] for ids in documents], dtype)}


FORMS = {
    "megatron": megatron(DOCUMENTS),
    "megatron uint8": megatron(DOCUMENTS, "u1"),
    "megatron int64 with modes": megatron(DOCUMENTS, "<i8", modes=bytes(4)),
    "modalities": modalities(DOCUMENTS),
    "modalities of one byte": modalities(DOCUMENTS, width=1),
    "modalities 0.2.0": modalities(DOCUMENTS, first=12),
    "modalities big-endian": modalities(DOCUMENTS, ">", first=12),
    "modalities without a width": modalities(DOCUMENTS, ">", 4, first=8, has_width=False),
    "datatrove": datatrove(DOCUMENTS),
    "datatrove uint32": datatrove(DOCUMENTS, "<u4"),
    "llmc": llmc(DOCUMENTS),
    "llmc uint32": llmc(DOCUMENTS, 20240801, 7, "<u4"),
}
