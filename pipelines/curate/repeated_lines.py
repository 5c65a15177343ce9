"""`--max-line-repeats`: remove the lines that many documents share, such as menus and footers."""

from typing import TYPE_CHECKING, Annotated

from pipelines.curate.curator import Context, Curator, Plan
from schemas.errors import SettingsError, TokenizerError
from schemas.settings import Config, Positive, about

if TYPE_CHECKING:
    from formats.tokenizer import Tokenizer
    from pipelines.curate.batch import Batch

COLUMN, REASON = "repeated_lines", "repeated-lines"
_LINES = "a\n\nb c\r\nd"
_RARE_LETTERS = "ǂ ꙮ 鱻 𐍈"


class RepeatedLines(Curator):
    """One batch cannot show that a line repeats, so stages in `job/curating/count_lines.py` count them first.

    A scan then has a `LineRemover` in this curator's place.
    """

    class Flags(Config, frozen=True, kw_only=True):
        max_line_repeats: Annotated[
            Positive | None, about("Remove each line with a letter that more than this many documents have.")
        ] = None

    reasons = (REASON,)

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        manifest = context.dataset.manifest if context.dataset else None
        if (kind := manifest.kind if manifest else context.kind) != "text":
            raise SettingsError(
                f"--max-line-repeats is for plain text. In documents of the kind {kind}, it would remove the lines of "
                "their template and of shared instructions. Leave it out."
            )
        if manifest and manifest.repeats > 1:
            raise SettingsError(
                "--max-line-repeats would count this mixture's repeats as other documents, and remove their lines. "
                "Curate its datasets, and then mix them."
            )
        if context.tokenizer.files:
            _check_keeps_lines(context.tokenizer)
        adds_up = manifest is not None and COLUMN in manifest.column_names("measure")
        return Plan({"max_line_repeats": flags.max_line_repeats}, {"adds_up": adds_up}, reads_columns=adds_up)

    def apply(self, batch: "Batch") -> None:
        """Leave a batch as it is where nothing was counted, as in the sample of `check`."""


def _check_keeps_lines(tokenizer: "Tokenizer") -> None:
    """The lines are read from the tokens, so two different ones must not look alike there."""
    from formats.tokenizer.spelling import spelling_of

    spelling = spelling_of(tokenizer)
    if spelling.of(tokenizer.encode(_LINES)).count(b"\n") != _LINES.count("\n"):
        loss = "line breaks"
    elif any(spelling.of(tokenizer.encode(letter)).isascii() for letter in _RARE_LETTERS.split()):
        loss = "rare letters"
    else:
        return
    raise TokenizerError(
        f"--max-line-repeats reads the lines from the tokens, and this tokenizer loses {loss}. Remove them with a "
        "byte-level tokenizer, such as openai-community/gpt2. Then `tokenmill export --to jsonl`, and pack those files."
    )
