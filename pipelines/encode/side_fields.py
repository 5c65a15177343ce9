"""Fields beside a chat or a pair that change what it teaches: a verdict on the answer, and more of the prompt.

A record is bad where packing it without one of them would train on the wrong thing.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from formats.tokenizer.chat.conversation import parsed
from pipelines.read.records import BadRecord, top_keys

SYSTEM_FIELDS = ("system", "system_prompt", "system_message", "system_instruction")
_PROMPT_FIELDS = (*SYSTEM_FIELDS, "context", "history")
_VERDICT_FIELDS = ("label", "kto_tag")
SIDE_FIELDS = (*_PROMPT_FIELDS, *_VERDICT_FIELDS, "input")


def without(record: Mapping[str, Any], ignored: Collection[str]) -> Mapping[str, Any]:
    return {name: value for name, value in record.items() if name not in ignored} if ignored else record


def check_side_fields(record: Mapping[str, Any], used: Iterable[str], texts: Iterable[str], is_pair: bool) -> None:
    """Refuse an answer that is labelled bad, and a part of the prompt that is not among the `used` fields' `texts`."""
    present = record.keys() & SIDE_FIELDS
    if not present:
        return
    used = top_keys(used)
    unused = present.difference(used, () if "instruction" in used else ["input"])
    whole = "\n".join(texts) if unused else ""
    for name in sorted(unused):
        if name in _VERDICT_FIELDS:
            _check_verdict(name, record[name])
        elif _is_left_out(value := parsed(record[name]), whole):
            remedy = "name it with --input-field beside the input's other fields"
            if not (is_pair and isinstance(value, str)):
                remedy = "give --kind chat" if is_pair and name == "history" else "put it into the text with --map"
            raise BadRecord(
                f"its field {name!r} would be left out of the prompt ({remedy}, or go without: --ignore-field {name})"
            )


def _is_left_out(value: Any, whole: str) -> bool:
    return value.strip() not in whole if isinstance(value, str) else isinstance(value, list | dict) and bool(value)


def _check_verdict(name: str, value: Any) -> None:
    spelled = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    if spelled in ("false", "0", "0.0"):
        good = "true" if spelled == "false" else "1"
        raise BadRecord(
            f"its field {name!r} is {spelled}, which marks an answer that the model should not give "
            f"(keep the good ones with --where '{name} == {good}', or all with --ignore-field {name})"
        )
