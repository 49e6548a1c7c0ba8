"""The archives in stores/, each of which holds what an earlier release left when it was killed.

An archive has the folder that the release worked in, its name and, for PostgreSQL, a dump.
"""

import shutil
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

STORES = Path(__file__).absolute().with_name("stores")
EPOCH = 1_800_000_000  # what the releases took the time to be


def git(repo, *words):
    return subprocess.check_output(["git", "-C", repo, *words], text=True).strip()


def make_repo(repo):
    repo.mkdir()
    git(repo, "init", "-q", "--template=", "-b", "main")
    git(repo, "config", "user.name", "A user")
    git(repo, "config", "user.email", "user@example.invalid")
    (repo / "app.py").write_text("old\n")
    git(repo, "add", ".")
    git(repo, "commit", "-qm", "First")


def clock_from(start):
    """A stand-in for `time.time`, by which it is now `start`."""
    real, shift = time.time, start - time.time()
    return lambda: real() + shift


@contextmanager
def packing(name):
    """Gives a folder to fill, and a PostgreSQL server if the name ends in `postgres`."""
    from benchmarks.postgres import servers

    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        if name.endswith("postgres"):
            with servers.postgres(fsync=False) as server:
                yield root, server
                options = ["--schema=subagents_main", "--inserts", "--no-owner", server.url]
                dump = subprocess.check_output([servers.find("pg_dump"), *options], text=True)
            statements = (line for line in dump.splitlines(True) if not line.startswith("\\"))
            (root / "dump.sql").write_text("".join(statements))
        else:
            yield root, None
            with closing(sqlite3.connect(root / "state/subagents.db")) as database:
                database.execute("PRAGMA wal_checkpoint")
        (root / "made-in").write_text(str(root))
        shutil.make_archive(str(STORES / name), "zip", root)


def unpack(name, root, request):
    """Move an archive's work to `root`, and give the options that open its store."""
    shutil.unpack_archive(STORES / f"{name}.zip", root)
    made_in = (root / "made-in").read_text()
    for link in (*root.glob("repo/.git/worktrees/*/gitdir"), *root.glob("state/*/*/.git")):
        link.write_text(link.read_text().replace(made_in, str(root)))
    if not name.endswith("postgres"):
        with closing(sqlite3.connect(root / "state/subagents.db")) as database, database:
            moved = "UPDATE runs SET spec = CAST(replace(spec, ?, ?) AS BLOB)"
            database.execute(moved, (made_in, str(root)))
        return {"state_dir": root / "state"}
    server, namespace = map(request.getfixturevalue, ("postgres", "namespace"))
    dump = (root / "dump.sql").read_text().replace(made_in.encode().hex(), bytes(root).hex())
    server.sql(dump.replace("subagents_main", f"subagents_{namespace}"))
    return {"state_dir": root / "state", "database": server.url, "namespace": namespace}


def flags_for(store):
    return [f"--{name.replace('_', '-')}={value}" for name, value in store.items()]
