"""Storing an update of a run or a group, which was admitted against one revision of it.

Each gives False if it is too late, and None if another update came first.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.json import encode
from msgspec.structs import replace

from subagents.domain.groups import GroupTerms
from subagents.domain.lifecycle import IN_QUEUE, PausedBy
from subagents.domain.prompt import LIMIT_LIFTED
from subagents.domain.runs import RunSpec
from subagents.domain.tally import Limit
from subagents.domain.views import NO_LIMIT, StoredSteer
from subagents.store.changes import GroupUpdated, Updated
from subagents.store.operations import pauses
from subagents.store.operations.steers import AddSteer
from subagents.store.records import RunRow
from subagents.store.rows import unfinished
from subagents.store.transaction import Operation, Transaction

_FIELD_OF = {
    Limit.TURNS: "max_turns",
    Limit.TOKENS: "max_tokens",
    Limit.USD: "max_usd",
    Limit.TIME: "timeout",
}


class UpdateRun(Operation[bool | None], frozen=True):
    """Change these `fields` of a run's spec.

    If the run was warned of a limit that this raises, it is told so by a steer numbered `steer`.
    """

    run_id: str
    revision: int
    fields: Mapping[str, Any]
    steer: int

    def apply(self, tx: Transaction) -> bool | None:
        if (before := pauses.changeable(tx, self.run_id)) is None:
            return False
        if before.spec.revision != self.revision:
            return None
        row = _store_spec(tx, before, self.fields)
        if "models" in self.fields and row.progress:
            row.progress.forget_failures()
            values = (encode(row.progress), row.number)
            tx.db.execute("UPDATE runs SET progress = ? WHERE number = ?", values)
        tx.report(Updated(row.spec))
        if row.state in IN_QUEUE:
            row = pauses.requeue(tx, row)
        _resume_if_lifted(tx, row)
        told_of = unfinished(tx.db, row.number).progress.tally.limit_told_of
        if told_of and _is_raised(told_of, before.spec, row.spec):
            AddSteer(self.run_id, self.steer, StoredSteer(LIMIT_LIFTED), NO_LIMIT).apply(tx)
        return True


class UpdateGroup(Operation[bool | None], frozen=True):
    """Give a group new terms, and change these `fields` of its spec."""

    group_id: str
    revision: int
    fields: Mapping[str, Any]
    terms: GroupTerms

    def apply(self, tx: Transaction) -> bool | None:
        unstopped = "groups WHERE number = ? AND stopped_by IS NULL"
        row = pauses.changeable(tx, self.group_id)
        if row is None or not tx.db.exists(unstopped, (row.number,)):
            return False
        if row.spec.revision != self.revision:
            return None
        row = _store_spec(tx, row, self.fields)
        values = (encode(self.terms), row.number)
        tx.db.execute("UPDATE groups SET terms = ? WHERE number = ?", values)
        tx.report(GroupUpdated(row.spec, self.terms))
        _resume_if_lifted(tx, row)
        return True


def _store_spec(tx: Transaction, row: RunRow, fields: Mapping[str, Any]) -> RunRow:
    spec = replace(row.spec, **fields, revision=row.spec.revision + 1)
    tx.db.execute("UPDATE runs SET spec = ? WHERE number = ?", (encode(spec), row.number))
    return replace(row, spec=spec)


def _resume_if_lifted(tx: Transaction, row: RunRow) -> None:
    if not pauses.stays_at_limit(tx, row):
        pauses.mark(tx, row, row.paused & ~PausedBy.LIMIT)


def _is_raised(limit: Limit, before: RunSpec, after: RunSpec) -> bool:
    if (field := _FIELD_OF.get(limit)) is None:
        return False
    old, new = getattr(before, field), getattr(after, field)
    return bool(old) and (new > old or (limit is Limit.TIME and not new))
