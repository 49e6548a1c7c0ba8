"""Everything that can be read. A corrupt record comes back as a stand-in that says so."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from msgspec.json import Decoder, encode
from msgspec.structs import replace

from subagents.domain import session_keys
from subagents.domain.announce import Announce, announce_of, announce_question, recipient_of
from subagents.domain.attachments import with_quotations
from subagents.domain.groups import GroupInfo, GroupTerms, MemberResult, announce_group
from subagents.domain.questions import Question
from subagents.domain.results_table import ResultsPage
from subagents.domain.runs import GROUP_RUNTIME, Admitted, File, Outcome
from subagents.domain.text import casefold_label
from subagents.domain.transcript import Entry, Message, ToolResult
from subagents.domain.views import NO_LIMIT, RunSearch, WaitEnding
from subagents.store import group_results, groups, wait_endings
from subagents.store.operator_reads import OperatorReads
from subagents.store.records import RunRow, stand_in_outcome, stand_in_spec
from subagents.store.rows import (
    ARCHIVED,
    IS_PAUSED,
    NOT_A_GROUP,
    ON_ANY_SHELF,
    attachments_of,
    entry_of,
    paged_steps,
    select_runs,
    whole_outcomes,
)
from subagents.store.search import matching

_ANNOUNCE = Decoder(Announce)
_QUESTION = Decoder(Question)
# No unfinished run is shelved. Saying so lets an index be used.
_UNFINISHED = "shelved = FALSE AND ended_at IS NULL"


class Reader(OperatorReads):
    """Reads as of `now`, which decides what is archived."""

    def within(self, tenant: str | None) -> "Reader":
        """A reader of one tenant's rows alone or, with None, of those that have no tenant.

        A method that takes a requester or a row's number needs no filter, since a requester
        includes its tenant and a number comes from a row. `waits`, `agent_ids`, `pending_ids` and
        `pending_announce` serve the host itself, and still see everything.
        """
        return Reader(self._db, self._now, tenant or "")

    def run(self, run_id: str) -> RunRow | None:
        return self._first("id = :id", id=run_id)

    def run_numbered(self, number: int) -> RunRow | None:
        return self._first("number = :number", number=number)

    def latest_run(self, session_key: str) -> RunRow | None:
        where = "session = (SELECT session FROM runs WHERE id = :id) AND NOT superseded"
        row = self._first(where, id=session_keys.first_run_id(session_key))
        return row if row and row.spec.session_key == session_key else None

    def run_in_thread(self, thread: str) -> RunRow | None:
        """The latest run of the session that is bound to this chat thread."""
        return self._first("thread = :thread AND NOT superseded", thread=thread)

    def run_with_key(self, requester: str, idempotency_key: str) -> RunRow | None:
        where = "requester = :requester AND idempotency_key = :key"
        return self._first(where, requester=requester, key=idempotency_key)

    def runs_with_label(self, requester: str, label: str, limit: int) -> list[RunRow]:
        """The latest run of each session with this label that isn't archived."""
        where = (
            "requester = :requester AND label = :label AND shelved = FALSE "
            f"AND NOT superseded AND NOT {ARCHIVED}"
        )
        return self._select(where, limit, requester=requester, label=casefold_label(label))

    def runs_with_prefix(self, requester: str | None, prefix: str, limit: int) -> list[RunRow]:
        """Runs of any age whose id starts with `prefix`."""
        where = "id >= :id AND id < :id || '~' AND +requester = coalesce(:requester, requester)"
        return self._select(where, limit, requester=requester, id=prefix)

    def newest_run(self, requester: str) -> RunRow | None:
        last = "SELECT max(number) FROM runs WHERE requester = :requester AND shelved = FALSE"
        return self._first(f"number = ({last}) AND NOT {ARCHIVED}", requester=requester)

    def unfinished_runs(self, requester: str | None = None, *, limit: int) -> list[RunRow]:
        """Newest first. A group's own run is left out, here and in `list_runs`."""
        where = f"{self._whose(requester)}{_UNFINISHED} AND {NOT_A_GROUP}"
        return self._select(where, limit, requester=requester)

    def unfinished_spawns(self, requester: str | None) -> list[RunRow]:
        """Oldest first, with each group's own run in place of its members."""
        where = f"{self._whose(requester)}{_UNFINISHED} AND group_number IS NULL"
        return self._select(where, NO_LIMIT, "number", requester=requester)

    def paused_runs(self, requester: str | None = None, *, limit: int) -> list[RunRow]:
        """Oldest first. A group stands for its members, unless one has a pause of its own."""
        where = (
            "number IN (SELECT number FROM runs INDEXED BY runs_paused "
            "WHERE paused != 0 AND ended_at IS NULL) "
            "AND +requester = coalesce(:requester, requester)"
        )
        if self._db.exists("pauses"):
            where = (
                f"{self._whose(requester)}{_UNFINISHED} "
                f"AND (paused != 0 OR group_number IS NULL AND {IS_PAUSED})"
            )
        return self._select(f"{where} AND phase != 'closing'", limit, "number", requester=requester)

    def next_to_start(self) -> RunRow | None:
        """The run or the group whose `start_at` comes first."""
        where = "due_at IS NOT NULL AND reason IN ('time', 'members')"
        return next(iter(self._select(where, 1, "due_at")), None)

    def list_runs(
        self,
        requester: str | None = None,
        *,
        limit: int,
        ended_since: float = 0,
        include_archived: bool = False,
    ) -> list[RunRow]:
        """Unfinished runs, then those that ended last: up to `limit` of each, newest first."""
        shown = (
            ON_ANY_SHELF
            if include_archived
            else f"shelved = FALSE AND NOT erased AND NOT {ARCHIVED}"
        )
        where = f"{self._whose(requester)}ended_at >= :since AND {shown} AND {NOT_A_GROUP}"
        ended = self._select(where, limit, "ended_at DESC", requester=requester, since=ended_since)
        return self.unfinished_runs(requester, limit=limit) + ended

    def unannounced_runs(self, requester: str, limit: int) -> list[RunRow]:
        """The oldest runs whose announce is still pending."""
        oldest = (
            "SELECT run.number FROM outbox CROSS JOIN runs AS run ON run.id = outbox.id "
            "WHERE outbox.requester = :requester ORDER BY outbox.number LIMIT :limit"
        )
        return self._select(f"number IN ({oldest})", limit, "+ended_at", requester=requester)

    def agent_ids(self) -> list[str]:
        """Every agent that a stored run belongs to."""
        query = "SELECT DISTINCT agent FROM runs ORDER BY agent"
        return [row[0] for row in self._db.execute(query)]

    def outcome(self, run_id: str) -> Outcome | None:
        """A run's outcome with its whole result; None if it hasn't ended or is no longer kept."""
        row = self.run(run_id)
        return next(whole_outcomes(self._db, [row])) if row and row.outcome else None

    def group(self, group_id: str) -> GroupInfo | None:
        row = self.run(group_id)
        return groups.info(self._db, row) if row and row.spec.runtime == GROUP_RUNTIME else None

    def group_facts(self, group: RunRow) -> tuple[GroupInfo, GroupTerms]:
        return groups.info(self._db, group), groups.terms_of(self._db, group.number)

    def list_groups(
        self, requester: str | None = None, *, limit: int, start: int = 0
    ) -> list[RunRow]:
        """Newest first."""
        where = (
            "number IN (SELECT number FROM groups) AND +requester = coalesce(:requester, requester)"
        )
        return self._select(where, start + limit, requester=requester)[start:]

    def group_terms(self, group_id: str) -> GroupTerms | None:
        row = self.run(group_id)
        return groups.terms_of(self._db, row.number) if row else None

    def latest_retry(
        self, group_id: str, before: RunRow | None = None
    ) -> tuple[RunRow, GroupTerms, list[int]] | None:
        """The last retry of a group, or else the group, and the terms for a retry of that.

        The list has the index in the given group of each member that still hasn't succeeded.
        With `before`, it is as it was when that retry began.
        """
        if (group := self.run(group_id)) is None:
            return None
        db, chain = self._db, group_results.retry_chain(self._db, group)
        chain = [row for row in chain if before is None or row.number < before.number]
        indexes: Sequence[int] = range(groups.terms_of(db, group.number).size)
        for each in (row for row in chain if row.number >= group.number):
            indexes = [indexes[i] for i in group_results.unsuccessful_indexes(db, each.number)]
        last = chain[-1]
        terms = replace(
            groups.terms_of(db, last.number),
            size=len(indexes),
            retry_of=last.spec.run_id,
            retried_by=None,
            earlier_usd=groups.spent(db, last.number),
        )
        return last, terms, list(indexes)

    def results(self, group: RunRow, cursor: Sequence[int], limit: int) -> ResultsPage:
        return group_results.page(self._db, group, cursor, limit)

    def members(self, group_id: str, start: int, limit: int) -> list[RunRow]:
        """In task order, from the one whose index is `start`."""
        row = self.run(group_id)
        return groups.members(self._db, row.number, start, limit) if row else []

    def search_members(
        self, group: RunRow, search: RunSearch, start: int, limit: int
    ) -> list[tuple[int, RunRow]]:
        """Those that match, without the first `start`, each with the number of its task."""
        db, (where, values) = self._db, matching(self._db, search)
        page = (
            f"number IN (SELECT number FROM runs WHERE {groups.MEMBERS} AND {where} "
            f"ORDER BY number LIMIT :limit OFFSET {start:d})"
        )
        rows = groups.members(db, group.number, 0, limit, page, **values)
        numbers = group_results.task_numbers(db, group)
        return [(numbers[row.number - group.number - 1], row) for row in rows]

    def ended_members(
        self, group_id: str, cursor: int, limit: int
    ) -> tuple[list[MemberResult], int]:
        """In the order of their ending, and the cursor for the next. The first cursor is 0."""
        row = self.run(group_id)
        return groups.ended_after(self._db, row.number, cursor, limit) if row else ([], cursor)

    def as_spawned(self, row: RunRow) -> Admitted | None:
        """A session's first turn and attachments, or None if they have been erased."""
        return groups.as_spawned(self._db, row)

    def unsuccessful_members(
        self, group_id: str, start: int, limit: int
    ) -> dict[int, Admitted | None]:
        """By index, from `start`, as they were spawned. None is one whose task has been erased."""
        if (group := self.run(group_id)) is None:
            return {}
        rows = groups.members(self._db, group.number, start, limit, "status != 'success'")
        return {row.number - group.number - 1: groups.as_spawned(self._db, row) for row in rows}

    def history(self, session: int) -> list[Entry]:
        """A session's entries, without any that are corrupt."""
        query = "SELECT number, entry FROM steps WHERE session = ? ORDER BY number"
        rows = self._db.execute(query, (session,)).fetchall()
        entries = (entry_of(self._db, *row) for row in rows)
        return self._as_sent(session, list(filter(None, entries)))

    def _as_sent(self, session: int, entries: list[Entry]) -> list[Entry]:
        """Put the attachments that a group stores only once back into a member's first turn."""
        if entries and getattr(entries[0], "common", None):
            files = list(filter(None, attachments_of(self._db, session)))
            entries[0] = with_quotations(entries[0], files)
        return entries

    def history_of_run(self, row: RunRow) -> tuple[list[Entry], int]:
        """Its session's entries up to its own last, and the index of its own first."""
        query = "SELECT number, run, entry FROM steps WHERE session = ? ORDER BY number"
        entries, earlier = [], 0
        for step, run, record in self._db.execute(query, (row.session,)).fetchall():
            if run <= row.number and (entry := entry_of(self._db, step, record)):
                entries.append(entry)
                earlier += run < row.number
        return self._as_sent(row.session, entries), earlier

    def request_parts(self, session: int) -> dict[int, bytes]:
        query = "SELECT digest, data FROM request_part_uses JOIN request_parts USING (digest)"
        return dict(self._db.execute(f"{query} WHERE session = ?", (session,)))

    def wait_ending(self, requester: str, wait_id: str) -> WaitEnding | None:
        return wait_endings.find(self._db, requester, wait_id)

    def kept_results(self, session: int, names: Sequence[str], most_bytes: int) -> list[File]:
        """The newest kept results that fit in `most_bytes`. If there are `names`, only those."""
        rows = self._db.execute(
            "SELECT name, CAST(data AS BLOB) FROM kept_results WHERE number IN (SELECT number FROM "
            "(SELECT number, sum(length(data)) OVER (ORDER BY number DESC) AS bytes "
            "FROM kept_results WHERE session = ? "
            "AND (? OR name IN (SELECT value FROM json_each(?)))) "
            "AS newest WHERE bytes <= ?) ORDER BY number",
            (session, not names, encode(names).decode(), most_bytes),
        )
        return [File(*row) for row in rows]

    def newest_messages(self, session: int, limit: int, with_tools: bool) -> list[Message]:
        """Newest first. Without tools, that is only what was said."""
        query = (
            "SELECT number, entry FROM steps WHERE session = ? AND number < ? "
            "ORDER BY number DESC LIMIT ?"
        )
        rows = paged_steps(self._db, query, session, NO_LIMIT, max(limit, 8))
        entries = (entry_of(self._db, *row) for row in rows)
        messages = (entry for entry in entries if isinstance(entry, Message))
        wanted = (m for m in messages if with_tools or (m.text and not isinstance(m, ToolResult)))
        return list(islice(wanted, limit))

    def open_questions(
        self, requester: str | None = None, *, run_id: str | None = None, limit: int, start: int = 0
    ) -> list[Question]:
        """Oldest first."""
        of_run = "(session, run) = (SELECT session, number FROM runs WHERE id = :run) AND "
        rows = self._db.execute(
            f"SELECT id, question FROM questions "
            f"WHERE {self._whose(requester)}{of_run if run_id else ''}"
            f"expires_at IS NOT NULL ORDER BY number LIMIT :limit OFFSET {start:d}",
            {"requester": requester, "run": run_id, "limit": limit, "tenant": self._tenant},
        ).fetchall()
        questions = (self._db.decode(_QUESTION, stored, f"question {id}") for id, stored in rows)
        return list(filter(None, questions))

    def pending_announces(self, requester: str, limit: int) -> list[Announce]:
        """Oldest first."""
        query = (
            "SELECT id, requester, announce FROM outbox WHERE requester = ? ORDER BY number LIMIT ?"
        )
        rows = self._db.execute(query, (requester, limit)).fetchall()
        return [self._announce(*row) for row in rows]

    def pending_announce(self, announce_id: str) -> Announce | None:
        query = "SELECT id, requester, announce FROM outbox WHERE id = ?"
        row = self._db.execute(query, (announce_id,)).fetchone()
        return self._announce(*row) if row else None

    def pending_ids(self) -> list[tuple[str, str]]:
        """The id and requester of every pending announce, oldest first."""
        return self._db.execute("SELECT id, requester FROM outbox ORDER BY number").fetchall()

    def pending_count(self) -> int:
        query = f"SELECT count(*) FROM outbox WHERE {self._all_visible}"
        return int(self._db.scalar(query, {"tenant": self._tenant}))

    def _announce(self, announce_id: str, requester: str, stored: bytes) -> Announce:
        """A corrupt announce is made again from what it announced."""
        db = self._db
        if announce := db.decode(_ANNOUNCE, stored, place := f"announce {announce_id}"):
            if (announce.id, recipient_of(announce)) == (announce_id, requester):
                return announce
            db.set_aside(place, "its id or its requester differs from its row's", stored)
        asked = db.execute("SELECT question FROM questions WHERE id = ?", (announce_id,)).fetchone()
        question = asked and db.decode(_QUESTION, asked[0], f"question {announce_id}")
        row = self.run(question.run_id if question else announce_id)
        spec = row.spec if row else stand_in_spec(announce_id, requester, "unknown")
        if question:
            return announce_question(spec, question)
        outcome = self.outcome(announce_id) or stand_in_outcome(spec)
        if row and spec.runtime == GROUP_RUNTIME:
            size = groups.terms_of(db, row.number).size
            return announce_group(spec, outcome, groups.for_digest(db, row.number), size)
        return announce_of(spec, outcome)

    def _first(self, where: str, **values: Any) -> RunRow | None:
        return next(iter(self._select(where, 1, **values)), None)

    def _select(
        self, where: str, limit: int, order: str = "number DESC", **values: Any
    ) -> list[RunRow]:
        where = f"({where}) AND {self._is_visible}"
        return select_runs(
            self._db, where, limit, order, now=self._now, tenant=self._tenant, **values
        )

    def _whose(self, requester: str | None) -> str:
        """The start of a condition, for one requester's rows or for all that are visible."""
        if requester is None:
            return f"{self._all_visible} AND "
        return f"requester = :requester AND {self._is_visible} AND "
