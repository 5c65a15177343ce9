"""The result of `tokenmill train-tokenizer`."""

from schemas.results import Result
from schemas.stored import Frozen


class SourceCompression(Frozen, frozen=True, kw_only=True):
    """Bytes a token on the held-out text of one file, or of several `files` where there are many.

    `compared` has the same figure for each tokenizer of `--compare`. With no held-out text there are no figures.
    """

    source: str
    files: int
    sample_bytes: int
    held_out_bytes: int
    bytes_per_token: float | None
    compared: dict[str, float]


class TokenizerResult(Result, frozen=True, kw_only=True):
    """A tokenizer in the folder `url`. In `bytes_per_token` and `compared`, each source counts by its size.

    `records`, `rejected` and `dropped_by` count the records that were read for the sample.
    """

    url: str
    vocab_size: int
    special_tokens: dict[str, int]
    eos: str
    split_pattern: str
    files: int
    records: int
    rejected: int
    dropped_by: dict[str, int]
    sample_bytes: int
    held_out_bytes: int
    bytes_per_token: float | None
    compared: dict[str, float]
    sources: list[SourceCompression]
    warnings: list[str]
