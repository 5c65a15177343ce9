"""The record of a drop, as a dataset stores it. docs/format.md is the specification."""

from schemas.manifest import Hash
from schemas.stored import Frozen


class Counterpart(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """A dropped document's twin, or the benchmark item that it quotes.

    A twin in a dataset of `--against` has that `dataset`'s id. An item has the start of its `text`.
    """

    file: str
    line: int
    dataset: Hash | None = None
    text: str | None = None


class StoredDrop(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """`line` counts from the first of its list. `opening` has the document's first ids.

    `measure` is what a rule found, or for a near duplicate the share of its signature that agrees with its twin's.
    """

    line: int
    reason: str
    tokens: int = 0
    measure: float | None = None
    twin: Counterpart | None = None
    item: Counterpart | None = None
    opening: list[int] = []


class DropList(Frozen, frozen=True, kw_only=True):
    """A file of drops in the order of their lines, which are among the `lines` from `first_line` of all sources."""

    hash: Hash
    first_line: int
    lines: int
