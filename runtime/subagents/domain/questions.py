"""What a run asks of a person or of its parent."""

from typing import Any, Literal

from msgspec import Struct

from subagents.domain.call_display import as_text, fields_of
from subagents.domain.text import one_line, visible

QuestionKind = Literal["approval", "question"]


class Question(Struct, frozen=True, kw_only=True):
    """Something that a run waits for. It stays stored until it is settled or expires.

    Attributes:
        id: What `approve`, `deny` and `answer` take.
        kind: An "approval" is settled with `approve` or `deny`, and a "question" with `answer`.
        run_id: The run that waits.
        requester, tenant: The session that may settle it, and that session's tenant, if any.
        text: What is asked, in words.
        tool, arguments: The call that an approval is for.
        folder: Where a built-in tool or an ACP agent would make that call.
        choices: The answers that a question suggests.
        expires_at: When it expires, in seconds since the epoch.
    """

    id: str
    kind: QuestionKind
    run_id: str
    requester: str
    text: str
    tool: str | None = None
    arguments: dict[str, Any] | None = None
    choices: tuple[str, ...] = ()
    expires_at: float
    tenant: str | None = None
    folder: str | None = None


def in_full(question: Question) -> str:
    """All that a person must read to settle it, with nothing hidden and nothing to be obeyed."""
    if question.tool is None or question.arguments is None:
        return "\n".join(map(visible, question.text.split("\n")))
    call = visible(f"{question.tool}, in {question.folder}" if question.folder else question.tool)
    return f"{call}\n{as_text(fields_of(question.arguments))}" if question.arguments else call


def headline(question: Question) -> str:
    """A question in a few words, for `RunInfo.detail`."""
    return f"{question.kind}: {one_line(question.tool or question.text, 60)}"
