"""Writes state/: what release 0.1.0 leaves when `subagents delegate` is killed halfway.

python -m tests.release.make CHECKOUT_OF_THE_RELEASE
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
from contextlib import closing
from pathlib import Path

from tests.support.provider import Provider, Reply

STATE = Path(__file__).absolute().with_name("state")
EPOCH = 1_800_000_000
COMMAND = f"""
import sys, time
real, shift = time.time, {EPOCH} - time.time()
time.time = lambda: real() + shift
from subagents.cli import main
main(sys.argv[1:])
"""


def spawn(name, **options):
    return "sessions_spawn", {"task": name, "label": name, **options}


def wait(*labels):
    return "subagents", {"action": "wait", "runIds": labels, "timeoutSeconds": 600}


# Each step of the lead, by how many results it has had.
LEAD = {
    0: [spawn("idle", mode="session"), spawn("ended"), wait("idle", "ended")],
    3: [spawn("unannounced"), spawn("live"), spawn("queued")],
    6: [wait("live", "queued")],
}


def fill(release, folder):
    halfway = threading.Event()

    def respond(request):
        task = request.prompts[0]
        if "sessions_spawn" in request.tools:
            return Reply(calls=LEAD[len(request.results)])
        if task != "live":
            return task.upper()
        if not request.results:
            return Reply("Halfway.", calls=[("read", {"path": "no such file"})])
        halfway.set()
        return Reply("never finished", end="stall")

    with Provider(respond) as provider:
        (folder / "config.json").write_text(json.dumps(provider.config(maxConcurrent=1)))
        options = ["--config", folder / "config.json", "--state-dir", folder / "state"]
        command = [sys.executable, "-B", "-c", COMMAND, "delegate", "The goal", *options]
        environment = os.environ | {"PYTHONPATH": str(release / "runtime")}
        with subprocess.Popen(command, cwd="/", env=environment) as lead:  # the folder is stored
            try:
                assert halfway.wait(60)
                threading.Event().wait(3)  # for the lead to begin its wait
            finally:
                lead.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(sys.argv[1]).absolute(), Path(folder))
        left = Path(folder, "state")
        with closing(sqlite3.connect(left / "subagents.db")) as database:
            database.execute("PRAGMA wal_checkpoint")
        STATE.mkdir(exist_ok=True)
        for name in ("subagents.db", "command.json", "lead.jsonl"):
            shutil.copyfile(left / name, STATE / name)
