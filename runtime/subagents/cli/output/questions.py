"""Showing a question to a person: in full, with control characters made visible."""

from subagents.domain.figures import moment
from subagents.domain.questions import Question, in_full
from subagents.domain.runs import RunInfo
from subagents.domain.text import one_line, visible

_SCREENFUL = 22


def shown(question: Question, run: RunInfo) -> str:
    """Every line of the model's is marked, so that none can pass for one of ours."""
    name = visible(one_line(run.label or run.task, 60))
    lines = [f"{question.kind.capitalize()} {question.id}, until {moment(question.expires_at)}"]
    verb = "wants to call" if question.kind == "approval" else "asks"
    lines += [f'"{name}" {verb}:', _quoted(in_full(question))]
    for number, choice in enumerate(question.choices, 1):
        lines += [f"Choice {number}:", _quoted(choice)]
    if len(lines := "\n".join(lines).split("\n")) > _SCREENFUL:
        lines.append(f"(That is {len(lines)} lines: scroll up to read all of it.)")
    return "\n".join(lines)


def how_to_settle(question: Question, flags: str = "") -> str:
    which = f"{question.id[:8]}{flags}"
    if question.kind == "approval":
        return f"To settle it: subagents approve {which}, or subagents deny {which}"
    return f'To settle it: subagents answer {which} "TEXT"'


def _quoted(text: str) -> str:
    return "\n".join(f"> {visible(line)}" for line in text.split("\n"))
