"""What a run asks of a person or of its parent."""

from typing import Any, Literal

from msgspec import Struct

from subagents.domain.text import one_line

QuestionKind = Literal["approval", "question"]


class Question(Struct, frozen=True, kw_only=True):
    """Something that a run waits for. It stays stored until it is settled or expires.

    An `approval` asks whether `tool` may be called with `arguments`: `approve` or `deny` it. A
    `question` asks `text`, and may suggest `choices`: `answer` it. `expires_at` is in seconds since
    the epoch. `requester` is the session, within `tenant`, that may settle it.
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


def headline(question: Question) -> str:
    """A question in a few words, for `RunInfo.detail`."""
    return f"{question.kind}: {one_line(question.tool or question.text, 60)}"
