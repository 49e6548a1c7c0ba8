"""What the shared statements need of a database.

They are standard SQL with `?` or `:name` for values. They may also use SQLite's hints to its
planner, and the few other forms that `postgres/dialect.py` rewrites. They must run on SQLite 3.34,
which has no `RETURNING`, `->>` or `DROP COLUMN`.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from subagents.errors import StoreError

T = TypeVar("T")
Row = tuple[Any, ...]

log = logging.getLogger("subagents.store")


class Fenced(StoreError):
    """A write was refused, because the run is no longer in the phase or attempt that it was for."""

    def __str__(self) -> str:
        return "its row was changed by something else"


class Lookup(NamedTuple):
    """A read of some `columns` of one row, by its `key` column, if the row meets `condition`."""

    table: str
    key: str
    columns: str
    condition: str = "TRUE"

    @property
    def statement(self) -> str:
        return f"SELECT {self.columns} FROM {self.table} WHERE {self.key} = ? AND {self.condition}"


class Rows(Protocol):
    """A statement's result. On PostgreSQL, the round trip is made only when this is first read."""

    @property
    def rowcount(self) -> int: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...

    def __iter__(self) -> Iterator[Any]: ...


class Connection(Protocol):
    """A connection that knows its name, and what to do with a corrupt record."""

    name: str
    writable: bool
    # A host's death counts as a crash only for the runs that were on this attempt or a later one.
    first_blamed_attempt: int = 0

    def execute(self, statement: str, values: Any = ..., /) -> Rows: ...

    def executemany(self, statement: str, values: Iterable[Any], /) -> object: ...

    def scalar(self, query: str, values: Any = ()) -> Any:
        """The value of a query that gives one row of one column."""
        return self.execute(query, values).fetchone()[0]

    def exists(self, rows: str, values: Any = ()) -> bool:
        """Whether there are any such `rows`, which are written as in `runs WHERE id = ?`."""
        return bool(self.execute(f"SELECT 1 FROM {rows} LIMIT 1", values).fetchall())

    def read_each(self, query: str, values: Iterable[Any]) -> Iterator[list[Row]]:
        """A query's rows for each set of values. Over a network, they share a round trip.

        Nothing that the query reads may be written until all have been taken.
        """
        return (self.execute(query, some).fetchall() for some in values)

    def insert_rows(self, opening: str, marks: str, rows: Iterable[tuple[Any, ...]]) -> None:
        """Insert many rows. `opening` ends before `VALUES`; `marks` is a row, as `(?, ?)`."""
        self.executemany(f"{opening} VALUES {marks}", rows)

    def defer(self, statement: str, values: Any, only_row: int | None = None) -> None:
        """Make a write that may wait, to run together with the commit's others of its kind.

        Deferred statements of different kinds may run in any order. One that names the `only_row`
        of `runs` that it must change raises `Fenced` if it doesn't.
        """

    def defer_once(self, statement: str, values: Row) -> None:
        """As `defer`, for a write that changes nothing when it is repeated."""
        self.defer(statement, values)

    def expect(self, lookup: Lookup, key: int | str, likely: Row | None) -> Row | None:
        """The row with this key, which is nearly always `likely`.

        A database may give `likely` without looking yet. If that proves wrong, it rolls back and
        applies the operation again.
        """

    def look_up(self, lookup: Lookup, key: int | str) -> Row | None:
        row: Row | None = self.execute(lookup.statement, (key,)).fetchone()
        return row

    def field(self, column: str, path: str) -> str:
        """SQL for one field of a stored record. It is null in a corrupt one."""

    def contains(self, text: str, name: str, choices: Sequence[str]) -> tuple[str, str]:
        """SQL for whether `text` contains a pattern, and the value to give as `:name`.

        Each of the `choices` is one position of the pattern, and has the characters that may stand
        there. A choice of several characters has only letters.
        """

    def decode(self, decoder: msgspec.json.Decoder[T], record: bytes, place: str) -> T | None:
        """A stored record, or None if it is corrupt; then a copy is set aside and reported."""
        try:
            return decoder.decode(record)
        except (msgspec.DecodeError, UnicodeDecodeError, TypeError) as error:
            self.set_aside(place, str(error), record)
            return None

    def set_aside(self, place: str, problem: str, record: object) -> None:
        log.error("%s: %s is corrupt, and is set aside: %s", self.name, place, problem)
        if self.writable:
            self.execute(
                "INSERT INTO damaged VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
                (place, problem, record.encode() if isinstance(record, str) else record),
            )
