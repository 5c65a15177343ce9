"""What a curator is. docs/extending.md has a worked example.

`--help` imports every curator's module, so those import numpy and other large libraries within their functions.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import msgspec

from schemas.curation_stages import FunctionTrace, WorksOn
from schemas.errors import SettingsError, TokenizerError
from schemas.manifest import ColumnOrigin, Kind
from schemas.settings import Config

if TYPE_CHECKING:
    from formats.dataset import Snapshot
    from formats.tokenizer import Tokenizer
    from pipelines.curate.batch import Batch


class Context(NamedTuple):
    """What a curator can know before its job starts. `pack` has no `dataset` yet.

    `measured` names the measures that each document has: in the dataset's columns, or from an earlier curator.
    `share` is that of the documents which `annotate --sample` is to measure. `settings` are those of the earlier
    curators. `kind` and `has_pages` say what a pack reads.
    """

    command: str
    tokenizer: "Tokenizer"
    dataset: "Snapshot | None"
    warn: Callable[[str], None]
    measured: frozenset[str] = frozenset()
    share: float | None = None
    settings: Mapping[str, Any] = {}
    kind: Kind = "text"
    has_pages: bool = False

    @property
    def has_language(self) -> bool:
        return self.measured >= {"language", "language_score"}


class Plan(NamedTuple):
    """All that decides a curator's result. Tasks are reused only while it stays the same.

    `settings` go into the manifest, and so into the id. `options` and `data`, such as a model or a list, go only to
    the workers. A curator that `works_on` records gets `drops_record` in place of `apply`, and one on texts may edit
    them. `measures` names the columns that it adds for later curators, and `origin` says what they are, if not what the
    command implies. `annotations` names columns that it makes anew, so that a rerun carries no earlier values over.
    One that `calls_function` depends on more than its plan, so a task is reused only once it `confirms` that.
    """

    settings: Mapping[str, Any]
    options: Mapping[str, Any] = {}
    data: bytes = b""
    reads_text: bool = True
    reads_columns: bool = False
    works_on: WorksOn = "documents"
    measures: tuple[str, ...] = ()
    origin: ColumnOrigin | None = None
    annotations: tuple[str, ...] = ()
    calls_function: bool = False


class Curator:
    """One step of curation. A worker makes it from its plan, and calls `apply` on batch after batch."""

    # Each field is a flag, a keyword and a YAML key of the `commands`. `__post_init__` may refuse a combination.
    Flags: ClassVar[type[Config]]
    commands: ClassVar[tuple[str, ...]] = ("pack", "curate")
    reasons: ClassVar[tuple[str, ...]] = ()  # Those for which it can drop a document.
    is_private: ClassVar[bool] = False  # It may drop for privacy or consent, so its job stores no dropped text.
    fields: tuple[str, ...] = ()  # Those that `drops_record` reads.

    def __init__(self, settings: Mapping[str, Any], data: bytes = b"") -> None:
        """`settings` has the plan's settings and its options."""
        self.settings = settings

    @classmethod
    def is_on(cls, flags: Any) -> bool:
        return bool(flags != cls.Flags())

    @classmethod
    def plan(cls, flags: Any, context: Context) -> Plan:
        """Read the files that the flags name, and refuse what cannot work. It runs once, before any task."""
        values = msgspec.to_builtins(flags)
        return Plan(values) if cls.reasons else Plan({}, values)

    def apply(self, batch: "Batch") -> None:
        raise NotImplementedError

    def drops_record(self, record: Mapping[str, Any], counts: Counter[str]) -> str | None:
        """Give the reason for which a raw record goes, if it does."""
        raise NotImplementedError

    def confirms(self, traces: Mapping[str, FunctionTrace], batch_of: Callable[[list[int]], "Batch"]) -> bool:
        """Tell whether it would again give the result that left these traces in a shard's batches."""
        return True

    def close(self) -> None:
        """End the processes that it has started."""

    @classmethod
    def review(cls, settings: Mapping[str, Any], counts: Counter[str]) -> list[str]:
        """Look at what the job's tasks counted, before it commits. Give warnings, or raise an error to stop it."""
        return []


def without_column(flag: str, name: str, known: list[str]) -> SettingsError:
    return SettingsError(
        f"{flag} needs the column {name!r}, and the dataset has only: {', '.join(known)}. A field becomes a column "
        "with `pack --keep-field`, a measure with `annotate --measure`, and a score with `annotate --score`."
    )


def path_of_numbers(flag: str, name: str, schema: Any) -> list[str]:
    """Find a column of numbers in a dataset's schema, and the keys that lead to them within it."""
    from formats.dataset.column_types import holds_numbers
    from formats.dataset.columns import column_path
    from pipelines.read.arrow_rows import column_paths

    if (path := column_path(schema, name)) is None:
        raise without_column(flag, name, column_paths(schema))
    found = schema.field(path[0]).type
    for key in path[1:]:
        found = found.field(key).type if hasattr(found, "names") else found
    if not holds_numbers(found):
        raise SettingsError(f"{flag} needs a column of numbers, and {name!r} has the type {found}. Name another.")
    return path


def without_text(subject: str) -> TokenizerError:
    return TokenizerError(
        f"{subject} was imported without its tokenizer, so it has no text to read. Import it again with --tokenizer, "
        "or keep to --min-tokens, --max-tokens and --dedup exact."
    )
