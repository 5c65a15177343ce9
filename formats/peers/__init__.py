"""Other tools' token formats.

Each module has `cut`, which checks a file and plans its pieces, `read`, `write`, and `ENDINGS`: a pattern of all that
can follow a split's name in the files of an export.
"""

from collections.abc import Iterator

from formats.documents import Documents
from formats.peers import datatrove, llmc, megatron, modalities
from schemas.sources import Piece

_READERS = {"megatron": megatron.read, "modalities": modalities.read, "datatrove": datatrove.read, "llmc": llmc.read}


def read_documents(piece: Piece, max_record: int) -> Iterator[Documents]:
    """Read a piece's documents, empty ones included, with ids that are not yet checked against a vocabulary."""
    assert piece.token_file is not None
    return _READERS[piece.token_file["format"]](piece, piece.token_file, max_record)
