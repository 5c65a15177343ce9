"""`additions.json`: what a folder's configs change about its `.model`. docs/format.md is the specification."""

from typing import Literal

from formats.tokenizer.sentence_piece.model import PieceModel, PieceType, without_dummy_prefix, without_squeezing
from schemas.manifest import TokenId
from schemas.stored import Frozen

# Added tokens cut a text into stretches. These get the model's dummy prefix: each one, each one that does not start
# with a space, the first one unless it starts with a space, or none.
DummyPrefix = Literal["each", "unspaced", "first", "none"]


class AddedToken(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """A token that is found in the raw text, or a special one, which only a chat template can write.

    `lstrip` and `rstrip` take in the white space on one side. A `single_word` is not found inside a word.
    """

    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False

    def __post_init__(self) -> None:
        self.content.encode()  # JSON can spell a lone surrogate, which is no text.

    @property
    def has_rules(self) -> bool:
        return self.lstrip or self.rstrip or self.single_word


class Additions(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """`tokens` are in the order of their ids. Those beyond the model's follow it with no gap.

    `keeps_spaces` switches off the model's removal of extra spaces.
    """

    tokens: dict[TokenId, AddedToken] = {}
    dummy_prefix: DummyPrefix = "each"
    keeps_spaces: bool = False

    def applied_to(self, data: bytes) -> bytes:
        """Change a model so that its pieces have the tokens' names, and no text gives a special one."""
        if self.tokens:
            data = self._with_tokens(PieceModel(data))
        if self.dummy_prefix == "none":
            data = without_dummy_prefix(data)
        return without_squeezing(data) if self.keeps_spaces else data

    def _with_tokens(self, model: PieceModel) -> bytes:
        changed = {}
        for token_id, token in self.tokens.items():
            if token_id >= len(model.pieces):
                continue
            piece = model.pieces[token_id]._replace(text=token.content)
            if token.special and is_spelled(piece.text, piece.type):
                piece = piece._replace(type=PieceType.CONTROL)
            changed[token_id] = piece
        return model.with_pieces(changed)


def is_spelled(text: str, piece_type: PieceType) -> bool:
    """Tell whether text gives this piece, and could do without it. A single character could not."""
    return piece_type in (PieceType.NORMAL, PieceType.USER_DEFINED) and len(text) > 1
