"""How much of a text a tokenizer loses: what is missing after encoding it and decoding it again."""

import difflib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from formats.text import one_line
from formats.tokenizer import Tokenizer

_EXAMPLE = 160  # Characters.


@dataclass
class Fidelity:
    """Characters are compared as counts, so a decoder's own spacing is no loss. `worst` loses the largest share."""

    characters: int = 0
    bytes: int = 0
    tokens: int = 0
    unknown: int = 0
    lost: Counter[str] = field(default_factory=Counter)
    worst: str | None = None

    @property
    def lost_share(self) -> float:
        return self.lost.total() / max(self.characters, 1)

    @property
    def unknown_rate(self) -> float:
        return self.unknown / max(self.tokens, 1)

    @property
    def visible_lost(self) -> int:
        return sum(count for character, count in self.lost.items() if not character.isspace())


def measure(tokenizer: Tokenizer, texts: Sequence[str]) -> Fidelity:
    result, worst = Fidelity(), 0.0
    for text, ids in zip(texts, tokenizer.engine.encode(texts), strict=True):
        known = ids if tokenizer.info.unk_id is None else ids[ids != tokenizer.info.unk_id]
        result.characters += len(text)
        result.bytes += len(text.encode())
        result.tokens += len(ids)
        result.unknown += len(ids) - len(known)
        before, after = _asked(tokenizer, text), tokenizer.engine.decode(known.tolist())
        if before != after and (lost := Counter(before) - Counter(after)):
            result.lost += lost
            if (share := lost.total() / len(text)) > worst:
                result.worst, worst = text, share
    return result


def excerpt(tokenizer: Tokenizer, text: str) -> str:
    """Pick a short stretch of the text: the first that loses something, if any does."""
    stretches: list[str] = re.findall(rf"(?s).{{1,{_EXAMPLE}}}(?:\s|$)|.{{1,{_EXAMPLE}}}", text)
    stretches = [stretch.rstrip(" ") or stretch for stretch in stretches]
    return next((stretch for stretch in stretches if measure(tokenizer, [stretch]).lost), stretches[0])


def marked(tokenizer: Tokenizer, text: str) -> tuple[str, str]:
    """Show the text before and after a round trip, with [-what is lost-] and {+what comes in its place+}."""
    words = re.compile(r"\[UNK\]|<unk>|\w+|(?s:.)")
    before, after = words.findall(text), words.findall(tokenizer.decode(tokenizer.encode(text)))
    left, right = "", ""
    matcher = difflib.SequenceMatcher(None, [_asked(tokenizer, word) for word in before], after, autojunk=False)
    for change, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
        old, new = "".join(before[old_start:old_stop]), "".join(after[new_start:new_stop])
        differs = change != "equal" and bool(old or new.strip(" "))
        left += f"[-{old}-]" if differs and old else old
        right += f"{{+{new}+}}" if differs and new else new
    return one_line(left), one_line(right)


def loss_warning(tokenizer: Tokenizer, texts: Sequence[str], found: Fidelity | None = None) -> str | None:
    found = found or measure(tokenizer, texts)
    if found.worst is None:
        return None
    remedy = "If that matters, choose another tokenizer."
    if not tokenizer.info.lowercase:
        lowered = measure(tokenizer, [text.lower() for text in texts])
        if found.unknown > lowered.unknown and found.visible_lost > 1.1 * lowered.visible_lost:
            remedy = f"Add --lowercase: with it the loss is {_percent(lowered.lost_share)}."
    before, after = marked(tokenizer, excerpt(tokenizer, found.worst))
    most = " ".join(repr(character) for character, _ in found.lost.most_common(8))
    return (
        f"The tokenizer loses text: {_percent(found.lost_share)} of the sampled characters, most of all {most}. "
        f"{_percent(found.unknown_rate)} of the tokens are unknown.\n  before: {before}\n  after:  {after}\n  {remedy}"
    )


def _percent(share: float) -> str:
    return f"{share:.2%}" if share == 0 or share >= 1e-4 else f"{share:.4%}"


def _asked(tokenizer: Tokenizer, text: str) -> str:
    """Apply the changes that the user asked for, which are no loss."""
    return text.lower().replace("\u03c2", "\u03c3") if tokenizer.info.lowercase else text
