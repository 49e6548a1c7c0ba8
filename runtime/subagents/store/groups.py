"""A group's counts and its members' results. Its members' rows follow its own, in task order."""

from collections.abc import Iterator
from typing import Any

from msgspec.json import Decoder

from subagents.domain.groups import DIGEST_MEMBERS, GroupInfo, GroupTerms, MemberResult, shortened
from subagents.domain.lifecycle import Status
from subagents.domain.runs import Admitted, Ending, RunSpec
from subagents.domain.tally import MISSED_STEER
from subagents.domain.transcript import UserTurn
from subagents.store.connection import Connection
from subagents.store.records import RunRow
from subagents.store.rows import (
    ACTIVE,
    attachments_of,
    entry_of,
    select_runs,
    unfinished_with_id,
    whole_outcomes,
    with_status,
)

MEMBERS = "number > :group AND number <= :group + :size"
# Indexes find every run that may be waiting, so a long queue needn't be read to count them.
_MAY_BE_WAITING = (
    "number IN (SELECT run FROM questions WHERE expires_at IS NOT NULL "
    "UNION SELECT number FROM runs INDEXED BY runs_for_model WHERE reason = 'model' "
    "UNION SELECT number FROM runs INDEXED BY runs_for_code WHERE reason = 'code' "
    "UNION SELECT number FROM runs INDEXED BY runs_paused WHERE paused != 0 AND ended_at IS NULL)"
)

_TERMS = Decoder(GroupTerms)
_ENDING = Decoder(Ending)


def terms_of(db: Connection, number: int) -> GroupTerms:
    size, stored = db.execute(
        "SELECT size, terms FROM groups WHERE number = ?", (number,)
    ).fetchone()
    return db.decode(_TERMS, stored, f"the terms of group {number}") or GroupTerms(size)


def span_of(db: Connection, number: int) -> dict[str, int]:
    """The values with which `MEMBERS` finds this group's members."""
    return {"group": number, "size": terms_of(db, number).size}


def stopped_by(db: Connection, number: int) -> Ending | None:
    """The ending that a stopped group gives its members."""
    stored = db.scalar("SELECT stopped_by FROM groups WHERE number = ?", (number,))
    return stored and (
        db.decode(_ENDING, stored, f"the end of group {number}") or Ending(Status.KILLED)
    )


def member_stopped_by(db: Connection, spec: RunSpec) -> Ending | None:
    """As `stopped_by`, for the group that a run belongs to, if any."""
    group = unfinished_with_id(db, spec.group) if spec.group else None
    return stopped_by(db, group.number) if group else None


def info(db: Connection, group: RunRow) -> GroupInfo:
    size, unfinished, succeeded, killed, usd, is_unpriced = db.execute(
        "SELECT size, unfinished, succeeded, killed, usd, is_unpriced FROM groups WHERE number = ?",
        (group.number,),
    ).fetchone()
    query = f"SELECT count(*) FROM runs INDEXED BY runs_active WHERE {ACTIVE} AND {MEMBERS}"
    running = db.scalar(query, {"group": group.number, "size": size})
    terms = terms_of(db, group.number)
    waiting = _waiting(db, group, unfinished - running)
    return GroupInfo(
        group_id=group.spec.run_id,
        requester=group.spec.requester_key,
        tenant=group.spec.tenant,
        label=group.spec.label,
        status=group.info().status,
        total=size,
        queued=unfinished - running - waiting,
        waiting=waiting,
        running=running,
        succeeded=succeeded,
        failed=size - unfinished - succeeded - killed,
        killed=killed,
        cost=None if is_unpriced else usd,
        created_at=group.spec.created_at,
        retry_of=terms.retry_of,
        retried_by=terms.retried_by,
        metadata=dict(group.spec.metadata),
    )


def _waiting(db: Connection, group: RunRow, without_slot: int) -> int:
    if not without_slot or group.paused or group.paused_with:
        return without_slot
    where = f"{_MAY_BE_WAITING} AND group_number = :group AND ({with_status(Status.WAITING)})"
    return int(db.scalar(f"SELECT count(*) FROM runs WHERE {where}", {"group": group.number}))


def spent(db: Connection, number: int) -> float:
    """The known cost of a group, and of those that it retries."""
    usd = db.scalar("SELECT usd FROM groups WHERE number = ?", (number,))
    return terms_of(db, number).earlier_usd + float(usd)


def has_missed_steer(db: Connection, number: int) -> bool:
    note = f'"{MISSED_STEER}'.encode()
    return bool(members(db, number, 0, 1, "instr(outcome, :note) > 0", note=note))


def members(
    db: Connection, group: int, start: int, limit: int, where: str = "TRUE", **values: Any
) -> list[RunRow]:
    """In task order, from the member whose index is `start`."""
    span = {"group": group + start, "size": terms_of(db, group).size - start}
    return select_runs(db, f"{MEMBERS} AND {where}", limit, "number", **span, **values)


def result_of(db: Connection, row: RunRow, group: int) -> MemberResult:
    return next(_results_of(db, [row], group))


def _results_of(db: Connection, rows: list[RunRow], group: int) -> Iterator[MemberResult]:
    for row, outcome in zip(rows, whole_outcomes(db, rows), strict=True):
        yield MemberResult(row.number - group - 1, row.spec.summary, outcome)


def for_digest(db: Connection, group: int) -> list[MemberResult]:
    """The members that an announce shows: failures first, then kills, then successes with notes."""
    rows: list[RunRow] = []
    for where in (
        "status NOT IN ('success', 'killed')",
        "status = 'killed'",
        "status = 'success' AND instr(outcome, :no_notes) = 0",
        "status = 'success' AND instr(outcome, :no_notes) > 0",
    ):
        if room := DIGEST_MEMBERS - len(rows):
            rows += members(db, group, 0, room, where, no_notes=b'"notes":[]')
    return [shortened(result) for result in _results_of(db, rows, group)]


def ended_after(
    db: Connection, group: int, cursor: int, limit: int
) -> tuple[list[MemberResult], int]:
    where = "group_number = :group AND ended_nth > :cursor"
    rows = select_runs(db, where, limit, "ended_nth", group=group, cursor=cursor)
    if rows:
        cursor = db.scalar("SELECT ended_nth FROM runs WHERE number = ?", (rows[-1].number,))
    return list(_results_of(db, rows, group)), cursor


def as_spawned(db: Connection, row: RunRow) -> Admitted | None:
    """A run's spec, first turn and attachments; None if they have been erased or are corrupt."""
    query = "SELECT number, entry FROM steps WHERE session = ? ORDER BY number LIMIT 1"
    first = db.execute(query, (row.session,)).fetchone()
    opening = first and entry_of(db, *first)
    files = attachments_of(db, row.session)
    if not isinstance(opening, UserTurn) or None in files:
        return None
    return Admitted(row.spec, opening, tuple(filter(None, files)))
