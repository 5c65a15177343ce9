"""The text of tokenized documents, many in one array of bytes: all of it, or in chats only what is said."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from formats.documents import Documents, Ids, Int64, Mask, offsets_of
from formats.tokenizer import Tokenizer
from formats.tokenizer.chat import ChatError, ChatTemplate, Message
from formats.tokenizer.chat.adapter import probe_call
from formats.tokenizer.spelling import spelling_of
from pipelines.curate.compiled import copy_16, helper, kernel, signed
from pipelines.curate.text.characters import Bytes
from schemas.errors import DamagedError

SLACK = 16  # Bytes that a copy may run past a token's end.
_SPACE, _LINE_FEED = b" \n"
_SPECIAL_PATTERN = rb"\xff[\xf8-\xfd]+\xfe"
_OTHER, _USER, _ASSISTANT = range(3)
# The texts of the made-up chats, by speaker, and a call's name. Any tokenizer that has the small letters keeps them.
_MARKERS, _NAME = ("zqother", "zquser", "zqassistant"), "zqname"
_MARKER = re.compile(f"({'|'.join(_MARKERS)}|{_NAME})".encode())
_SPECIAL, _LINE_START = re.compile(_SPECIAL_PATTERN), re.compile(rb"\n(?=\s*\S)")

_Probe = tuple[list[Message], list[Any] | None]


class Texts(NamedTuple):
    """Text `i` is the UTF-8 from `starts[i]` to `stops[i]`."""

    data: Bytes
    starts: Int64
    stops: Int64

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Texts":
        return cls.of_bytes([text.encode() for text in texts])

    @classmethod
    def of_bytes(cls, encoded: Sequence[bytes]) -> "Texts":
        edges = offsets_of(list(map(len, encoded)))
        return cls(np.frombuffer(bytearray().join(encoded), np.uint8), edges[:-1].copy(), edges[1:].copy())

    def chosen(self, numbers: Ids) -> "Texts":
        return Texts(self.data, self.starts[numbers], self.stops[numbers])


class TokenBytes(NamedTuple):
    """Each token's bytes, as where it starts in `pieces` and its size. Small numbers keep more of it in the cache."""

    pieces: Bytes
    starts: NDArray[np.uint32]
    sizes: NDArray[np.uint32]


class Speller:
    """Turns documents back into text, by joining the bytes of their tokens.

    Special tokens at either end are left out, and one within a document becomes a line break. A line break also ends
    a prefix, or an input's last word would run into its target's first. With `keeps_specials`, each special token
    becomes bytes that match `_SPECIAL_PATTERN`, which valid UTF-8 never has.
    """

    def __init__(self, tokenizer: Tokenizer, keeps_specials: bool = False) -> None:
        spelling = spelling_of(tokenizer)
        pieces = list(spelling.pieces)
        for number, token in enumerate(spelling.specials):
            marker = bytes([0xFF, *(0xF8 + int(digit) for digit in np.base_repr(number, 6)), 0xFE])
            pieces[token] = b" " if token == tokenizer.info.unk_id else marker if keeps_specials else b"\n"
        joined = np.frombuffer(bytearray().join([*pieces, bytes(SLACK)]), np.uint8)
        sizes = np.array(list(map(len, pieces)), np.uint32)
        self.token_bytes = TokenBytes(joined, offsets_of(sizes).astype(np.uint32), sizes)
        self._is_special = np.zeros(len(pieces), bool)
        self._is_special[spelling.specials] = not keeps_specials
        self._adds_space = spelling.adds_space

    def spell(self, documents: Documents) -> Texts:
        tokens, vocabulary = self.checked_tokens(documents), (self.token_bytes, self._is_special)
        return Texts(*_spell(tokens, documents.offsets, prefix_ends_of(documents), *vocabulary, self._adds_space))

    def checked_tokens(self, documents: Documents) -> Ids:
        return checked_tokens(documents, len(self._is_special))


def checked_tokens(documents: Documents, vocab_size: int) -> Ids:
    """Give ids that a compiled loop may look up. They are read-only as a shard's are, so one version serves."""
    if (highest := documents.tokens.max(initial=0)) >= vocab_size:
        raise DamagedError(f"A shard holds id {highest}, which is beyond its vocabulary. Run `tokenmill verify`.")
    tokens = documents.tokens.view()
    tokens.flags.writeable = False
    return tokens


def prefix_ends_of(documents: Documents) -> Int64:
    """Give the place at which each document's prefix ends."""
    prefix_ends = documents.offsets[:-1].copy()
    if documents.prefix is not None and len(documents):
        prefix_ends += np.add.reduceat(documents.prefix, documents.offsets[:-1], dtype=np.int64)
    return prefix_ends


@helper
def _spelled_size(tokens: Ids, token_bytes: TokenBytes) -> int:
    """Count the bytes that `_append_pieces` may write for some tokens."""
    size = SLACK
    for place in range(len(tokens)):
        size += token_bytes.sizes[tokens[place]]
    return size


@kernel
def _spell(
    tokens: Ids, offsets: Int64, prefix_ends: Int64, token_bytes: TokenBytes, is_special: Mask, adds_space: bool
) -> tuple[Bytes, Int64, Int64]:
    data = np.empty(_spelled_size(tokens, token_bytes) + len(prefix_ends), np.uint8)
    starts, stops = np.empty(len(prefix_ends), np.int64), np.empty(len(prefix_ends), np.int64)
    position = 0
    for document in range(len(prefix_ends)):
        first, last = offsets[document], offsets[document + 1]
        while first < last and is_special[tokens[first]]:
            first += 1
        while first < last and is_special[tokens[last - 1]]:
            last -= 1
        start = position
        if first < prefix_ends[document] < last:
            position = _append_pieces(tokens[first : prefix_ends[document]], token_bytes, data, position)
            data[position] = _LINE_FEED
            first, position = prefix_ends[document], position + 1
        position = _append_pieces(tokens[first:last], token_bytes, data, position)
        if adds_space and start < position and data[start] == _SPACE:
            start += 1
        starts[document], stops[document] = start, position
    return data, starts, stops


@helper
def _append_pieces(tokens: Ids, token_bytes: TokenBytes, data: Bytes, position: int) -> int:
    for place in range(len(tokens)):
        position = append_piece(tokens[place], token_bytes, data, position)
    return position


@helper
def append_piece(token: Any, token_bytes: TokenBytes, data: Bytes, position: int) -> int:
    pieces, starts, sizes = token_bytes
    start, size = signed(starts[token]), signed(sizes[token])
    copy_16(pieces, start, data, position)
    if size > 16:
        for done in range(16, size, 16):
            copy_16(pieces, start + done, data, position + done)
    return position + size


class _TurnBorders(NamedTuple):
    """After border `i`, `speakers[i]` goes on. One that `opens` counts only at the start of a chat."""

    texts: Texts
    speakers: Int64
    opens: Mask
    is_first_byte: Mask


class TurnReader:
    """Finds what the user and the assistant say in chats, without the system turn, the tools and the template.

    A shard has only the tokens. So a few made-up chats are rendered, and what the template writes between two of their
    texts is a border, which says whose text follows.

    Some templates join the system turn or the tools to a user's turn, with only an empty line between them.
    Then `joins_turns` is true, and of a user's turn only the last paragraph is sure to be the user's.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._speller, self._borders, self.joins_turns = Speller(tokenizer, keeps_specials=True), _borders_of([]), False
        if tokenizer.chat_template is None:
            return
        template = ChatTemplate(tokenizer)
        checks, probes = self._rendered(template, _probes(tool_count=2)), list(_probes(tool_count=1))
        # Where the end of a list of tools or of a result cannot be known, its start must be no border either.
        for chosen in (probes, probes[:3]):
            borders = _borders_of(self._rendered(template, chosen))
            said, whole = _said(Texts.of_bytes(checks), borders, False), b"".join(checks)
            other, *spoken = (b"".join(_strings(Texts(*said))).count(marker.encode()) for marker in _MARKERS)
            if spoken == [whole.count(marker.encode()) for marker in _MARKERS[1:]]:
                self._borders, self.joins_turns = borders, other > 0
                return

    def said(self, documents: Documents, only_last_paragraphs: bool = False) -> Texts:
        """Give what is said in each chat. It is empty where no border is found."""
        spelled = self._speller.spell(Documents(documents.tokens, documents.lengths))
        return Texts(*_said(spelled, self._borders, only_last_paragraphs))

    def _rendered(self, template: ChatTemplate, probes: Iterable[_Probe]) -> list[bytes]:
        runs = []
        for messages, tools in probes:
            try:
                runs.append(template.encode(messages, tools)[0])
            except ChatError:  # No stored chat is like it then.
                continue
        return _strings(self._speller.spell(Documents.of(runs)))


def _probes(tool_count: int) -> Iterator[_Probe]:
    """Yield three chats of plain turns, and then some with tools."""
    other, user, assistant = _MARKERS
    names = "ab"[:tool_count]
    system, question = {"role": "system", "content": other}, {"role": "user", "content": user}
    answer, call = {"role": "assistant", "content": assistant}, probe_call(_NAME, dict.fromkeys(names, assistant))
    calling: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "content": other, "tool_call_id": call["id"], "name": _NAME}
    properties = {name: {"type": "string", "description": other} for name in names}
    parameters = {"type": "object", "properties": properties, "required": list(names)}
    tool = {"type": "function", "function": {"name": other, "description": other, "parameters": parameters}}
    chat = [question, answer] * 2
    yield [question, answer, system, question, answer], None
    for tools in (None, [tool] * tool_count):
        for messages in (chat, [system, *chat], [question, calling, result, answer, question, answer]):
            yield messages, tools


def _strings(texts: Texts) -> list[bytes]:
    return [texts.data[start:stop].tobytes() for start, stop in zip(texts.starts, texts.stops, strict=True)]


def _gaps(rendered: list[bytes]) -> Iterator[tuple[bytes, int, bool]]:
    """Yield what stands before each new speaker, who that is, and whether it opens its chat. Yield each end too."""
    for text in rendered:
        *pieces, last = _MARKER.split(text)
        before, is_after_argument = None, False
        for gap, marker in zip(pieces[::2], map(bytes.decode, pieces[1::2]), strict=True):
            if marker == _NAME:  # After its arguments, a call's name is part of its result.
                speaker = _OTHER if is_after_argument else _ASSISTANT
            else:
                speaker = _MARKERS.index(marker)
                is_after_argument = speaker == _ASSISTANT
            if speaker != before:
                yield gap, speaker, before is None
            before = speaker
        if pieces:
            yield last, _ASSISTANT, False


def _borders_of(rendered: list[bytes]) -> _TurnBorders:
    """Take each gap whole, and its shortest ending that says as much, since dates, tools and arguments vary."""
    # A text may itself start with a space, a quote or a bracket.
    gaps = [(gap.lstrip(b" ").rstrip(b" \"'{["), speaker, opens) for gap, speaker, opens in _gaps(rendered)]
    gaps = [entry for entry in gaps if entry[0].strip()]
    said = [gap for gap, speaker, _ in gaps if speaker != _OTHER]
    gaps = [entry for entry in gaps if entry[1] != _OTHER or not any(gap.endswith(entry[0]) for gap in said)]
    unsaid = [gap for gap, speaker, _ in gaps if speaker == _OTHER]
    speakers: dict[tuple[bytes, bool], int] = {}
    for gap, speaker, opens in gaps:
        speakers.setdefault((gap, opens), speaker)
        starts = [match.start() for match in _SPECIAL.finditer(gap)]
        if speaker == _OTHER:
            rivals = said
            if starts and not any((token := _SPECIAL.findall(gap)[-1]) in rival for rival in rivals):
                speakers.setdefault((token, False), speaker)
        else:
            rivals = [*unsaid, *(other for other, who, _ in gaps if who not in (speaker, _OTHER))]
            starts = starts or [match.start() for match in _LINE_START.finditer(gap)]
        endings = (gap[start:] for start in reversed(starts))
        if ending := next((ending for ending in endings if not any(ending in rival for rival in rivals)), None):
            speakers.setdefault((ending, False), speaker)
    is_first_byte = np.zeros(256, bool)
    is_first_byte[[text[0] for text, _ in speakers]] = True
    texts, opens_chat = Texts.of_bytes([text for text, _ in speakers]), np.array([opens for _, opens in speakers], bool)
    return _TurnBorders(texts, np.array(list(speakers.values()), np.int64), opens_chat, is_first_byte)


@kernel
def _said(chats: Texts, borders: _TurnBorders, only_last_paragraphs: bool) -> tuple[Bytes, Int64, Int64]:
    said, size = np.empty(len(chats.data), np.uint8), 0
    starts, stops = np.empty_like(chats.starts), np.empty_like(chats.stops)
    for chat in range(len(starts)):
        starts[chat] = size
        size += _copy_said(
            chats.data[chats.starts[chat] : chats.stops[chat]], borders, only_last_paragraphs, said[size:]
        )
        stops[chat] = size
    return said, starts, stops


@helper
def _copy_said(chat: Bytes, borders: _TurnBorders, only_last_paragraphs: bool, said: Bytes) -> int:
    """Copy what is said, with a line break for each border. Of borders that overlap, the last to end decides."""
    speaker, border_end, size, turn_start, line_feeds = _OTHER, 0, 0, 0, 0
    for place in range(len(chat)):
        byte = chat[place]
        if borders.is_first_byte[byte]:
            end, next_speaker = _longest_border(chat, place, borders)
            if end > border_end:
                if only_last_paragraphs and speaker == next_speaker == _USER:
                    size = turn_start
                elif size and place >= border_end:
                    said[size], size = _LINE_FEED, size + 1
                speaker, border_end, turn_start, line_feeds = next_speaker, end, size, 0
        if place < border_end or speaker == _OTHER:
            continue
        if only_last_paragraphs and speaker == _USER and line_feeds > 1 and byte > 32:
            size = turn_start
        line_feeds = line_feeds + (byte == _LINE_FEED) if byte <= 32 else 0
        said[size], size = byte, size + 1
    return size


@helper
def _longest_border(chat: Bytes, place: int, borders: _TurnBorders) -> tuple[int, int]:
    (data, starts, stops), end, speaker = borders.texts, 0, _OTHER
    for border in range(len(starts)):
        size, same = stops[border] - starts[border], 0
        if end < place + size <= len(chat) and not (place and borders.opens[border]):
            while same < size and chat[place + same] == data[starts[border] + same]:
                same += 1
            if same == size:
                end, speaker = place + size, borders.speakers[border]
    return end, speaker
