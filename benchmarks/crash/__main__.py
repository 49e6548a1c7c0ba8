"""Kills a busy host with SIGKILL at seeded moments. Exits with 1 if a guarantee was broken."""

import argparse
import json
import math
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import trio
from rich.console import Console
from rich.progress import Progress

from benchmarks.crash import host, records
from benchmarks.crash.ledger import Ledger
from benchmarks.crash.sabotage import SABOTAGES, tamper

# A life is measured in records and not in seconds, so a slow machine tests as much as a fast one.
_MOST_RECORDS = 3000
_SHARE_KILLED_WHILE_OPENING = 0.1
_SILENCE_SECONDS = 180

_decode = msgspec.json.Decoder(records.Record).decode


async def _run_host(life: host.Life, ledger: Ledger, kill_at: float, delay: float = 0) -> None:
    """Record all that the host says, and kill it `delay` seconds after `kill_at` records."""
    due = trio.Event()

    async def kill_when_due() -> None:
        await due.wait()
        await trio.sleep(delay)
        process.send_signal(signal.SIGKILL)

    async with trio.open_nursery() as nursery:
        process = await nursery.start(_start_host, life)
        nursery.start_soon(kill_when_due)
        count, unread = 0, b""
        async with process.stdout:
            while data := await _receive(process):
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    ledger.add(_decode(line))
                if (count := count + len(lines)) >= kill_at:
                    due.set()
        status = await process.wait()
        nursery.cancel_scope.cancel()
    if status != (-signal.SIGKILL if due.is_set() else 0):
        sys.exit(f"the host ended by itself in life {life.number}, with status {status}")


async def _start_host(life: host.Life, task_status: trio.TaskStatus[trio.Process]) -> None:
    await trio.run_process(
        [sys.executable, "-m", host.__name__],
        stdin=msgspec.json.encode(life),
        stdout=subprocess.PIPE,
        check=False,
        task_status=task_status,
    )


async def _receive(process: trio.Process) -> bytes:
    with trio.fail_after(_SILENCE_SECONDS):
        return await process.stdout.receive_some()


async def _torment(options: argparse.Namespace, state_dir: Path, ledger: Ledger) -> int:
    """Returns how many kills it took."""
    dice, kills = random.Random(options.seed), 0

    def life(audit: dict[str, str] | None = None) -> host.Life:
        accepted = (ledger.of_groups.groups, ledger.of_groups.dependents) if audit else ()
        return host.Life(str(state_dir), kills, options.seed, options.sabotage, audit, *accepted)

    with Progress(console=Console(stderr=True), transient=True, disable=options.json) as progress:
        bar = progress.add_task("Killing the host", total=options.kills)
        while kills < options.kills or len(ledger.accepted) < options.runs:
            early = dice.random() < _SHARE_KILLED_WHILE_OPENING
            kill_at = 1 if early else dice.randint(1, _MOST_RECORDS)
            await _run_host(life(), ledger, kill_at, dice.uniform(0, 0.04))
            kills += 1
            if options.sabotage:
                tamper(state_dir, options.sabotage)
            progress.advance(bar)
        await _run_host(life(audit=ledger.accepted), ledger, math.inf)
    return kills


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.crash", description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="at least this many (200)")
    parser.add_argument("--runs", type=int, default=10_000, help="at least this many (10000)")
    parser.add_argument("--seed", type=int, default=0, help="for the kills and the load (0)")
    parser.add_argument("--sabotage", choices=SABOTAGES, help="break one guarantee on purpose")
    parser.add_argument("--json", action="store_true", help="print JSON, with every fault named")
    options = parser.parse_args()
    ledger, began = Ledger(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        kills = trio.run(_torment, options, Path(folder), ledger)
    faults = ledger.faults()
    activity = {"seconds": round(time.monotonic() - began), "kills": kills} | ledger.activity()
    if options.json:
        print(json.dumps({"seed": options.seed, "activity": activity, "faults": faults}, indent=2))
    else:
        for name, count in activity.items():
            print(f"{count:>8,}  {name}")
        print()
        for name, cases in faults.items():
            print(f"{len(cases):>8,}  {name}" + (f", such as {cases[0]}" if cases else ""))
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
