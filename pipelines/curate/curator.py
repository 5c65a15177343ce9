"""What a curator is. docs/extending.md has a worked example.

`--help` imports every curator's module, so those import numpy and other large libraries within their functions.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import msgspec

from schemas.errors import TokenizerError
from schemas.settings import Config

if TYPE_CHECKING:
    from formats.tokenizer import Tokenizer
    from pipelines.curate.batch import Batch


class Context(NamedTuple):
    """What a curator can know before its job starts. `history` has the settings of the dataset's earlier curations."""

    tokenizer: "Tokenizer"
    history: list[dict[str, Any]]
    warn: Callable[[str], None]


class Plan(NamedTuple):
    """All that decides a curator's result. Tasks are reused only while it stays the same.

    `settings` go into the manifest, and so into the id. `options` and `data`, such as a model or a list, go only to
    the workers.
    """

    settings: Mapping[str, Any]
    options: Mapping[str, Any] = {}
    data: bytes = b""
    reads_text: bool = True


class Curator:
    """One step of curation. A worker makes it from its plan, and calls `apply` on batch after batch."""

    # Each field is a flag, a keyword and a YAML key of the `commands`. `__post_init__` may refuse a combination.
    Flags: ClassVar[type[Config]]
    commands: ClassVar[tuple[str, ...]] = ("pack", "curate")
    reasons: ClassVar[tuple[str, ...]] = ()  # Those for which it can drop a document.

    def __init__(self, settings: Mapping[str, Any], data: bytes = b"") -> None:
        """`settings` has the plan's settings and its options."""
        self.settings = settings

    @classmethod
    def is_on(cls, flags: Any) -> bool:
        return bool(flags != cls.Flags())

    @classmethod
    def plan(cls, flags: Any, context: Context) -> Plan:
        """Read the files that the flags name, and refuse what cannot work. It runs once, before any task."""
        return Plan(msgspec.to_builtins(flags))

    def apply(self, batch: "Batch") -> None:
        raise NotImplementedError


def without_text(subject: str) -> TokenizerError:
    return TokenizerError(
        f"{subject} was imported without its tokenizer, so it has no text to read. Import it again with --tokenizer, "
        "or keep to --min-tokens, --max-tokens and --dedup exact."
    )
