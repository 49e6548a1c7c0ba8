"""A group's results over all its retries.

A retry's members are those of the group before it that didn't succeed, in order. So the groups of
a chain can be read side by side, with one position in each.
"""

from collections.abc import Sequence
from itertools import accumulate

from subagents.domain.lifecycle import Status
from subagents.domain.results_table import ResultRow, ResultsPage
from subagents.domain.runs import Outcome
from subagents.store import groups
from subagents.store.connection import Connection
from subagents.store.records import RunRow
from subagents.store.rows import select_runs, whole_outcomes

_BYTES_A_PAGE = 1 << 20


def retry_chain(db: Connection, group: RunRow) -> list[RunRow]:
    """The original and its retries, oldest first, as far as they are still kept."""

    def named(group_id: str | None) -> list[RunRow]:
        return select_runs(db, "id = :id", 1, id=group_id) if group_id else []

    chain = [group]
    while earlier := named(groups.terms_of(db, chain[0].number).retry_of):
        chain = earlier + chain
    while later := named(groups.terms_of(db, chain[-1].number).retried_by):
        chain += later
    return chain


def unsuccessful_indexes(db: Connection, group: int) -> list[int]:
    query = (
        f"SELECT number FROM runs WHERE {groups.MEMBERS} AND status != 'success' ORDER BY number"
    )
    return [number - group - 1 for (number,) in db.execute(query, groups.span_of(db, group))]


def task_numbers(db: Connection, group: RunRow) -> Sequence[int]:
    """For each member, the number of its task in the original group, from 1."""
    chain = retry_chain(db, group)
    numbers: Sequence[int] = range(1, groups.terms_of(db, chain[0].number).size + 1)
    for earlier in (row for row in chain if row.number < group.number):
        numbers = [numbers[index] for index in unsuccessful_indexes(db, earlier.number)]
    return numbers


def page(db: Connection, group: RunRow, cursor: Sequence[int], limit: int) -> ResultsPage:
    """Each task's latest result. `cursor` has the next index in each group of the chain."""
    chain = retry_chain(db, group)
    starts = list(cursor[: len(chain)]) or [0] * len(chain)
    originals = groups.members(db, chain[0].number, starts[0], limit)
    tries = unfinished = [[row] for row in originals]
    for place, retry in enumerate(chain[1 : len(starts)], 1):
        unfinished = [rows for rows in unfinished if not _has_succeeded(rows[-1])]
        again = groups.members(db, retry.number, starts[place], len(unfinished))
        for rows, row in zip(unfinished, again, strict=False):
            rows.append(row)
    tries = tries[: _how_many_fit(db, [rows[-1] for rows in tries])]
    ends = (start + sum(len(rows) > place for rows in tries) for place, start in enumerate(starts))
    schema = originals[0].spec.output_schema if originals else None
    outcomes = whole_outcomes(db, [rows[-1] for rows in tries if rows[-1].outcome])
    results = [_result(rows, next(outcomes) if rows[-1].outcome else None) for rows in tries]
    return ResultsPage(chain[0].spec.run_id, schema, results, tuple(ends))


def _how_many_fit(db: Connection, rows: Sequence[RunRow]) -> int:
    """How many of these runs' results fit on a page. The first always does."""
    query = "SELECT coalesce(length(result), 0) FROM runs WHERE number = ?"
    sizes = (size for ((size,),) in db.read_each(query, [(row.number,) for row in rows]))
    return max(1, sum(total <= _BYTES_A_PAGE for total in accumulate(sizes)))


def _has_succeeded(row: RunRow) -> bool:
    return row.outcome is not None and row.outcome.status is Status.SUCCESS


def _result(tries: list[RunRow], outcome: Outcome | None) -> ResultRow:
    last, infos = tries[-1], [row.info() for row in tries]
    is_unpriced = any(r.outcome and r.outcome.turns and r.outcome.cost is None for r in tries)
    costs = [info.cost for info in infos if info.cost is not None]
    return ResultRow(
        run_id=last.spec.run_id,
        task=last.spec.summary,
        row=last.spec.row,
        status=infos[-1].status,
        error=infos[-1].detail if outcome else None,
        cost=sum(costs) if costs and not is_unpriced else None,
        outcome=outcome,
    )
