"""Messages about what encoding noticed: content that a template dropped, and special tokens that stayed text."""

from collections.abc import Iterator, Mapping

from schemas.manifest import Finding, FindingKind
from schemas.units import plural

_DROPPED: dict[FindingKind, str] = {
    "tools": "the list of tools",
    "calls": "tool calls",
    "results": "tool results",
    "reasoning": "reasoning",
    "system": "a system turn",
    "text": "text",
}
_REMEDY = "If the model is to see it, give --chat-template chatml, or a template of your own that writes it"


def dropped_reason(kind: FindingKind) -> str:
    return f"the chat template leaves out {_DROPPED[kind]}. {_REMEDY}. To go on without: --on-dropped-content warn."


def spelled_warning(subject: str, token: str | None) -> str:
    return (
        f"{subject} spells a special token, such as {token}, which stays ordinary text. "
        "If the data was rendered beforehand, --parse-special-tokens reads it as the token."
    )


def finding_warnings(findings: Mapping[FindingKind, Finding]) -> Iterator[str]:
    for kind, finding in findings.items():
        records = plural(finding.records, "record")
        yield finding_warning(kind, records, f"{finding.file}, line {finding.line}", finding.token)


def finding_warning(kind: FindingKind, records: str, first_place: str, token: str | None) -> str:
    where = f"{records} (the first: {first_place})"
    if kind == "spelled":
        return spelled_warning(f"Text in {where}", token)
    return f"The chat template leaves out {_DROPPED[kind]} in {where}. {_REMEDY}."
