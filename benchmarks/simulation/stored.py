"""What is in the database, as plain data. This is the only part that knows the tables."""

import json
import math
import sqlite3
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

_JOURNAL = """
    CREATE TEMP TABLE new_steps (run, entry);
    CREATE TEMP TABLE changed (number PRIMARY KEY);
    CREATE TEMP TABLE refused (run PRIMARY KEY);
    CREATE TEMP TRIGGER on_refused BEFORE INSERT ON steps WHEN new.run IN refused
        BEGIN SELECT RAISE(ABORT, 'a step is malformed'); END;
    CREATE TEMP TRIGGER on_step AFTER INSERT ON steps
        BEGIN INSERT INTO new_steps VALUES (new.run, new.entry); END;
    CREATE TEMP TRIGGER on_insert AFTER INSERT ON runs
        BEGIN INSERT OR IGNORE INTO changed VALUES (new.number); END;
    CREATE TEMP TRIGGER on_update AFTER UPDATE ON runs
        BEGIN INSERT OR IGNORE INTO changed VALUES (new.number); END;
    CREATE TEMP TRIGGER on_delete AFTER DELETE ON runs
        BEGIN INSERT OR IGNORE INTO changed VALUES (old.number); END;
"""
# The marks of who has paused a run.
BY_OPERATOR, AT_LIMIT = 2, 4
PARKED = ("answer", "runs", "host", "code", "time", "paused")
_TABLES_BY_SESSION = ("steps", "attachments", "kept_results", "questions", "request_part_uses")


class State(NamedTuple):
    """The part of a run's row that changes. A waiting run has a `reason`."""

    phase: str = "new"
    reason: str | None = None
    attempt: int = 0
    crashes: int = 0
    lane: str | None = None
    ended_at: float | None = None
    superseded: bool = False
    erased: bool = False
    paused: int = 0


class Run:
    """`specs` has a spec for each update, and a group has its `terms` for each.

    `steps` are those of its latest try, without those that a fork `copied`.
    """

    def __init__(self, number: int, session: int, spec: dict[str, Any]) -> None:
        self.is_fork = spec["summary"].startswith("Fork of ")
        if self.is_fork:
            spec["summary"] = spec["summary"].partition(": ")[2]
        self.number, self.session, self.spec, self.specs = number, session, spec, [spec]
        self.terms: list[dict[str, Any]] = []
        self.copied: list[dict[str, Any]] = []
        self.state = self.before = State()
        self.outcome: dict[str, Any] = {}
        self.steps: list[dict[str, Any]] = []
        self.new_steps: list[dict[str, Any]] = []
        self.cost, self.turns, self.is_closing, self.failed_tries = 0.0, 0, False, 0
        self.id: str = spec["run_id"]
        self.requester: str = spec["requester"]
        self.payer: str = spec.get("payer") or self.requester
        tenant, _, self.key = self.requester.rpartition("\x1f")
        self.tenant = tenant or None
        self.kind: str = spec.get("runtime") or "agent"
        self.group: str | None = spec.get("group")
        # Every model that it has had.
        self.models: list[str] = list(spec["models"])
        name, _, self.script = spec["summary"].partition(":")
        self.name: str = spec["label"] if self.kind == "group" else name

    @property
    def rejections(self) -> int:
        return sum(step["role"] == "checked" and not step["is_accepted"] for step in self.steps)

    @property
    def last_reply(self) -> dict[str, Any]:
        return next((step for step in reversed(self.steps) if step["role"] == "assistant"), {})

    def __repr__(self) -> str:
        return f"{self.name} ({self.kind}, {self.status or self.state.phase})"

    @property
    def status(self) -> str | None:
        return self.outcome.get("status")

    @property
    def is_paused_by_hand(self) -> bool:
        return bool(self.state.paused & ~AT_LIMIT)

    def limits(self, name: str) -> list[float]:
        """Each value that one of its limits has had. `own` are those of its own budget."""
        kind, _, field = name.rpartition(" ")
        among = [spec.get("own_budget", {}) for spec in self.specs] if kind else self.specs
        return [each.get(field) or math.inf for each in self.terms or among]

    @property
    def holds_slot(self) -> bool:
        return self.state.phase == "running" and self.kind != "lead"

    @property
    def is_in_queue(self) -> bool:
        return self.state.phase == "queued" or self.state.reason == "model"


def ends_a_try(step: dict[str, Any]) -> bool:
    return step["role"] == "note" and step["text"].startswith("An earlier try ended as")


class Question(NamedTuple):
    id: str
    run: Run
    call_id: str
    kind: str
    expires_at: float


class Stored:
    """The database as of its latest commit. Runs are in the order of their spawning."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.version = 0
        self.runs: dict[str, Run] = {}
        self.unfinished: dict[str, Run] = {}
        self.open_questions: dict[str, Question] = {}
        # The requester of each pending announce, and the run of each unread steer.
        self.outbox: dict[str, str] = {}
        self.steers: list[tuple[Run, str]] = []
        self.paused_scopes: set[str] = set()
        self._db, self._numbered = connection, dict[int, Run]()
        connection.executescript(_JOURNAL)
        self._changes = connection.total_changes

    def refresh(self) -> list[Run] | None:
        """Take in a commit. Gives the runs that it touched, or None if it wrote nothing."""
        db = self._db
        if db.total_changes == self._changes:
            return None
        changed = db.execute("SELECT * FROM changed ORDER BY number")
        touched = {number: self._load(number) for (number,) in changed}
        steps = db.execute("SELECT * FROM new_steps").fetchall()
        # A fork's copy ends with a notice, and that of a fork's fork has two.
        copies_end = {
            run: at for at, (run, entry) in enumerate(steps) if "not rewound" in str(entry)
        }
        for index, (number, entry) in enumerate(steps):
            run = touched[number] = touched.get(number) or self._touch(self._numbered[number])
            if run.is_fork and not run.steps and index <= copies_end.get(number, -1):
                run.copied.append(json.loads(entry))
                continue
            run.steps.append(step := json.loads(entry))
            run.new_steps.append(step)
            run.cost += step.get("cost") or 0
            run.turns += step["role"] == "assistant"
            if step["role"] == "end":
                run.is_closing = True
            if ends_a_try(step):
                run.steps = [run.steps[0], *(each for each in run.steps[1:] if "steer" in each)]
                run.turns, run.failed_tries = 0, run.failed_tries + 1
        if touched:
            db.execute("DELETE FROM changed")
            db.execute("DELETE FROM new_steps")
        self.outbox = dict(db.execute("SELECT id, requester FROM outbox ORDER BY number"))
        query = "SELECT id, run, call_id, kind, expires_at FROM questions WHERE expires_at > 0"
        self.open_questions = {
            row[0]: Question(row[0], self._numbered[row[1]], *row[2:])
            for row in db.execute(f"{query} ORDER BY number")
        }
        query = "SELECT run, text FROM steers ORDER BY number"
        self.steers = [(self._numbered[run], json.loads(text)) for run, text in db.execute(query)]
        self.paused_scopes = {scope for (scope,) in db.execute("SELECT scope FROM pauses")}
        self._changes = db.total_changes
        self.version += 1
        return [run for _, run in sorted(touched.items()) if run]

    def refuse_steps(self, run: Run, refuses: bool) -> None:
        change = "INSERT OR IGNORE INTO refused VALUES (?)"
        self._db.execute(change if refuses else "DELETE FROM refused WHERE run = ?", (run.number,))

    def is_refusing(self, run: Run) -> bool:
        return bool(
            self._db.execute("SELECT 1 FROM refused WHERE run = ?", (run.number,)).fetchall()
        )

    def members(self, group: Run) -> list[Run]:
        return [run for run in self.runs.values() if run.group == group.id]

    def is_paused(self, run: Run) -> bool:
        group = self.runs.get(run.group or "")
        is_own = run.state.paused or (group and group.state.paused)
        return bool(is_own or self.paused_scopes & {"*", run.tenant})

    def is_held(self, group: Run) -> bool:
        """Whether its `after` or its `start_at` is still to be met."""
        query = "SELECT due_at FROM runs WHERE number = ?"
        is_early = self._db.execute(query, (group.number,)).fetchone()[0] is not None
        return is_early or any(each in self.unfinished for each in group.spec.get("after", ()))

    def priority_of(self, run: Run) -> int:
        group = self.runs.get(run.group or "")
        return int(run.spec.get("priority", group.terms[-1]["priority"] if group else 0))

    def session_of(self, run: Run) -> list[Run]:
        return [other for other in self.runs.values() if other.session == run.session]

    def named(self, name: str) -> Run | None:
        if name.startswith("live") and (live := list(self.unfinished.values())):
            return live[int(name.removeprefix("live")) % len(live)]
        return next((run for run in reversed(self.runs.values()) if run.name == name), None)

    def spent(self, day: int) -> dict[str, float]:
        return dict(self._db.execute("SELECT requester, usd FROM spend WHERE day = ?", (day,)))

    def billed(self) -> dict[str, float]:
        """USD by tenant, over all days."""
        return dict(self._db.execute("SELECT tenant, sum(usd) FROM usage GROUP BY tenant"))

    def mentions(self, tenant: str) -> list[str]:
        """The tables that have the tenant's name in them."""
        tables = self._db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return [
            table
            for (table,) in tables
            if table != "tenant_folders"
            and tenant in repr(self._db.execute(f"SELECT * FROM {table}").fetchall())
        ]

    def miscounts(self) -> Iterator[str]:
        """Where the counts that the store keeps differ from the rows that they count."""
        db = self._db
        parked = Counter(
            run.requester for run in self.unfinished.values() if run.state.reason in PARKED
        )
        if parked != dict(db.execute("SELECT * FROM parked_counts")):
            yield "the counts of parked runs are wrong"
        for number, *counts, usd in db.execute(
            "SELECT number, unfinished, succeeded, killed, usd FROM groups "
            "WHERE unfinished > 0 OR number IN (SELECT number FROM runs WHERE ended_at IS NULL)"
        ):
            members = self.members(group := self._numbered[number])
            statuses = Counter(member.status for member in members)
            if counts != [statuses[None], statuses["success"], statuses["killed"]]:
                yield f"the counts of {group} are {counts}, and its members are {members}"
            if abs(usd - sum(member.cost for member in members)) > 1e-6:
                yield f"{group} is said to have spent ${usd}"

    def leftovers(self) -> Iterator[str]:
        """The tables that have rows of a session which was erased or forgotten."""
        kept = "SELECT session FROM runs WHERE NOT erased"
        for table in _TABLES_BY_SESSION:
            if self._db.execute(f"SELECT 1 FROM {table} WHERE session NOT IN ({kept})").fetchall():
                yield table
        query = "SELECT 1 FROM wait_endings WHERE session NOT IN (SELECT session FROM runs)"
        if self._db.execute(query).fetchall():
            yield "wait_endings"
        for table, column in (("groups", "number"), ("dependencies", "dependent")):
            kept = "SELECT number FROM runs" + " WHERE ended_at IS NULL" * (table != "groups")
            if self._db.execute(f"SELECT 1 FROM {table} WHERE {column} NOT IN ({kept})").fetchall():
                yield table

        query = (
            "SELECT 1 FROM request_parts WHERE digest NOT IN (SELECT digest FROM request_part_uses)"
        )
        if self._db.execute(query).fetchall():
            yield "request_parts"

    def _touch(self, run: Run) -> Run:
        run.before, run.new_steps = run.state, []
        return run

    def _load(self, number: int) -> Run | None:
        row = self._db.execute(
            "SELECT spec, session, outcome, result, phase, reason, "
            "attempt, crashes, lane, ended_at, superseded, erased, paused "
            "FROM runs WHERE number = ?",
            (number,),
        ).fetchone()
        run = self._numbered.get(number)
        if row is None:
            if run:
                self._touch(run).state = run.state._replace(phase="forgotten")
                del self._numbered[number], self.runs[run.id]
                self.unfinished.pop(run.id, None)
            return run
        if run is None:
            run = self._numbered[number] = Run(number, row[1], json.loads(row[0]))
            self.runs[run.id] = self.unfinished[run.id] = run
        if b'"revision"' in row[0] and (spec := json.loads(row[0]))["revision"] != run.spec.get(
            "revision"
        ):
            run.spec = spec | {
                key: run.spec[key] for key in ("summary", "after") if key in run.spec
            }
            run.specs.append(run.spec)
            run.models += [model for model in spec["models"] if model not in run.models]
        if run.kind == "group" and len(run.terms) < len(run.specs):
            query = "SELECT terms FROM groups WHERE number = ?"
            run.terms.append(json.loads(self._db.execute(query, (number,)).fetchone()[0]))
        phase, reason, ended_at = row[4], row[5], row[9]
        if ended_at is not None:
            outcome = json.loads(row[2]) | {"result": json.loads(row[3])[0]}
            run.outcome = run.outcome or outcome
            self.unfinished.pop(run.id, None)
            if outcome != run.outcome:
                phase = "ended again"
        self._touch(run).state = State(phase, reason, *row[6:])
        return run
