"""Storing a new run, or a group with its members."""

from collections.abc import Sequence
from functools import partial

from msgspec.json import encode
from msgspec.structs import replace

from subagents.domain.groups import GroupTerms
from subagents.domain.lifecycle import Trigger
from subagents.domain.runs import Admitted, Copied, File, RunSpec
from subagents.domain.transcript import Entry, UserTurn
from subagents.errors import InvalidRequest
from subagents.policy.groups import no_longer_kept
from subagents.store import groups
from subagents.store.changes import GroupOpened
from subagents.store.operations import attachments, endings, moves, steps
from subagents.store.records import OpenGroup, Progress, RunRow
from subagents.store.transaction import Operation, Transaction


class Accept(Operation[RunRow | InvalidRequest | None], frozen=True, gc=False):
    """Store a new run. It is running its first attempt if it `starts`.

    One that `follows` another joins its session. That gives None if the other has been followed
    or erased meanwhile. A fork's entries are `copied`, and count toward nothing.
    """

    number: int
    spec: RunSpec
    entries: tuple[Entry, ...]
    files: tuple[File, ...] = ()
    starts: bool = False
    follows: str | None = None
    copied: Copied | None = None

    def apply(self, tx: Transaction) -> RunRow | InvalidRequest | None:
        spec, trigger = self.spec, Trigger.STARTS if self.starts else Trigger.NEEDS_SLOT
        if (session := _supersede(tx, self.follows) if self.follows else self.number) is None:
            return None
        if spec.after:
            if refusal := _add_dependencies(tx, spec, self.number):
                return refusal
            trigger = Trigger.NEEDS_RUNS
        elif moves.is_early(tx, spec):
            trigger = Trigger.NEEDS_TIME
        row = moves.add(tx, spec, self.number, session, trigger)
        if self.files:
            attachments.insert(tx.db, ((session, file) for file in self.files))
        steps.insert(tx, row, self.entries)
        if self.copied:
            _copy_kept_results(tx, self.copied, session)
            steps.save_progress(tx, row, Progress(), 0)
        return row


class AcceptGroup(Operation[RunRow | InvalidRequest], frozen=True):
    """Store a group. Its members take the numbers after its own.

    The group that it retries must still be stored, or erased tasks would come back.
    """

    number: int
    spec: RunSpec
    terms: GroupTerms
    members: Sequence[Admitted]

    def apply(self, tx: Transaction) -> RunRow | InvalidRequest:
        db, spec, number, size = tx.db, self.spec, self.number, self.terms.size
        retried = None
        if retried_id := self.terms.retry_of:
            query = "SELECT number FROM runs WHERE id = ?"
            if (retried := db.execute(query, (retried_id,)).fetchone()) is None:
                return no_longer_kept(retried_id)
            if other := groups.terms_of(db, retried[0]).retried_by:
                if not db.exists("runs WHERE id = ?", (other,)):
                    return InvalidRequest(f"the group was retried, but {no_longer_kept(other)}")
                return InvalidRequest(f"the group has just been retried, as {other}")
        if refusal := _add_dependencies(tx, spec, number):
            return refusal
        if retried:
            linked = encode(replace(groups.terms_of(db, retried[0]), retried_by=spec.run_id))
            db.execute("UPDATE groups SET terms = ? WHERE number = ?", (linked, retried[0]))
        db.execute(
            "INSERT INTO groups (number, size, unfinished, terms) VALUES (?, ?, ?, ?)",
            (number, size, size, encode(self.terms)),
        )
        lanes = moves.add_members(tx, number, (member.spec for member in self.members))
        is_held = bool(spec.after) or moves.is_early(tx, spec)
        tx.report(GroupOpened(OpenGroup(spec.run_id, self.terms, 0, is_held), lanes))
        row = moves.add(tx, spec, number, number, Trigger.NEEDS_MEMBERS)
        if moves.is_early(tx, spec):
            moves.set_due_at_start(tx, row)
        steps.insert(tx, row, (UserTurn(spec.summary),))
        numbered = partial(enumerate, self.members, number + 1)
        openings = ((n, n, encode(member.opening)) for n, member in numbered())
        db.insert_rows("INSERT INTO steps", "(NULL, ?, ?, 0, ?)", openings)
        files = ((n, file) for n, member in numbered() for file in member.files)
        attachments.insert_for_group(db, spec.run_id, files)
        return row


def _copy_kept_results(tx: Transaction, copied: Copied, session: int) -> None:
    if copied.kept_results:
        tx.db.execute(
            "INSERT INTO kept_results (session, name, data) SELECT CAST(? AS BIGINT), name, data "
            "FROM kept_results WHERE session = (SELECT session FROM runs WHERE id = ?) "
            "AND name IN (SELECT value FROM json_each(?)) ORDER BY number",
            (session, copied.source, encode(copied.kept_results).decode()),
        )


def _supersede(tx: Transaction, run_id: str) -> int | None:
    """Mark an ended run as followed by another. Gives its session, or None if it is too late."""
    row = tx.db.execute(
        "SELECT session FROM runs WHERE id = ? "
        "AND ended_at IS NOT NULL AND NOT superseded AND NOT erased",
        (run_id,),
    ).fetchone()
    if row is None:
        return None
    tx.db.execute("UPDATE runs SET superseded = TRUE, erase_at = NULL WHERE id = ?", (run_id,))
    tx.db.execute("UPDATE outbox SET erases = NULL WHERE id = ?", (run_id,))
    return int(row[0])


def _add_dependencies(tx: Transaction, spec: RunSpec, number: int) -> InvalidRequest | None:
    dependencies = []
    for run_id in spec.after:
        query = "SELECT number, ended_at IS NOT NULL FROM runs WHERE id = ? AND requester = ?"
        if (row := tx.db.execute(query, (run_id, spec.requester)).fetchone()) is None:
            return InvalidRequest(f'after: this requester has no run or group "{run_id[:80]}"')
        dependencies.append((number, *row))
    if dependencies:
        tx.db.executemany("INSERT INTO dependencies VALUES (?, ?, ?)", dependencies)
        tx.follow_ups.append(partial(endings.release_if_ready, tx, number))
    return None
