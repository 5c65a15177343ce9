"""Tell who speaks in a chat. A shard has no roles, so made-up chats show what the template writes before each turn."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise

from formats.tokenizer import Tokenizer
from formats.tokenizer.chat.adapter import probe_call
from formats.tokenizer.chat.conversation import ChatError, Message
from formats.tokenizer.chat.render import shared_start
from formats.tokenizer.chat.template import ChatTemplate

_DISGUISED = re.compile("[\ud800-\udfff]")
# Where a template writes two roles alike, the first of these is named.
_ROLE_OF_MARKER = {"useruser": "user", "replyreply": "assistant", "rulerule": "system", "resultresult": "tool"}
_MARKER = re.compile(f"({'|'.join(_ROLE_OF_MARKER)})")
_USER, _ANSWER, _SYSTEM, _RESULT = ({"role": role, "content": marker} for marker, role in _ROLE_OF_MARKER.items())
_TOOL_NAME = "namename"
_CALL = probe_call(_TOOL_NAME, {"text": "replyreply"})
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_CHATS: list[list[Message]] = [
    [_USER],
    [_USER, _ANSWER, _USER, _ANSWER],
    [_SYSTEM, _USER, _ANSWER],
    [_USER, _CALLING],
    [_USER, _CALLING, {**_RESULT, "tool_call_id": _CALL["id"], "name": _TOOL_NAME}, _ANSWER],
]


class Speakers:
    def __init__(self, tokenizer: Tokenizer, spell: Callable[[Sequence[int]], str]) -> None:
        template, chats, endings = ChatTemplate(tokenizer), [], []
        for messages in _CHATS:
            try:
                chat = _MARKER.split(spell(template.encode(messages)[0].tolist()))  # Its text and a marker in turn.
            except ChatError:  # No stored chat is like it then.
                continue
            chats.append(chat)
            if len(chat) > 1 and _ROLE_OF_MARKER[chat[-2]] == messages[-1]["role"]:  # It may leave a call out.
                endings.append(chat[-1])
        gaps = [
            (gap, _ROLE_OF_MARKER[after])
            for chat in chats
            for (before, after), gap in zip(pairwise(chat[1::2]), chat[2::2], strict=False)
            if before != after
        ]
        self._openings = {_ROLE_OF_MARKER[chat[1]]: chat[0] for chat in reversed(chats) if len(chat) > 1}
        self._headers: dict[str, tuple[str, int]] = {}  # With its speaker, and where in it the turn starts.
        for role in _ROLE_OF_MARKER.values():
            for gap in (gap for gap, its_role in gaps if its_role == role):
                self._add_header(role, gap, endings)
        by_length = sorted(self._headers, key=len, reverse=True)
        self._header = re.compile("|".join(map(re.escape, by_length)) or "(?!)")

    def _add_header(self, role: str, gap: str, endings: list[str]) -> None:
        """Take the end of the earlier turn off a gap, unless too little is left to tell it from a user's words."""
        gap = gap.partition(_TOOL_NAME)[0]
        rests = [gap, *(gap[len(shared_start(gap, ending)) :] for ending in endings)]
        rests += [gap.rpartition(ending.strip())[2] for ending in endings if ending.strip()]
        header = min(rests, key=len).lstrip()
        if _DISGUISED.search(header) or (header and not _DISGUISED.search(gap)):
            self._headers.setdefault(header, (role, 0))
        elif gap.strip():
            self._headers.setdefault(gap, (role, len(gap) - len(header)))

    def turns(self, text: str, is_start: bool) -> list[tuple[int, str]]:
        """Find where each turn of a text starts, with its speaker. The text may be a later part of its chat."""
        found = [(match.start(), *self._headers[match[0]]) for match in self._header.finditer(text)]
        starts = [(start + offset, role) for start, role, offset in found]
        if not is_start:
            return starts
        as_user, as_system = (len(shared_start(text, self._openings.get(role, ""))) for role in ("user", "system"))
        if as_system > as_user:
            return [(0, "system"), *(turn for turn in starts if turn[0] >= as_system)]
        if not starts or starts[0][1] != "user":
            return [(0, "user"), *starts]
        has_preamble = bool(_DISGUISED.sub("", text[: starts[0][0]]).strip())  # The template's own system prompt.
        return [(0, "system"), *starts] if has_preamble else [(0, "user"), *starts[1:]]


def disguised(special_token: str) -> str:
    """Spell a special token in as many surrogates, which no decoded text has."""
    return "".join(chr(0xD800 + ord(character) % 0x800) for character in special_token)
