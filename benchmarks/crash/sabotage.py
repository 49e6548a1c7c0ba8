"""Ways to break each guarantee from outside, to show that the ledger notices."""

import sqlite3
from contextlib import closing
from pathlib import Path

from subagents.store.sqlite.connection import DATABASE_NAME

# These change how the host is set up: the tool with an effect is said to be safe to run again, the
# tool that needs an approval is said not to, and runs may not wait for a model.
MISLABEL, NEVER_ASK, NEVER_WAIT = "repeat-calls", "never-ask", "never-wait"

_UNFINISHED = "(SELECT number FROM runs WHERE ended_at IS NULL)"
_ROLE = "json_extract(CAST(entry AS TEXT), '$.role')"
_NEWEST_DELIVERED = """(
    SELECT max(number) FROM runs WHERE state = 'success' AND id NOT IN (SELECT id FROM outbox)
)"""

# Each is done to the dead host's database, after every kill.
_SCRIPTS = {
    "lose-runs": f"""
        DELETE FROM steps WHERE run IN {_UNFINISHED};
        DELETE FROM steers;
        DELETE FROM runs WHERE ended_at IS NULL
    """,
    "end-twice": f"""
        DELETE FROM steps
        WHERE number = (SELECT max(number) FROM steps WHERE run = {_NEWEST_DELIVERED});
        UPDATE runs SET state = 'queued', ended_at = NULL, outcome = NULL, result = NULL,
            lane = '', position = number
        WHERE number = {_NEWEST_DELIVERED}
    """,
    "drop-announces": "DELETE FROM outbox",
    "misroute": """
        UPDATE runs
        SET spec = CAST(json_set(CAST(spec AS TEXT), '$.route', '"elsewhere"') AS BLOB)
        WHERE ended_at IS NULL
    """,
    "drop-steers": "DELETE FROM steers",
    "drop-answers": f"""
        DELETE FROM steps WHERE run IN {_UNFINISHED} AND {_ROLE} = 'answer';
        DELETE FROM questions WHERE expires_at IS NULL
    """,
    "lose-members": """
        DELETE FROM runs WHERE group_number IS NOT NULL AND ended_at IS NOT NULL
        AND group_number IN (SELECT number FROM groups WHERE unfinished > 0)
    """,
    "silence-groups": """
        UPDATE runs SET spec = CAST(json_set(CAST(spec AS TEXT), '$.announce', 'never') AS BLOB)
        WHERE parked = 3
    """,
    "start-early": "UPDATE runs SET parked = NULL, lane = '', position = 0 WHERE parked = 2",
    "strand-dependents": "DELETE FROM dependencies",
    "forget-starts": f"DELETE FROM steps WHERE run IN {_UNFINISHED} AND {_ROLE} = 'started'",
}

SABOTAGES = (*_SCRIPTS, MISLABEL, NEVER_ASK, NEVER_WAIT)


def tamper(state_dir: Path, sabotage: str) -> None:
    path = state_dir / DATABASE_NAME
    if sabotage in _SCRIPTS and path.exists():
        with closing(sqlite3.connect(path)) as database:
            if database.execute("PRAGMA user_version").fetchone()[0]:  # else it has no tables yet
                database.executescript(_SCRIPTS[sabotage])
