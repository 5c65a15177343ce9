"""Other tools' token formats. Each module has `cut`, which checks a file and plans its pieces, `read` and `write`."""

from collections.abc import Iterator

from formats.documents import Documents
from formats.peers import datatrove, llmc, megatron, modalities
from schemas.job import Piece

_READERS = {"megatron": megatron.read, "modalities": modalities.read, "datatrove": datatrove.read, "llmc": llmc.read}


def read_documents(piece: Piece, max_record: int) -> Iterator[Documents]:
    """A piece's documents, empty ones included, with ids that are not yet checked against a vocabulary."""
    assert piece.layout is not None
    return _READERS[piece.layout["format"]](piece, piece.layout, max_record)
