"""Find the spans of a rendered conversation that the assistant wrote.

A template may mark them with `{% generation %}` tags. For any other, they are found from what the template writes
before and after an answer in probes, which are small made-up conversations.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from itertools import groupby, takewhile
from operator import attrgetter
from typing import NamedTuple

from formats.tokenizer.chat.adapter import probe_call
from formats.tokenizer.chat.conversation import RESULT_ROLES, SYSTEM_ROLES, Message, as_text
from formats.tokenizer.chat.render import Renderer, Rendering, shared_start
from formats.tokenizer.engines import Engine

_TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{1,40}\]"
_SPACES = re.compile(r"\s*")

_QUESTION: Message = {"role": "user", "content": "a"}
_ANSWER: Message = {"role": "assistant", "content": "b"}
# They have nothing in common but what the template writes around any call.
_CALLS = (probe_call("c", {"a": "x"}, "probecal1"), probe_call("d", {"b": 1}, "probecal2"), probe_call("e", {}))


class UnitSplitter:
    """Splits text into units: tokens, tags, words and single characters. A match never ends inside a unit."""

    def __init__(self, engine: Engine) -> None:
        self._tag = re.compile(_TAG)
        tags = (token for token in engine.vocabulary if token and token[0] in "<[" and self._tag.fullmatch(token))
        self._tokens = {*tags, *(token for token in engine.specials if len(token) > 1 and not token.isspace())}
        others = sorted((token for token in self._tokens if not self._tag.fullmatch(token)), key=len, reverse=True)
        self._unit = re.compile("|".join([*map(re.escape, others), _TAG, r"\w+", "."]), re.DOTALL)

    def split(self, text: str) -> list[str]:
        return self._unit.findall(text)

    def is_token(self, unit: str) -> bool:
        """Tell whether a unit is a special token, or a tag that the vocabulary has whole."""
        return unit in self._tokens

    def is_tag(self, unit: str) -> bool:
        """Tell whether a unit is a token, or looks like one."""
        return unit in self._tokens or bool(self._tag.fullmatch(unit))

    def next_after_spaces(self, text: str, position: int) -> tuple[str, int]:
        """Give the first unit from a position on that is no space, and where it ends."""
        spaces = _SPACES.match(text, position)
        unit = self._unit.match(text, spaces.end() if spaces else position)
        return (unit[0], unit.end()) if unit else ("", position)

    def follow(self, units: Sequence[str], text: str, position: int) -> tuple[int, int]:
        """Follow units along a text, past differences in spacing. Give how many were passed, and the place reached."""
        for number, unit in enumerate(units):
            if unit.isspace():
                position += text.startswith(unit, position)
                continue
            found, end = self.next_after_spaces(text, position)
            if found != unit:
                return number, position
            position = end
        return len(units), position


def _shared_end(*sequences: Sequence[str]) -> list[str]:
    return shared_start(*(sequence[::-1] for sequence in sequences))[::-1]


def _without_last_spaces(units: Sequence[str]) -> list[str]:
    kept = list(units)
    while kept and kept[-1].isspace():
        kept.pop()
    return kept


def _endings(units: Sequence[str]) -> list[str]:
    """List the texts that end as these units do, from the longest to the shortest that is not blank."""
    texts = ("".join(units[start:]) for start in range(max(len(units) - 64, 0), len(units)))
    return [text for text in texts if text.strip()]


class Prompt(NamedTuple):
    """What stands between a message and the answer that is asked for after it.

    Its first `header` units precede every answer, and `header_endings` serve to search for them. The rest, such as an
    opening <think>, may be missing from a finished turn.
    """

    text: str
    units: list[str]
    header: int
    header_endings: list[str]

    @property
    def after_header(self) -> list[str]:
        return self.units[self.header :]


class Ending(NamedTuple):
    """`texts` are a turn's ending and its shorter forms. With `is_open`, the token after it stops the turn."""

    texts: list[str]
    ends_in_token: bool
    is_open: bool


class TurnBoundaries:
    """Where a template without generation tags starts and ends an answer, found by rendering probes.

    An answer starts where the generation prompt leaves off. It ends with what the template writes after a turn, both
    when that is the last and when another follows. If that holds no token, the next token is the one that stops it.
    """

    def __init__(self, renderer: Renderer, units: UnitSplitter, eos: str | None) -> None:
        self.renderer, self.units, self._eos = renderer, units, eos
        self.prompt = lru_cache(256)(self._find_prompt)
        self._before_answers = cache(self._find_text_before_answers)

    @cached_property
    def text_ending(self) -> Ending:
        last, followed = self._after_answer
        written = self._written(last, followed)
        return self._ending(written, is_open=not written or not self.units.is_token(written[-1]))

    @cached_property
    def call_ending(self) -> Ending:
        written = []
        for call in _CALLS:
            start = [_QUESTION, _calling(call)]
            followed = self._after(1, [*start, _result(call)]) or self._after(1, [*start, _QUESTION])
            last = self._after(1, start)
            written.append(self._written(last or followed, followed or last))
        ending = _shared_end(*written)
        return self._ending(ending, is_open=not ending or not self.units.is_token(ending[-1]) or self._has_no_end_token)

    @cached_property
    def stop_token(self) -> str | None:
        """The first unit after a last answer, or where there is none, the one that opens the next turn."""
        last, followed = self._after_answer
        return next((unit for unit in [*last, *followed] if not unit.isspace()), None)

    @cached_property
    def _after_answer(self) -> tuple[list[str], list[str]]:
        """What follows an answer that is the last message, and one that is not."""
        return self._after(1, [_QUESTION, _ANSWER]), self._after(1, [_QUESTION, _ANSWER, _QUESTION])

    @cached_property
    def _has_no_end_token(self) -> bool:
        """Tell whether it is the next turn's opener that stops a turn, as in GLM."""
        last, followed = self._after_answer
        if self.text_ending.texts:
            return False
        next_unit = next((unit for unit in followed if not unit.isspace()), "")
        closes_questions_too = next_unit in self._before_answers(False)[0]
        return not _without_last_spaces(last) or not closes_questions_too

    def _ending(self, units: list[str], is_open: bool) -> Ending:
        return Ending(_endings(units), bool(units) and self.units.is_tag(units[-1]), is_open)

    def _written(self, last: list[str], followed: list[str]) -> list[str]:
        """Keep what both have, short of the next header, which some templates write even after the last turn."""
        shared = shared_start(last, followed)
        rest = takewhile(lambda unit: unit not in self._openers, shared[1:])
        return _without_last_spaces([*shared[:1], *rest])

    @cached_property
    def _openers(self) -> set[str]:
        """The tokens with which a conversation starts."""
        rendering = self.renderer.probe([_QUESTION, _ANSWER])
        units = (unit for unit in self.units.split(rendering.text if rendering else "") if not unit.isspace())
        return set(takewhile(self.units.is_tag, units)) - {self._eos}

    def _find_prompt(self, after_result: bool, system: str | None) -> Prompt:
        """The prompt depends on the system turn, since some templates switch reasoning by a word in it."""
        before_answers = self._before_answers(after_result)
        units = before_answers[0]
        if self._has_generation_prompt:
            history = _history(after_result)
            with_system = [{"role": "system", "content": system}, *history] if system else history
            units = self._tail(with_system, prompts=True) or self._tail(history, prompts=True)
        passed = min(self.units.follow(units, "".join(before), 0)[0] for before in before_answers)
        header = _without_last_spaces(units[:passed])
        if after_result and units == self._tail(_history(True), prompts=False):
            units = [*units, *self._opening]  # Some templates write a header there that their prompt forgets.
        return Prompt("".join(units), units, len(header), _endings(header))

    @cached_property
    def _opening(self) -> list[str]:
        """What the generation prompt adds after a question."""
        prompt, bare = self._tail([_QUESTION], prompts=True), self._tail([_QUESTION], prompts=False)
        return prompt[len(shared_start(prompt, bare)) :]

    @cached_property
    def _has_generation_prompt(self) -> bool:
        """Some templates always write the prompt. With no prompt at all, an answer's header serves as one."""
        prompt = self._tail([_QUESTION], prompts=True)
        is_whole_header = _without_last_spaces(prompt) == _without_last_spaces(self._before_answers(False)[0])
        return is_whole_header or bool(self._opening)

    def _find_text_before_answers(self, after_result: bool) -> list[list[str]]:
        """Give what precedes an answer: an earlier one, the last, one with reasoning, and one that is a call."""
        history = _history(after_result)
        sequels = [_ANSWER, _QUESTION, _ANSWER], [_ANSWER], [_ANSWER | {"reasoning": "g"}], [_calling(_CALLS[1])]
        found = [self._after(len(history) - 1, [*history, *sequel]) for sequel in sequels]
        return [units for units in found if units] or [[]]

    def _after(self, number: int, messages: list[Message]) -> list[str]:
        """Give what a probe has between one of its messages and the next that is rendered."""
        rendering = self.renderer.probe(messages)
        if rendering is None:
            return []
        start = max((mark.position for mark in rendering.marks if mark.message == number), default=None)
        if start is None:
            return []
        later = (mark.position for mark in rendering.marks if mark.message > number)
        return self.units.split(rendering.text[start : min(later, default=None)])

    def _tail(self, messages: list[Message], prompts: bool) -> list[str]:
        """Give what a probe has after its last message."""
        rendering = self.renderer.probe(messages, prompts)
        if rendering is None or not rendering.marks:
            return []
        return self.units.split(rendering.text[rendering.marks[-1].position :])


def _history(ends_in_result: bool) -> list[Message]:
    return [_QUESTION, _calling(_CALLS[0]), _result(_CALLS[0])] if ends_in_result else [_QUESTION]


def _calling(call: Message) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _result(call: Message) -> Message:
    return {"role": "tool", "content": "f", "tool_call_id": call["id"], "name": call["function"]["name"]}


class MessageSpan(NamedTuple):
    """Characters that belong to a message, by its number."""

    start: int
    stop: int
    message: int


class _MarkRun(NamedTuple):
    """Consecutive marks of one message. A message has several runs where a result is written inside it."""

    start: int
    stop: int
    message: int
    ends_in_call: bool


def own_spans(rendering: Rendering) -> list[MessageSpan]:
    """List each message's own text, without what the template writes around it."""
    return [MessageSpan(run.start, run.stop, run.message) for run in _runs(rendering)]


def tagged_spans(rendering: Rendering, messages: list[Message]) -> list[MessageSpan]:
    """List the generation blocks. One that holds several messages is cut where the text of each ends."""
    runs = _runs(rendering)
    stops = [run.stop for run in runs]
    spans = []
    for start, stop in rendering.blocks:
        first = after = bisect_left(stops, start + 1)
        while after < len(runs) and runs[after].start < stop:
            after += 1
        if first == after:
            spans.append(MessageSpan(start, stop, _nearest_answer(runs, first, messages)))
        for number in range(first, after):
            end = stop if number == after - 1 else runs[number].stop
            spans.append(MessageSpan(start, end, runs[number].message))
            start = end
    return spans


def _nearest_answer(runs: list[_MarkRun], following: int, messages: list[Message]) -> int:
    """Find the message of a block that has no text: the answer before it, or else the next one."""
    previous = runs[following - 1].message if following else 0
    answers = (number for number in range(previous, len(messages)) if messages[number]["role"] == "assistant")
    return next(answers, previous)


def written_spans(rendering: Rendering, messages: list[Message], boundaries: TurnBoundaries) -> list[MessageSpan]:
    """List what the assistant wrote, from the end of each generation prompt through the token that stops the turn."""
    text, runs = rendering.text, _runs(rendering)
    system = as_text(messages[0].get("content", "")) if messages and messages[0]["role"] in SYSTEM_ROLES else None
    spans: list[MessageSpan] = []
    position, previous = 0, None  # Where the run before ends, and its message.
    for number, run in enumerate(runs):
        if messages[run.message]["role"] != "assistant":
            position, previous = run.stop, run.message
            continue
        follows_answer = previous is not None and messages[previous]["role"] == "assistant"
        if previous is not None and (previous > run.message or previous == run.message - 1):
            role_before, is_adjacent = messages[previous]["role"], not follows_answer
        else:  # A message between the two is blank, or was dropped.
            role_before, is_adjacent = messages[max(run.message - 1, 0)]["role"], False
        prompt = boundaries.prompt(role_before in RESULT_ROLES, system)
        start = _after_prompt(boundaries.units, prompt, text, position) if is_adjacent else None
        if start is None:
            start = _after_header(boundaries, prompt, system, text, position, run.start)
        if start is None:
            start = position if follows_answer or not prompt.header_endings else run.start
        limit = runs[number + 1].start if number + 1 < len(runs) else len(text)
        position, previous = _after_ending(boundaries, run, text, limit), run.message
        spans.append(MessageSpan(start, position, run.message))
    return spans


def _runs(rendering: Rendering) -> list[_MarkRun]:
    runs = []
    for message, group in groupby(rendering.marks, attrgetter("message")):
        marks = list(group)
        runs.append(_MarkRun(marks[0].position, marks[-1].position, message, marks[-1].element == "call"))
    return runs


def _after_prompt(units: UnitSplitter, prompt: Prompt, text: str, position: int) -> int | None:
    """Pass as much of the prompt as stands at a position. Return None unless that includes its header."""
    if text.startswith(prompt.text, position):
        return position + len(prompt.text)
    passed, end = units.follow(prompt.units, text, position)
    return end if passed >= prompt.header else None


def _after_header(
    boundaries: TurnBoundaries, prompt: Prompt, system: str | None, text: str, start: int, stop: int
) -> int | None:
    """Search a gap for the last header, where more than the prompt stands before an answer."""
    for candidate in (prompt, boundaries.prompt(False, system)):
        for ending in candidate.header_endings:
            if (found := text.rfind(ending, start, stop)) >= 0:
                return boundaries.units.follow(candidate.after_header, text, found + len(ending))[1]
    return None


def _after_ending(boundaries: TurnBoundaries, run: _MarkRun, text: str, limit: int) -> int:
    ending = boundaries.call_ending if run.ends_in_call else boundaries.text_ending
    # A call's arguments follow its mark, and may hold a plain ending such as a brace.
    search = text.rfind if run.ends_in_call and not ending.ends_in_token else text.find
    stop = run.stop
    for candidate in ending.texts:
        if (found := search(candidate, run.stop, limit)) >= 0:
            stop = found + len(candidate)
            break
    if ending.is_open:
        unit, end = boundaries.units.next_after_spaces(text, stop)
        is_stop = boundaries.units.is_token(unit) or (boundaries.units.is_tag(unit) and not ending.ends_in_token)
        if is_stop and end <= limit:
            return end
    return stop
