"""The index of runs by their metadata, which itself is in each run's spec."""

from collections.abc import Iterable

from subagents.domain.metadata import Metadata
from subagents.domain.runs import RunSpec
from subagents.store.connection import Connection


def add(db: Connection, numbered: Iterable[tuple[int, RunSpec]]) -> None:
    if rows := [(*pair, number) for number, spec in numbered for pair in spec.metadata]:
        db.insert_rows("INSERT INTO run_metadata", "(?, ?, ?)", rows)


def erase(db: Connection, sessions: Iterable[tuple[int]]) -> None:
    """Call this before the sessions' runs are deleted, as it finds its rows through them."""
    db.executemany(
        "DELETE FROM run_metadata WHERE run IN (SELECT number FROM runs WHERE session = ?)",
        sessions,
    )


def matching(wanted: Metadata) -> tuple[list[str], dict[str, str]]:
    """Conditions for the runs that have all of these, and their values."""
    conditions = []
    values: dict[str, str] = {}
    for n, (name, value) in enumerate(wanted):
        conditions.append(
            f"number IN (SELECT run FROM run_metadata WHERE name = :name{n} AND value = :value{n})"
        )
        values |= {f"name{n}": name, f"value{n}": value}
    return conditions, values
