"""A service that takes jobs as JSON lines on stdin, fans each out, and reports every result.

    python job_service.py CONFIG STATE_DIR REPORT_FILE

    {"job": "audit", "parts": ["Review api.py", "Review store.py"]}
    {"job": "audit", "part": 1, "steer": "Look at the migrations too"}

Kill it at any moment, start it again, and send the same jobs or not: the report gets each
part's result once. It ends when its input has ended and the work is done.
"""

import json
import os
import sys
from pathlib import Path

import trio

from subagents import Announce, Refused, Supervisor, open_supervisor


class Report:
    """The sink. Delivery is at least once, so it drops the repeats by id."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("a+", encoding="utf-8")
        self.file.seek(0)
        self.reported = {json.loads(line)["id"] for line in self.file}

    async def add(self, announce: Announce) -> None:
        if announce.id not in self.reported:
            row = {"id": announce.id, "part": announce.label, "status": announce.status}
            print(json.dumps(row | {"result": announce.result}), file=self.file, flush=True)
            self.reported.add(announce.id)
        await trio.to_thread.run_sync(os.fsync, self.file)


async def handle(supervisor: Supervisor, order: dict) -> str:
    job = supervisor.requester(f"job:{order['job']}")
    if "steer" in order:
        run = await job.find(f"{order['job']}/{order['part']}")
        return "steered" if await run.steer(order["steer"], interrupt=True) else "too late"
    for number, task in enumerate(order["parts"]):
        name = f"{order['job']}/{number}"
        await job.spawn(task, label=name, idempotency_key=name)
    return "accepted"


async def main(config: str, state_dir: str, report_file: str) -> None:
    sink = Report(Path(report_file)).add
    async with open_supervisor(config, state_dir=state_dir, on_announce=sink) as supervisor:
        while line := await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True):
            try:
                print(await handle(supervisor, json.loads(line)), flush=True)
            except (Refused, ValueError, LookupError, TypeError) as error:
                print(f"refused: {error}", flush=True)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
