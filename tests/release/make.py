"""Writes stores/, by running the earlier releases and killing them.

python -m tests.release.make CHECKOUT_OF_0.1.0 CHECKOUT_OF_0.2.0 [START_OF_A_NAME]
"""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

from tests.release.archives import EPOCH, make_repo, packing
from tests.support.provider import CHAT, MESSAGES, RESPONSES, Provider, Reply

ROOT = Path(__file__).absolute().parents[2]
COMMAND = f"""
import sys, time
from tests.release.archives import clock_from
time.time = clock_from({EPOCH})
from subagents.cli import main
main(sys.argv[1:])
"""
# The protocols differ in what they store of a model's reasoning.
API_OF = {"delegate-0.1.0": CHAT, "delegate-0.2.0": RESPONSES, "each-0.2.0": MESSAGES}


class Release:
    """An earlier release, at work in `root`."""

    def __init__(self, checkout, root, server):
        self.root, self.server = root, server
        self.database = server.url if server else ""
        self._environment = os.environ | {"PYTHONPATH": f"{checkout}/runtime:{ROOT}"}

    def start(self, *arguments):
        command = [sys.executable, "-B", *arguments]
        # A command stores its folder, which must exist wherever it is resumed.
        return subprocess.Popen(command, cwd="/", env=self._environment)

    def end_lease(self):
        if self.server:
            self.server.sql("UPDATE subagents_main.lease SET expires_at = '2000-01-01'")

    def run_host(self, module, *arguments):
        with self.start("-m", f"tests.release.{module}", self.root, *arguments) as host:
            assert host.wait(120) == 0
        self.end_lease()

    def kill_command(self, api, *arguments):
        """Kill it when the task `live` is halfway."""
        halfway = threading.Event()

        def respond(request):
            task = request.prompts[0]
            if "sessions_spawn" in request.tools:
                return Reply(calls=LEAD[len(request.results)], thinking="Hmm.")
            if task != "live":
                return task.upper()
            if not request.results:
                return Reply("Halfway.", [("read", {"path": "no such file"})], thinking="Hmm.")
            halfway.set()
            return Reply("never finished", end="stall")

        with Provider(respond) as provider:
            config = provider.config(api=api, maxConcurrent=1)
            (self.root / "config.json5").write_text(json.dumps(config))
            options = [f"--config={self.root}/config.json5", f"--state-dir={self.root}/state"]
            options += [f"--database={self.database}"] if self.server else []
            with self.start("-c", COMMAND, *arguments, *options) as command:
                try:
                    assert halfway.wait(60)
                    threading.Event().wait(3)  # for a lead to begin its wait
                finally:
                    command.kill()
        (self.root / "state/control.sock").unlink(missing_ok=True)  # an archive can't hold one
        self.end_lease()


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


def fill(name, release):
    api = API_OF.get(name.rpartition("-")[0])
    match name.partition("-")[0]:
        case "phases":
            make_repo(release.root / "repo")
            # A run that was running in two crashes is a suspect in the third life.
            for life in ("first", "again", "last"):
                release.run_host("phases_host", life, release.database)
        case "calls":
            release.run_host("calls_host", release.database)
        case "delegate":
            release.kill_command(api, "delegate", "The goal")
        case "each":
            lines = release.root / "lines.txt"
            lines.write_text("ended\nlive\nqueued\n")
            release.kill_command(api, "run", f"--each={lines}", "{line}", "--then=Rank them")


if __name__ == "__main__":
    checkouts = {"0.1.0": Path(sys.argv[1]).absolute(), "0.2.0": Path(sys.argv[2]).absolute()}
    names = ["calls-0.1.0-sqlite", "delegate-0.1.0-sqlite"] + [
        f"{work}-0.2.0-{database}"
        for work in ("phases", "calls", "delegate", "each")
        for database in ("sqlite", "postgres")
    ]
    for name in names:
        if name.startswith("".join(sys.argv[3:])):
            with packing(name) as (root, server):
                fill(name, Release(checkouts[name.split("-")[1]], root, server))
