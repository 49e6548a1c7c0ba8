"""Groups of runs, and what is passed on from the runs that another comes after.

A group is stored as a run of its own, with no child, which ends when its last member does. So it
has an id, an idempotency key, an outcome and an announce in the same way as any run.
"""

import re
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from subagents.config.schema import Amount
from subagents.domain.announce import (
    MAX_RESULT_CHARS,
    Announce,
    Stats,
    announce_about,
    name_of,
    notes_line,
    quote,
    some_files,
)
from subagents.domain.figures import dollars, duration
from subagents.domain.lifecycle import Reason, Status
from subagents.domain.options import Priority, StoredCount
from subagents.domain.runs import Ending, Outcome, RunSpec, detail_of
from subagents.domain.text import one_line

# How many members' results, and how much of them, a group's own result holds.
DIGEST_MEMBERS = 1000
_DIGEST_CHARS = 200_000
_SHORTEST_SHARE = 200

RESULTS_NAME = re.compile(r"after-\d+\.jsonl")

STOPPED_AT_FAILURE = Ending(Status.KILLED, error="another member of its group failed (fail_fast)")


class GroupTerms(Struct, frozen=True):
    """What a group was spawned with. If it `counts_members`, each is one child of its requester.

    A retry names the group before it, and what those have spent counts toward its `total_usd`.
    """

    size: int
    max_concurrent: StoredCount | None = None
    total_usd: Amount | None = None
    fail_fast: bool = False
    counts_members: bool = False
    priority: Priority = 0
    retry_of: str | None = None
    retried_by: str | None = None
    earlier_usd: float = 0


class GroupInfo(Struct, frozen=True, kw_only=True):
    """A group at a glance.

    Attributes:
        group_id: What `Supervisor.get_group` takes.
        requester, tenant: The session that spawned it, and that session's tenant, if any.
        label, metadata: As the spawn gave them.
        status: Until its last member ends, it is `queued` before its `after` and `start_at` are
            met, `waiting` while it is paused, and else `running`. Then it is `success` if all
            succeeded, `killed` if the group was, and else `failure`.
        total: How many members it has.
        queued, running, succeeded, failed, killed: How many are in each state. `failed` includes
            timeouts.
        waiting: How many have no slot, and wait for a person or a model, or are paused.
        cost: USD so far, or None if some of it is unknown.
        created_at: When it was spawned, in seconds since the epoch.
        retry_of, retried_by: The ids of the groups before and after it in a chain of retries.
    """

    group_id: str
    requester: str
    label: str | None
    status: Status
    total: int
    queued: int
    running: int
    succeeded: int
    failed: int
    killed: int
    cost: float | None
    created_at: float
    tenant: str | None = None
    retry_of: str | None = None
    retried_by: str | None = None
    waiting: int = 0
    metadata: dict[str, str] = {}


class MemberResult(Struct, frozen=True):
    """An ended run, with its place in its group, from 0, and the start of its task."""

    index: int
    task: str
    outcome: Outcome


def over_budget(total_usd: float) -> Ending:
    return Ending(Status.FAILURE, Reason.BUDGET, f"its group spent its ${total_usd:g} (total_usd)")


def dependency_failed(name: str, status: str) -> Ending:
    why = f'"{one_line(name, 80)}", which it comes after, ended as {status}'
    return Ending(Status.FAILURE, Reason.DEPENDENCY, why)


def describe_after(spec: RunSpec) -> str:
    return one_line(f"after {', '.join(spec.after)}", 200)


def group_outcome(
    spec: RunSpec,
    info: GroupInfo,
    stopped_by: Ending | None,
    members: Sequence[MemberResult],
    now: float,
) -> Outcome:
    """`members` are some or all of them, with those that didn't succeed first."""
    ending = Ending(Status.SUCCESS if info.succeeded == info.total else Status.FAILURE)
    if stopped_by and stopped_by != STOPPED_AT_FAILURE and ending.status is Status.FAILURE:
        ending = stopped_by
    counts = {"succeeded": info.succeeded, "failed": info.failed, "were killed": info.killed}
    notes = [
        f"Of {info.total:,} members, " + ", ".join(f"{n:,} {w}" for w, n in counts.items() if n)
    ]
    if stopped_by and stopped_by.error:
        notes.append(f"Members were stopped early: {stopped_by.error}")
    return Outcome(
        run_id=spec.run_id,
        session_key=spec.session_key,
        label=spec.label,
        status=ending.status,
        reason=ending.reason,
        error=ending.error,
        result=_digest(members, info.total, _DIGEST_CHARS),
        notes=(*notes, *spec.changes),
        cost=info.cost,
        runtime=round(now - spec.created_at, 3),
    )


def announce_group(
    spec: RunSpec, outcome: Outcome, members: Sequence[MemberResult], total: int
) -> Announce:
    digest = _digest(members, total, MAX_RESULT_CHARS)
    lines = [f'Group "{name_of(spec)}" has ended.', f"Status: {outcome.status}", "Results:", digest]
    if digest != outcome.result:
        lines.append(f'[For more, call subagents with action "result" and target "{spec.run_id}".]')
    lines.append(f"Notes: {'; '.join(outcome.notes)}")
    lines.append(
        f"Stats: runtime {duration(outcome.runtime)} · cost {dollars(outcome.cost)} · "
        f"group {spec.run_id}"
    )
    return announce_about(
        spec,
        id=spec.run_id,
        kind="group",
        run_id=None,
        status=outcome.status,
        result=outcome.result,
        notes=outcome.notes,
        stats=Stats(outcome.runtime, cost=outcome.cost),
        text="\n".join(lines),
    )


def results_name(position: int) -> str:
    """The file for the nth thing that a run comes after, counted from 1."""
    return f"after-{position}.jsonl"


def results_line(member: MemberResult) -> bytes:
    """A line of the JSON Lines file that a later run is given."""
    return msgspec.json.encode(_results_record(member)) + b"\n"


def shortened(member: MemberResult) -> MemberResult:
    """The member with its result cut to the most that a digest could show."""
    outcome = replace(
        member.outcome, result=member.outcome.result[: MAX_RESULT_CHARS + 1], output=None
    )
    return replace(member, outcome=outcome)


def _results_record(member: MemberResult) -> dict[str, object]:
    outcome = member.outcome
    line: dict[str, object] = {"runId": outcome.run_id, "label": outcome.label, "task": member.task}
    line |= {"status": outcome.status, "error": detail_of(outcome), "output": outcome.output}
    line |= {"notes": outcome.notes or None, "verified": outcome.verified or None}
    line |= {"branch": outcome.branch, "changedFiles": outcome.changed_files or None}
    if outcome.output is None:
        line["result"] = outcome.result
    return {key: value for key, value in line.items() if value is not None}


def _digest(members: Sequence[MemberResult], total: int, room: int) -> str:
    """Each member gets a share of the room, so that one long result doesn't hide the others."""
    parts: list[str] = []
    for member in members:
        around_result = len(_digest_entry(member, 0)) + 80  # with room for the marks of quoting
        fair = room // (len(members) - len(parts)) - around_result
        share = min(max(_SHORTEST_SHARE, fair), MAX_RESULT_CHARS)
        part = _digest_entry(member, share)
        if (room := room - len(part) - 1) < 0 and parts:
            break
        parts.append(part)
    if len(parts) < total:
        parts.append(f"[{total - len(parts):,} more are not shown.]")
    return "\n".join(parts)


def _digest_entry(member: MemberResult, share: int) -> str:
    outcome = member.outcome
    name = one_line(outcome.label or member.task, 60).replace('"', "'")
    why = one_line(detail_of(outcome) or outcome.status, 200)
    cut = ", cut here" if len(outcome.result) > share else ""
    head = f'{member.index + 1}. "{name}" (run {outcome.run_id}{cut}): {why}'
    head += ", verified" * outcome.verified
    head += f", on the branch {outcome.branch}" if outcome.branch else ""
    lines = [head, quote(outcome.result[:share])] if outcome.result else [head]
    if outcome.changed_files:
        files = ", ".join(some_files(outcome.changed_files))
        lines.append(f"Its changed files: {one_line(files, _SHORTEST_SHARE)}")
    # The first note of a run with an error only repeats that.
    if notes := outcome.notes[bool(outcome.error) :]:
        lines.append(f"Its notes: {notes_line(notes)}")
    return "\n".join(lines)
