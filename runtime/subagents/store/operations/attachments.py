"""A session's attachments, among them the results of the runs that it comes after.

Results may come to gigabytes, and many runs may come after the same ones. So only those that are
small enough to quote are copied to a session. The rest are shared: stored once, a part at a time,
as the first child that needs them reads them.
"""

from collections.abc import Iterable, Iterator
from typing import ClassVar

from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import replace

from subagents.domain.attachments import (
    INLINE_BYTES,
    LEAST_BYTES_TO_CACHE,
    opening_turn,
    with_common_start,
)
from subagents.domain.groups import results_line, results_name
from subagents.domain.runs import File
from subagents.domain.transcript import UserTurn
from subagents.store import groups
from subagents.store.connection import Connection
from subagents.store.records import Unfinished
from subagents.store.rows import WHOLE_FILE, select_runs
from subagents.store.transaction import Operation, Transaction

# A run or a group whose results some session has, but which aren't all stored as parts yet.
HAS_RESULTS_TO_SHARE = (
    "(EXISTS (SELECT 1 FROM attachments WHERE shared = {id}) AND NOT EXISTS "
    "(SELECT 1 FROM shared_parts WHERE shared = {id} AND next_part IS NULL))"
)

_PART_BYTES = 1 << 20
_PAGE = 50
# A row holds both a result and its output, so it may be much larger than its quotation.
_MOST_BYTES_TO_TRY_QUOTING = 8 * INLINE_BYTES
_MOST_LINES_TO_TRY_QUOTING = 1000


class Part(Struct, frozen=True):
    """A piece of shared content, and the number of the next if there is one."""

    data: bytes
    next_part: int | None


class ReadPart(Operation[Part | None], frozen=True):
    """Give a part of some shared content, or None if that is lost. The first part is 0."""

    is_retried: ClassVar[bool] = True
    shared: str
    part: int

    def apply(self, tx: Transaction) -> Part | None:
        db, key = tx.db, (self.shared, self.part)
        query = "SELECT data, next_part FROM shared_parts WHERE shared = ? AND part = ?"
        if (stored := db.execute(query, key).fetchone()) and isinstance(stored[0], bytes):
            return Part(*stored)
        is_wanted = db.exists("attachments WHERE shared = ?", (self.shared,))
        if not (is_wanted and (rows := _rows_of_results(db, self.shared))):
            return None
        part = _results_from(db, rows, self.part, _PART_BYTES)
        db.execute(
            "INSERT INTO shared_parts VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
            (*key, part.next_part, part.data),
        )
        return part


def insert(db: Connection, files: Iterable[tuple[int, File]]) -> None:
    """Each file comes with its session."""
    db.executemany(
        "INSERT INTO attachments (session, name, data, shared) VALUES (?, ?, ?, ?)",
        ((session, file.name, file.data, file.shared) for session, file in files),
    )


def insert_for_group(db: Connection, group_id: str, files: Iterable[tuple[int, File]]) -> None:
    """As `insert`, for a group's members. What they have in common is stored once."""
    keys: dict[File, str] = {}

    def stored(file: File) -> File:
        if not file.is_common:
            return file
        return File(file.name, b"", keys.setdefault(file, f"{group_id} {len(keys)}"))

    insert(db, ((session, stored(file)) for session, file in files))
    for file, key in keys.items():
        db.execute("INSERT INTO shared_parts VALUES (?, ?, NULL, ?)", (key, WHOLE_FILE, file.data))


def erase(db: Connection, sessions: list[tuple[int]]) -> None:
    """Delete these sessions' attachments, and the content that no other session shares."""
    for (session,) in sessions:
        db.execute(
            "DELETE FROM shared_parts WHERE shared IN (SELECT shared FROM attachments AS own "
            "WHERE session = :session AND NOT EXISTS "
            "(SELECT 1 FROM attachments WHERE shared = own.shared AND session != :session))",
            {"session": session},
        )
        db.execute("DELETE FROM attachments WHERE session = ?", (session,))


def attach_results(db: Connection, run: Unfinished) -> Unfinished:
    """Give a starting run the results of the runs in its `after`.

    That field is then cleared in the stored spec, so a later attempt doesn't attach them again.
    """
    spec, session, (opening, *later) = run.row.spec, run.row.session, run.history
    assert isinstance(opening, UserTurn)
    files = tuple(_results_files(db, spec.after))
    insert(db, ((session, file) for file in files))
    # A function wants its task as it was written.
    if not spec.is_function and (quotations := opening_turn("", files).text):
        if spec.group and len(quotations) >= LEAST_BYTES_TO_CACHE:
            opening = with_common_start(quotations.lstrip(), opening)
        else:
            opening = replace(opening, text=opening.text + quotations)
    db.execute(
        "UPDATE steps SET entry = ? WHERE session = ? "
        "AND number = (SELECT min(number) FROM steps WHERE session = ?)",
        (encode(opening), session, session),
    )
    started = replace(spec, after=())
    db.execute("UPDATE runs SET spec = ? WHERE number = ?", (encode(started), run.row.number))
    return replace(
        run,
        row=replace(run.row, spec=started),
        history=(opening, *later),
        files=(*run.files, *files),
    )


def _results_files(db: Connection, after: tuple[str, ...]) -> Iterator[File]:
    room = INLINE_BYTES
    for position, run_id in enumerate(after, 1):
        data = _results_within(db, _rows_of_results(db, run_id), room)
        room -= len(data or b"")
        yield File(results_name(position), data or b"", run_id if data is None else None)


def _rows_of_results(db: Connection, run_id: str) -> range:
    """The numbers of a group's members, or that of a run. There are none if it is forgotten."""
    query = "SELECT number, size FROM runs LEFT JOIN groups USING (number) WHERE id = ?"
    if (row := db.execute(query, (run_id,)).fetchone()) is None:
        return range(0)
    number, size = row
    return range(number + 1, number + 1 + size) if size else range(number, number + 1)


def _results_within(db: Connection, rows: range, room: int) -> bytes | None:
    """None if they take more than `room` bytes. Large ones are known without being read."""
    if len(rows) > _MOST_LINES_TO_TRY_QUOTING:
        return None
    query = "SELECT sum(length(result)) FROM runs WHERE number >= ? AND number < ?"
    if (db.scalar(query, (rows.start, rows.stop)) or 0) > _MOST_BYTES_TO_TRY_QUOTING:
        return None
    data = _results_from(db, rows, 0, room).data
    return data if len(data) <= room else None


def _results_from(db: Connection, rows: range, index: int, enough_bytes: int) -> Part:
    """Lines from this index on, until they pass `enough_bytes`. A part's number is its index."""
    data, first = bytearray(), rows.start + index
    where = "number >= :first AND number < :end"
    while page := select_runs(db, where, _PAGE, "number", first=first, end=rows.stop):
        for row in page:
            if len(data) > enough_bytes:
                return Part(bytes(data), row.number - rows.start)
            data += results_line(groups.result_of(db, row, rows.start - 1))
        if (first := page[-1].number + 1) == rows.stop:
            break
    return Part(bytes(data), None)
