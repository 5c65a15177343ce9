"""The stretches of a rendered conversation that the assistant wrote, each with the message that it belongs to."""

from bisect import bisect_left
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from formats.tokenizer.chat.borders import Borders, Prompt
from formats.tokenizer.chat.conversation import RESULT_ROLES, SYSTEM_ROLES, Message, as_text
from formats.tokenizer.chat.marks import Rendering
from formats.tokenizer.chat.units import Units


class Stretch(NamedTuple):
    """Characters that belong to a message, by its number."""

    start: int
    stop: int
    message: int


class _AnchorRun(NamedTuple):
    """Consecutive anchors of one message. A message has several runs where a result is written inside it."""

    start: int
    stop: int
    message: int
    ends_in_call: bool


def own_stretches(rendering: Rendering) -> list[Stretch]:
    """List each message's own text, without what the template writes around it."""
    return [Stretch(run.start, run.stop, run.message) for run in _runs(rendering)]


def tagged_stretches(rendering: Rendering, messages: list[Message]) -> list[Stretch]:
    """List the generation blocks. One that holds several messages is cut where the text of each ends."""
    runs = _runs(rendering)
    stops = [run.stop for run in runs]
    stretches = []
    for start, stop in rendering.blocks:
        first = after = bisect_left(stops, start + 1)
        while after < len(runs) and runs[after].start < stop:
            after += 1
        if first == after:
            stretches.append(Stretch(start, stop, _nearest_answer(runs, first, messages)))
        for number in range(first, after):
            end = stop if number == after - 1 else runs[number].stop
            stretches.append(Stretch(start, end, runs[number].message))
            start = end
    return stretches


def _nearest_answer(runs: list[_AnchorRun], following: int, messages: list[Message]) -> int:
    """Find whose a block without text is: it ends the answer before it, or else it belongs to the next one."""
    previous = runs[following - 1].message if following else 0
    answers = (number for number in range(previous, len(messages)) if messages[number]["role"] == "assistant")
    return next(answers, previous)


def written_stretches(rendering: Rendering, messages: list[Message], borders: Borders) -> list[Stretch]:
    """List what the assistant wrote, from the end of each generation prompt through the token that stops the turn."""
    text, runs = rendering.text, _runs(rendering)
    system = as_text(messages[0].get("content", "")) if messages and messages[0]["role"] in SYSTEM_ROLES else None
    stretches: list[Stretch] = []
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
        prompt = borders.prompt(role_before in RESULT_ROLES, system)
        start = _after_prompt(borders.units, prompt, text, position) if is_adjacent else None
        if start is None:
            start = _after_header(borders, prompt, system, text, position, run.start)
        if start is None:
            start = position if follows_answer or not prompt.header_endings else run.start
        limit = runs[number + 1].start if number + 1 < len(runs) else len(text)
        position, previous = _after_ending(borders, run, text, limit), run.message
        stretches.append(Stretch(start, position, run.message))
    return stretches


def _runs(rendering: Rendering) -> list[_AnchorRun]:
    runs = []
    for message, group in groupby(rendering.anchors, attrgetter("message")):
        anchors = list(group)
        runs.append(_AnchorRun(anchors[0].position, anchors[-1].position, message, anchors[-1].element == "call"))
    return runs


def _after_prompt(units: Units, prompt: Prompt, text: str, position: int) -> int | None:
    """Pass as much of the prompt as stands at a position. Return None unless that includes its header."""
    if text.startswith(prompt.text, position):
        return position + len(prompt.text)
    passed, end = units.follow(prompt.units, text, position)
    return end if passed >= prompt.header else None


def _after_header(borders: Borders, prompt: Prompt, system: str | None, text: str, start: int, stop: int) -> int | None:
    """Search a gap for the last header, where more than the prompt stands before an answer."""
    for candidate in (prompt, borders.prompt(False, system)):
        for ending in candidate.header_endings:
            if (found := text.rfind(ending, start, stop)) >= 0:
                return borders.units.follow(candidate.after_header, text, found + len(ending))[1]
    return None


def _after_ending(borders: Borders, run: _AnchorRun, text: str, limit: int) -> int:
    ending = borders.call_ending if run.ends_in_call else borders.text_ending
    # A call's arguments follow its anchor, and may hold a plain ending such as a brace.
    search = text.rfind if run.ends_in_call and not ending.ends_in_token else text.find
    stop = run.stop
    for candidate in ending.texts:
        if (found := search(candidate, run.stop, limit)) >= 0:
            stop = found + len(candidate)
            break
    if ending.is_open:
        unit, end = borders.units.next_after_spaces(text, stop)
        is_stop = borders.units.is_token(unit) or (borders.units.is_tag(unit) and not ending.ends_in_token)
        if is_stop and end <= limit:
            return end
    return stop
