"""Opening a store: counting what is in it, and recovering from a crash or an absence."""

import math
from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from subagents.config.settings import TenantFolder
from subagents.domain.lifecycle import CLOSING, Trigger
from subagents.domain.runs import interrupted
from subagents.errors import StoreError
from subagents.store import copies, groups
from subagents.store.changes import Closing, DeadlineSet
from subagents.store.connection import Connection
from subagents.store.operations import endings, moves, outages, outbox, tenants
from subagents.store.operations.attempts import put_back
from subagents.store.records import CORRUPT, Lane, OpenGroup, Outage, RunRow, day_of
from subagents.store.rows import (
    ACTIVE,
    IS_PAUSED,
    lane_named,
    last_number,
    name_of,
    run_numbered,
    unfinished,
)
from subagents.store.transaction import Operation, Transaction


class Opened(Struct, frozen=True):
    """The store as it was found: counts, and no runs. `Recover`'s changes follow from this.

    `children` is what counts toward each requester's `maxChildrenPerAgent`. `tenant_folders` is
    None if nothing of any tenant's is stored. `spent_today` is for the UTC `day` of the opening.
    """

    last_number: int
    lanes: dict[Lane, int]
    children: dict[str, int]
    parked: int
    running: int
    closing: int
    groups: list[OpenGroup]
    day: int
    spent_today: dict[str, float]
    models_that_answered: list[str]
    outages: list[Outage]
    tenant_folders: tuple[TenantFolder, ...] | None
    paused_scopes: frozenset[str]


class Recover(Operation[Opened | StoreError], frozen=True):
    """Count what is stored, and put the runs that a crash caught back in the queue.

    A command on a stopped store passes no `tenant_folders`. Its visit doesn't end the absence.
    """

    longest_absence: float
    tenant_folders: tuple[TenantFolder, ...] | None

    def apply(self, tx: Transaction) -> Opened | StoreError:
        db = tx.db
        if refusal := copies.refusal_if_copied(db):
            return refusal
        query = f"SELECT number FROM runs INDEXED BY runs_active WHERE {ACTIVE} ORDER BY number"
        active = [run_numbered(db, number) for (number,) in db.execute(query).fetchall()]
        opened = _count(tx, active)
        outbox.repair_addresses(db)
        for row in active:
            _recover_run(tx, row)
        query = "SELECT number FROM groups WHERE unfinished > 0 AND stopped_by IS NOT NULL"
        for (number,) in db.execute(query).fetchall():
            if ending := groups.stopped_by(db, number):
                endings.end_members(tx, number, ending)
        if self.tenant_folders is None:
            return opened
        SkipAbsence(_seconds_away(tx), self.longest_absence).apply(tx)
        RequeueForCode().apply(tx)
        folders = tenants.recover_folders(tx, self.tenant_folders)
        return replace(opened, outages=outages.load(db), tenant_folders=folders)


class RequeueForCode(Operation[None], frozen=True):
    """Queue the runs that waited for their host's code, as there is a new supervisor or config."""

    def apply(self, tx: Transaction) -> None:
        query = (
            "SELECT number, after_restart FROM runs INDEXED BY runs_for_code "
            "WHERE reason = 'code' ORDER BY number"
        )
        for number, after_restart in tx.db.execute(query).fetchall():
            moves.enqueue(tx, run_numbered(tx.db, number), bool(after_restart))


class ExcuseAbsence(Operation[None], frozen=True):
    """Someone has resumed work in a stopped store, so the next host mustn't abandon it."""

    def apply(self, tx: Transaction) -> None:
        SkipAbsence(_seconds_away(tx), math.inf).apply(tx)


def _seconds_away(tx: Transaction) -> float:
    last_seen = tx.db.scalar("SELECT last_seen FROM host")
    return max(0, tx.now - last_seen) if isinstance(last_seen, float) else 0


class SkipAbsence(Operation[None], frozen=True):
    """Keep the time that the host was down or asleep out of every run's timeout and wait."""

    seconds: float
    longest: float

    def apply(self, tx: Transaction) -> None:
        db, away = tx.db, self.seconds
        # After a crash the absence counts from the last heartbeat, so nothing is moved past now.
        cooling = [replace(each, since=min(each.since + away, tx.now)) for each in outages.load(db)]
        outages.save(db, cooling)
        # With no outage, only the runs that have started can have been waiting.
        rows = "runs_queued" if cooling else "runs_for_model"
        db.execute(
            f"UPDATE runs INDEXED BY {rows} SET queued_at = "
            "CASE WHEN queued_at + :away < :now THEN queued_at + :away ELSE :now END WHERE "
            + ("lane IS NOT NULL" if cooling else "reason = 'model'"),
            {"away": away, "now": tx.now},
        )
        if away < 0:  # the clock was put back, and their deadlines with it
            db.execute("UPDATE runs SET due_at = ? WHERE reason = 'model'", (tx.now,))
        if away > self.longest:
            # A run that has asked something is exempt: its answer may have taken days to come.
            # So is one that a pause or its group holds back.
            db.execute(
                "UPDATE runs SET abandoned = TRUE WHERE lane IS NOT NULL AND NOT EXISTS "
                "(SELECT 1 FROM questions WHERE session = runs.session AND run = runs.number) AND "
                f"NOT {IS_PAUSED} AND NOT EXISTS (SELECT 1 FROM runs AS own "
                "WHERE own.number = runs.group_number AND own.due_at IS NOT NULL) AND "
                "NOT EXISTS (SELECT 1 FROM dependencies WHERE dependent = group_number AND NOT met)"
            )
        MarkSeen().apply(tx)
        if (due_at := moves.next_due(tx)) is not None:
            tx.report(DeadlineSet(due_at))


class MarkSeen(Operation[None], frozen=True):
    """Note that the host is up. Once it commits, so has everything before it.

    Without `is_up` it changes nothing, and only shows that the earlier writes have committed.
    """

    is_up: bool = True

    def apply(self, tx: Transaction) -> None:
        tx.db.execute("UPDATE host SET last_seen = ? WHERE ?", (tx.now, self.is_up))


def _recover_run(tx: Transaction, row: RunRow) -> None:
    if row.state == CLOSING:
        tx.report(Closing(row.spec, unfinished(tx.db, row.number).progress.tally.changed_files))
        return
    if row.is_damaged:
        endings.end_row(tx, row.number, interrupted(CORRUPT), closes_worktree=False)
        return
    crashes = row.crashes + (row.attempt >= tx.db.first_blamed_attempt)
    tx.db.execute("UPDATE runs SET crashes = ? WHERE number = ?", (crashes, row.number))
    put_back(tx, replace(row, crashes=crashes), Trigger.NEEDS_SLOT, after_restart=True)


def _count(tx: Transaction, active: list[RunRow]) -> Opened:
    db, lanes = tx.db, _lanes(tx.db)
    children = Counter(dict(db.execute("SELECT requester, runs FROM parked_counts")))
    parked = children.total()
    children.update(row.spec.requester for row in active)
    for lane, size in lanes.items():
        children[lane.requester] += size
    open_groups = []
    for number, group_id, requester, members, usd, is_paused, is_held in db.execute(
        "SELECT number, id, requester, unfinished, usd, paused != 0, due_at IS NOT NULL OR "
        "EXISTS (SELECT 1 FROM dependencies WHERE dependent = groups.number AND NOT met) "
        "FROM groups JOIN runs USING (number) WHERE unfinished > 0 ORDER BY number"
    ).fetchall():
        terms, revision = groups.terms_of(db, number), run_numbered(db, number).spec.revision
        open_groups.append(
            OpenGroup(group_id, terms, usd, bool(is_held), bool(is_paused), revision)
        )
        if not terms.counts_members:
            children[requester] += 1 - members
    closing = sum(row.state == CLOSING for row in active)
    day = day_of(tx.now)
    return Opened(
        last_number=last_number(db),
        lanes=lanes,
        children=+children,
        parked=parked,
        running=len(active) - closing,
        closing=closing,
        groups=open_groups,
        day=day,
        spent_today=dict(db.execute("SELECT requester, usd FROM spend WHERE day = ?", (day,))),
        models_that_answered=[n for (n,) in db.execute("SELECT name FROM models_that_answered")],
        outages=[],
        tenant_folders=None,
        paused_scopes=frozenset(scope for (scope,) in db.execute("SELECT scope FROM pauses")),
    )


def _lanes(db: Connection) -> dict[Lane, int]:
    """The size of each lane, with the lane that has waited longest first."""
    sizes: dict[Lane, int] = {}
    for requester, name, size, _, stored_name in db.execute(
        "SELECT requester, lane, count(*), min(position) AS first, CAST(requester || lane AS BLOB) "
        "FROM runs INDEXED BY runs_queued WHERE lane IS NOT NULL GROUP BY requester, lane "
        "ORDER BY first"
    ).fetchall():
        lane = lane_named(requester, name)
        # A name with a corrupt byte is stored again as it was read, or no claim would find it.
        if stored_name != f"{requester}{name_of(lane)}".encode():
            db.execute(
                "UPDATE runs SET requester = ?, lane = ? WHERE CAST(requester || lane AS BLOB) = ?",
                (requester, name_of(lane), stored_name),
            )
        sizes[lane] = sizes.get(lane, 0) + size
    return sizes
