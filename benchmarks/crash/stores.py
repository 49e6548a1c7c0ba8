"""The two stores, as the harness handles them between one life of the host and the next."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from subagents.store.sqlite.connection import DATABASE_NAME


class Sqlite:
    def __init__(self, folder: Path) -> None:
        self.options = {"state_dir": str(folder)}
        self._path = folder / DATABASE_NAME

    def after_kill(self, script: str | None) -> None:
        """The script is in PostgreSQL's dialect, so the functions that it calls are added."""
        if not (script and self._path.exists()):
            return
        with closing(sqlite3.connect(self._path)) as database:
            database.create_function("convert_from", 2, bytes.decode)
            database.create_function("convert_to", 2, str.encode)
            database.create_function(
                "regexp_replace", 3, lambda text, old, new: re.sub(old, new, text, count=1)
            )
            if database.execute("PRAGMA user_version").fetchone()[0]:  # else it has no tables yet
                database.executescript(script)


class Postgres:
    def __init__(self, folder: Path, url: str) -> None:
        import psycopg

        self.options = {"state_dir": str(folder), "database": url, "standby": True}
        self.connection = psycopg.connect(url, autocommit=True)
        self.connection.execute("SET search_path = subagents_main")
        self._has_no_tables = psycopg.errors.UndefinedTable

    def after_kill(self, script: str | None) -> None:
        """The dead host's lease is ended, as it would be after ten seconds."""
        with suppress(self._has_no_tables):
            self.connection.execute("UPDATE lease SET expires_at = now()")
            if script:
                self.connection.execute(script)


@contextmanager
def open_store(folder: Path, on_postgres: bool) -> Iterator[Sqlite | Postgres]:
    if not on_postgres:
        yield Sqlite(folder)
        return
    from benchmarks.postgres import servers

    with servers.postgres() as server:
        store = Postgres(folder, server.url)
        with store.connection:
            yield store
