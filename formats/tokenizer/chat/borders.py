"""Where a template without generation tags starts and ends what the assistant writes, as probes show.

It starts where the generation prompt leaves off. It ends with what the template writes after a turn both when that is
the last and when another follows. Where that holds no token, the next token is the one that stops the turn.
"""

from functools import cache, cached_property, lru_cache
from itertools import takewhile
from typing import NamedTuple

from formats.tokenizer.chat.conversation import Message
from formats.tokenizer.chat.dialect import probe_call
from formats.tokenizer.chat.renderer import Renderer
from formats.tokenizer.chat.units import Units, endings, shared_end, shared_start, without_last_spaces

_QUESTION: Message = {"role": "user", "content": "a"}
_ANSWER: Message = {"role": "assistant", "content": "b"}
# They have nothing in common but what the template writes around any call.
_CALLS = (probe_call("c", {"a": "x"}, "probecal1"), probe_call("d", {"b": 1}, "probecal2"), probe_call("e", {}))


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
    """`texts` are a turn's ending and its shorter forms. If it `is_open`, the token after it stops the turn."""

    texts: list[str]
    ends_in_token: bool
    is_open: bool


class Borders:
    def __init__(self, renderer: Renderer, units: Units, eos: str | None) -> None:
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
        ending = shared_end(*written)
        return self._ending(ending, is_open=not ending or not self.units.is_token(ending[-1]) or self._has_no_closer)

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
    def _has_no_closer(self) -> bool:
        """Tell whether it is the next turn's opener that stops a turn, as in GLM."""
        last, followed = self._after_answer
        if self.text_ending.texts:
            return False
        next_unit = next((unit for unit in followed if not unit.isspace()), "")
        closes_questions_too = next_unit in self._before_answers(False)[0]
        return not without_last_spaces(last) or not closes_questions_too

    def _ending(self, units: list[str], is_open: bool) -> Ending:
        return Ending(endings(units), bool(units) and self.units.is_tag(units[-1]), is_open)

    def _written(self, last: list[str], followed: list[str]) -> list[str]:
        """Keep what both have, short of the next header, which some templates write even after the last turn."""
        shared = shared_start(last, followed)
        rest = takewhile(lambda unit: unit not in self._openers, shared[1:])
        return without_last_spaces([*shared[:1], *rest])

    @cached_property
    def _openers(self) -> set[str]:
        """The tokens with which a conversation starts."""
        rendering = self.renderer.probe([_QUESTION, _ANSWER])
        units = (unit for unit in self.units.split(rendering.text if rendering else "") if not unit.isspace())
        return set(takewhile(self.units.is_tag, units)) - {self._eos}

    def _find_prompt(self, after_result: bool, system: str | None) -> Prompt:
        """The system turn has a say, since some templates switch reasoning by a word in it."""
        before_answers = self._before_answers(after_result)
        units = before_answers[0]
        if self._has_generation_prompt:
            history = _history(after_result)
            with_system = [{"role": "system", "content": system}, *history] if system else history
            units = self._tail(with_system, prompts=True) or self._tail(history, prompts=True)
        passed = min(self.units.follow(units, "".join(before), 0)[0] for before in before_answers)
        header = without_last_spaces(units[:passed])
        if after_result and units == self._tail(_history(True), prompts=False):
            units = [*units, *self._opening]  # Some templates write a header there that their prompt forgets.
        return Prompt("".join(units), units, len(header), endings(header))

    @cached_property
    def _opening(self) -> list[str]:
        """What the generation prompt adds after a question."""
        prompt, bare = self._tail([_QUESTION], prompts=True), self._tail([_QUESTION], prompts=False)
        return prompt[len(shared_start(prompt, bare)) :]

    @cached_property
    def _has_generation_prompt(self) -> bool:
        """A template may ask for an answer unbidden. With no prompt at all, an answer's header stands in for one."""
        prompt = self._tail([_QUESTION], prompts=True)
        is_whole_header = without_last_spaces(prompt) == without_last_spaces(self._before_answers(False)[0])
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
        start = max((anchor.position for anchor in rendering.anchors if anchor.message == number), default=None)
        if start is None:
            return []
        later = (anchor.position for anchor in rendering.anchors if anchor.message > number)
        return self.units.split(rendering.text[start : min(later, default=None)])

    def _tail(self, messages: list[Message], prompts: bool) -> list[str]:
        """Give what a probe has after its last message."""
        rendering = self.renderer.probe(messages, prompts)
        if rendering is None or not rendering.anchors:
            return []
        return self.units.split(rendering.text[rendering.anchors[-1].position :])


def _history(ends_in_result: bool) -> list[Message]:
    return [_QUESTION, _calling(_CALLS[0]), _result(_CALLS[0])] if ends_in_result else [_QUESTION]


def _calling(call: Message) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _result(call: Message) -> Message:
    return {"role": "tool", "content": "f", "tool_call_id": call["id"], "name": call["function"]["name"]}
