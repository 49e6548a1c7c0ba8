"""What one supervisor leaves for the next, and taking that up. No run is loaded to do it."""

from msgspec.json import Decoder, encode
from msgspec.structs import replace

from subagents.store.operations import MarkSeen, Recover, Recovered, SaveOutages
from subagents.store.records import Lane, Outage, day_of
from subagents.store.sqlite import questions, queue
from subagents.store.sqlite.connection import Connection
from subagents.store.sqlite.rows import RUNNING

_OUTAGES = Decoder(list[Outage])


def recover(db: Connection, write: Recover) -> Recovered:
    now = write.now
    last_seen, stored = db.execute("SELECT last_seen, outages FROM host").fetchone()
    away = max(0, now - last_seen) if isinstance(last_seen, float) else 0
    # The time that the host was away counts toward no run's timeout, and no run's wait.
    outages = (stored and db.decode(_OUTAGES, stored, "the list of outages")) or []
    outages = [replace(outage, since=outage.since + away) for outage in outages]
    save_outages(db, SaveOutages(tuple(outages)))
    index, column = ("runs_queued", "lane") if outages else ("runs_delayed", "delayed")
    db.execute(
        f"UPDATE runs INDEXED BY {index} SET queued_at = min(queued_at + ?, ?) "
        f"WHERE {column} IS NOT NULL",
        (away, now),
    )

    caught = db.execute(
        "UPDATE runs INDEXED BY runs_running SET crashes = crashes + 1, after_restart = 1 "
        f"WHERE {RUNNING} RETURNING number, crashes"
    ).fetchall()
    for number, crashes in caught:
        queue.enqueue(db, number, crashes, now)
    if away > write.longest_absence:
        # A run that has asked something is exempt: its answer may have taken days to come.
        db.execute(
            "UPDATE runs SET abandoned = 1 WHERE lane IS NOT NULL AND NOT EXISTS "
            "(SELECT 1 FROM questions WHERE session = runs.session AND run = runs.number)"
        )
    mark_seen(db, MarkSeen(now))

    last_number = db.execute(
        "SELECT max((SELECT ifnull(max(number), 0) FROM runs), "
        "(SELECT ifnull(max(number), 0) FROM steers))"
    ).fetchone()[0]
    lanes = db.execute(
        "SELECT requester, lane, count(*), min(position) AS first FROM runs INDEXED BY runs_queued "
        "WHERE lane IS NOT NULL GROUP BY requester, lane ORDER BY first"
    ).fetchall()
    return Recovered(
        last_number,
        {Lane(requester, name): count for requester, name, count, _ in lanes},
        dict(db.execute("SELECT requester, runs FROM parked_counts")),
        dict(db.execute("SELECT requester, usd FROM spend WHERE day = ?", (day_of(now),))),
        [row[0] for row in db.execute("SELECT name FROM models_that_answered")],
        outages,
        questions.next_expiry(db),
    )


def save_outages(db: Connection, write: SaveOutages) -> None:
    db.execute("UPDATE host SET outages = ?", (encode(write.outages),))


def mark_seen(db: Connection, write: MarkSeen) -> None:
    db.execute("UPDATE host SET last_seen = ?", (write.now,))
