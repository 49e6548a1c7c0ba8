"""The reads that serve an operator: searching, paging and adding up all that is stored."""

from collections.abc import Iterable
from datetime import date, timedelta
from itertools import islice

from subagents.domain.lifecycle import ALL_TENANTS
from subagents.domain.transcript import Requested, Usage
from subagents.domain.views import (
    DailyUsage,
    RunSearch,
    StoredSteer,
    StoredStep,
    TenantUsage,
    Waits,
)
from subagents.store.connection import Connection
from subagents.store.records import RunRow
from subagents.store.rows import OF_TENANT, entry_of, paged_steps, select_runs, unread_steers
from subagents.store.search import matching

_FIRST_DAY = date(1970, 1, 1)
_USAGE_SUMS = (
    "sum(calls), sum(usd), sum(unpriced_calls), "
    "sum(1.0 * input), sum(1.0 * output), sum(1.0 * cache_read), sum(1.0 * cache_write)"
)


class OperatorReads:
    """Reads as of `now`, which decides what is archived. A `tenant` of None sees every row."""

    def __init__(self, db: Connection, now: float, tenant: str | None = None) -> None:
        self._db, self._now, self._tenant = db, now, tenant
        # Two conditions for the rows that it may see. Only the second lets an index be used.
        self._is_visible = "TRUE" if tenant is None else "+tenant = :tenant"
        self._all_visible = OF_TENANT if tenant else self._is_visible

    def search_runs(self, search: RunSearch, limit: int) -> list[RunRow]:
        """Newest first, archived or not."""
        where, values = matching(self._db, search)
        where += f" AND {self._is_visible if search.metadata else self._all_visible}"
        rows = select_runs(
            self._db, where, limit, "number DESC", now=self._now, tenant=self._tenant, **values
        )
        return [row for row in rows if search.session_key in (None, row.spec.session_key)]

    def steps_after(
        self, session: int, after: int, limit: int, last_run: int | None = None
    ) -> list[StoredStep]:
        """A session's steps with a number above `after`, without any that are corrupt.

        With `last_run`, a row's number, those of later runs are left out.
        """
        until = "" if last_run is None else f"AND +run <= {last_run:d} "
        query = (
            "SELECT steps.number, id, steps.elapsed, entry FROM steps CROSS JOIN runs "
            "ON runs.number = run WHERE steps.session = ? AND steps.number > ? "
            f"{until}ORDER BY steps.number LIMIT ?"
        )
        rows = paged_steps(self._db, query, session, after, limit)
        steps = (
            StoredStep(number, run_id, elapsed, entry)
            for number, run_id, elapsed, record in rows
            if (entry := entry_of(self._db, number, record)) and not isinstance(entry, Requested)
        )
        return list(islice(steps, limit))

    def unread_steers(self, run: int) -> list[StoredSteer]:
        return list(unread_steers(self._db, run).values())

    def has_question(self, question_id: str) -> bool:
        """Whether it is stored, open or settled."""
        values = {"id": question_id, "tenant": self._tenant}
        return self._db.exists(f"questions WHERE id = :id AND {self._is_visible}", values)

    def oldest_pending(self, limit: int) -> list[str]:
        """The ids of the oldest pending announces, except those that a live lead will pull."""
        lead = "substr(outbox.requester, CAST(instr(outbox.requester, ':lead:') AS INTEGER) + 6)"
        query = (
            f"SELECT id FROM outbox WHERE {self._all_visible} AND NOT EXISTS "
            f"(SELECT 1 FROM runs WHERE runs.id = {lead} AND ended_at IS NULL) "
            "ORDER BY number LIMIT :limit"
        )
        return [row[0] for row in self._db.execute(query, {"tenant": self._tenant, "limit": limit})]

    def recipients(self, announce_ids: Iterable[str]) -> dict[str, list[str]]:
        """The ids of those that are pending, by their requesters."""
        query = f"SELECT requester FROM outbox WHERE id = :id AND {self._is_visible}"
        found: dict[str, list[str]] = {}
        for announce_id in announce_ids:
            for (whose,) in self._db.execute(query, {"id": announce_id, "tenant": self._tenant}):
                found.setdefault(whose, []).append(announce_id)
        return found

    def waits(self) -> Waits:
        db = self._db
        delayed = db.scalar("SELECT count(*) FROM runs WHERE reason = 'model'")
        kinds = db.execute(
            "SELECT kind, count(*) FROM questions INDEXED BY questions_by_expiry "
            "WHERE expires_at IS NOT NULL GROUP BY kind"
        )
        query = "SELECT min(expires_at) FROM questions WHERE expires_at IS NOT NULL"
        return Waits(delayed, dict(kinds), db.scalar(query))

    def dependent_count(self) -> int:
        """How many runs are parked until their `after` or their `start_at` is met."""
        query = (
            "SELECT count(*) FROM runs WHERE number IN (SELECT dependent FROM dependencies "
            "UNION SELECT number FROM runs WHERE due_at IS NOT NULL) "
            f"AND reason IN ('runs', 'time') AND {self._is_visible}"
        )
        return int(self._db.scalar(query, {"tenant": self._tenant}))

    def paused_scopes(self) -> list[str]:
        """`ALL_TENANTS` if everything is paused, and each tenant that is."""
        scopes = [row[0] for row in self._db.execute("SELECT scope FROM pauses ORDER BY scope")]
        visible = scopes if self._tenant is None else (ALL_TENANTS, self._tenant)
        return [scope for scope in scopes if scope in visible]

    def tenant_usage(self, first_day: int, limit: int) -> list[TenantUsage]:
        """Those that spent most come first."""
        rows = self._db.execute(
            f"SELECT tenant, {_USAGE_SUMS} FROM usage WHERE day >= :day AND {self._all_visible} "
            "GROUP BY tenant ORDER BY sum(usd) DESC, tenant LIMIT :limit",
            {"day": first_day, "tenant": self._tenant, "limit": limit},
        )
        return [
            TenantUsage(tenant, calls, Usage(*map(int, tokens)), usd, unknown)
            for tenant, calls, usd, unknown, *tokens in rows
        ]

    def daily_usage(self, first_day: int) -> list[DailyUsage]:
        """By day, and then by model."""
        rows = self._db.execute(
            f"SELECT day, model, {_USAGE_SUMS} FROM usage "
            f"WHERE day >= :day AND {self._all_visible} GROUP BY day, model ORDER BY day, model",
            {"day": first_day, "tenant": self._tenant},
        )
        return [
            DailyUsage(
                str(_FIRST_DAY + timedelta(day)),
                model,
                calls,
                Usage(*map(int, tokens)),
                usd,
                unknown,
            )
            for day, model, calls, usd, unknown, *tokens in rows
        ]
