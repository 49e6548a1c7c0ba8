"""What a requester is told when a run ends."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from subagents.domain.figures import count, dollars, duration, moment
from subagents.domain.handoff import SKIP_WORD
from subagents.domain.lifecycle import Status
from subagents.domain.questions import Question, in_full
from subagents.domain.runs import Kind, Outcome, RunSpec, route_data
from subagents.domain.tenants import key_of, scoped_key, tenant_of
from subagents.domain.text import one_line, printable
from subagents.domain.transcript import Usage

MAX_RESULT_CHARS = 8000

_FILES_SHOWN = 20
_SHORTEST_NOTE = 140
_HEADLINES = {
    Status.SUCCESS: "finished",
    Status.FAILURE: "failed",
    Status.TIMEOUT: "timed out",
    Status.KILLED: "was killed",
}


class Stats(Struct, frozen=True):
    """Seconds of running time, tokens, USD and the model that answered. None is unknown."""

    runtime: float = 0
    usage: Usage | None = None
    cost: float | None = None
    model: str | None = None


class Announce(Struct, frozen=True, kw_only=True, tag=True):
    """News for a requester, most often that a run has ended.

    Delivery is at least once: it stays pending until it is acknowledged.

    Attributes:
        id: The same at each delivery. For the end of a run or a group, it is that one's id.
        kind: "result" is the end of a run, and "group" the end of a group. "question" says that a
            run waits for `question`, and "paused" that a run or a group has met a limit and waits.
            "message" is what the session `session_key` sent with `sessions_send`.
        run_id: The run, or the paused group. None for a message or a group's end.
        session_key: The session that it comes from.
        requester, tenant: The session that it is for, and that session's tenant, if any.
        route: The requester's own data, as it was at the spawn.
        label, metadata: As the spawn gave them.
        status, notes, branch, changed_files, verified: As in the `Outcome`.
        result: The whole result, even where `text` cuts it.
        stats: Has the `runtime`, `usage`, `cost` and `model` of the `Outcome`.
        text: All of this in words, ready for a model or a person.
        question: What the run waits for. Acknowledging the announce doesn't settle it.
    """

    id: str
    kind: Literal["result", "message", "question", "group", "paused"] = "result"
    run_id: str | None
    session_key: str
    requester: str
    tenant: str | None = None
    route: Any = None
    label: str | None = None
    status: Status
    result: str = ""
    notes: tuple[str, ...] = ()
    stats: Stats = Stats()
    text: str
    question: Question | None = None
    branch: str | None = None
    changed_files: tuple[str, ...] = ()
    verified: bool = False
    metadata: dict[str, str] = {}


def recipient_of(announce: Announce) -> str:
    """Its requester, with the tenant."""
    return scoped_key(announce.tenant, announce.requester)


def is_announced(spec: RunSpec, status: Status, final_reply: str) -> bool:
    if spec.announce == "never":
        return False
    if status is not Status.SUCCESS:
        return True
    if spec.announce == "errors":
        return False
    if SKIP_WORD not in final_reply:
        return True
    return final_reply.rstrip().splitlines()[-1].strip(" \t*_`") != SKIP_WORD


def announce_about(spec: RunSpec, **facts: Any) -> Announce:
    """An announce of any kind from a run or a group to its requester."""
    return Announce(
        session_key=spec.session_key,
        requester=spec.requester_key,
        tenant=spec.tenant,
        route=route_data(spec.route),
        metadata=dict(spec.metadata),
        label=spec.label,
        **facts,
    )


def announce_of(spec: RunSpec, outcome: Outcome) -> Announce:
    stats = Stats(outcome.runtime, outcome.usage, outcome.cost, outcome.model)
    lines = [
        f'Sub-agent "{name_of(spec)}" {_HEADLINES[outcome.status]}.',
        f"Status: {outcome.status}",
        "Result:",
        quote(outcome.result[:MAX_RESULT_CHARS]),
    ]
    if len(outcome.result) > MAX_RESULT_CHARS:
        lines.append(
            f"[Cut from {len(outcome.result):,} characters. For the rest, call subagents with "
            f'action "result", target "{spec.run_id}" and offset {MAX_RESULT_CHARS}.]'
        )
    if outcome.verified and spec.verify:
        lines.append(f"Verified: by {spec.verify.title}")
    if outcome.branch:
        lines.append(f"Branch: {outcome.branch}")
    if outcome.changed_files:
        lines.append(f"Changed files: {', '.join(some_files(outcome.changed_files))}")
    notes = "; ".join([one_line(note, 600) for note in outcome.notes])
    lines.append(f"Notes: {notes or 'none'}")
    lines.append(f"Stats: {stats_line(stats)} · sessionKey {spec.session_key}")
    return announce_about(
        spec,
        id=spec.run_id,
        run_id=spec.run_id,
        status=outcome.status,
        result=outcome.result,
        notes=outcome.notes,
        stats=stats,
        text="\n".join(lines),
        branch=outcome.branch,
        changed_files=outcome.changed_files,
        verified=outcome.verified,
    )


def notes_line(notes: Sequence[str], room: int = 600) -> str:
    """Each note gets a share of the room, so that a long one doesn't hide those after it."""
    shown, left = [], room
    for position, note in enumerate(notes):
        shown.append(one_line(note, max(left // (len(notes) - position), _SHORTEST_NOTE)))
        left -= len(shown[-1])
    return "; ".join(shown)


def some_files(paths: tuple[str, ...]) -> list[str]:
    """The first few, each safe to show on one line, and how many more there are."""
    more = len(paths) - _FILES_SHOWN
    shown = [one_line(path, 120) for path in paths[:_FILES_SHOWN]]
    return [*shown, f"and {more:,} more"] if more > 0 else shown


def message_from(sender: str, recipient: str, route: str | None, text: str, id: str) -> Announce:
    return Announce(
        id=id,
        kind="message",
        run_id=None,
        session_key=key_of(sender),
        requester=key_of(recipient),
        tenant=tenant_of(recipient),
        route=route_data(route),
        status=Status.SUCCESS,
        result=text,
        text=f"Message from {key_of(sender)}:\n{quote(text)}",
    )


def announce_question(spec: RunSpec, question: Question) -> Announce:
    is_approval = question.kind == "approval"
    lines = [
        f'Sub-agent "{name_of(spec)}" {"needs an approval" if is_approval else "has a question"}.',
    ]
    text, half = in_full(question) if is_approval else question.text, MAX_RESULT_CHARS // 2
    if len(text) > MAX_RESULT_CHARS:
        cut = f"[Cut from {len(text):,} characters. The question has all of it.]"
        lines += [quote(text[:half]), cut, quote(text[-half:])]
    else:
        lines.append(quote(text))
    if question.choices:
        lines += ["Choices:", *(quote(one_line(choice, 200)) for choice in question.choices)]
    lines.append(
        f"Question {question.id} · run {spec.run_id} · until {moment(question.expires_at)}"
    )
    if is_approval:
        lines.append("Only a person or the host can approve it.")
    return announce_about(
        spec,
        id=question.id,
        kind="question",
        run_id=spec.run_id,
        status=Status.WAITING,
        text="\n".join(lines),
        question=question,
    )


def announce_pause(spec: RunSpec, why: str, announce_id: str) -> Announce:
    what = "Group" if spec.kind is Kind.GROUP else "Sub-agent"
    return announce_about(
        spec,
        id=announce_id,
        kind="paused",
        run_id=spec.run_id,
        status=Status.WAITING,
        notes=(why,),
        text=f'{what} "{name_of(spec)}" ({spec.run_id}) is paused, as {why}.\n'
        "A person or the host can raise the limit so that it goes on, or kill it.",
    )


def name_of(spec: RunSpec) -> str:
    return (spec.label or one_line(spec.summary, 60)).replace('"', "'")


def quote(text: str) -> str:
    """Mark every line as someone else's, so that none can pass for a field of the announce."""
    return "> " + (printable(text).strip("\n").replace("\n", "\n> ") or "(no output)")


def stats_line(stats: Stats) -> str:
    tokens = "unknown"
    if used := stats.usage:
        tokens = f"{count(used.total)} (in {count(used.input)} / out {count(used.output)})"
    return (
        f"runtime {duration(stats.runtime)} · tokens {tokens} · cost {dollars(stats.cost)} · "
        f"model {printable(stats.model or 'none')}"
    )
