"""Kills a busy host with SIGKILL at seeded moments. Exits with 1 if a guarantee was broken."""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from benchmarks.crash.audit import Audit
from benchmarks.crash.host import Life
from benchmarks.crash.ledger import Ledger
from benchmarks.crash.lives import run_host
from benchmarks.crash.sabotage import SABOTAGES
from benchmarks.crash.stores import open_store

# A life is measured in records and not in seconds, so a slow machine tests as much as a fast one.
_MOST_RECORDS = 1200
_SHARE_KILLED_WHILE_OPENING = 0.1
# A sabotage can leave runs that never end, and the last life has to give up on those.
_PATIENCE_WITH_SABOTAGE = 5
_EVERY_SABOTAGE = "each"


def _torment(options: argparse.Namespace, sabotage: str | None) -> Ledger:
    ledger, dice = Ledger(), random.Random(options.seed)
    is_quiet = options.json or not sys.stderr.isatty()

    def life(number: int, audit: Audit | None = None) -> Life:
        return Life(
            number=number,
            seed=options.seed,
            workspace=workspace,
            store=store.options,
            latest_groups=ledger.of_groups.latest_serials,
            sabotage=sabotage,
            audit=audit,
        )

    with (
        tempfile.TemporaryDirectory() as state_dir,
        tempfile.TemporaryDirectory() as workspace,
        open_store(Path(state_dir), options.postgres) as store,
        Progress(console=Console(stderr=True), transient=True, disable=is_quiet) as progress,
    ):
        bar = progress.add_task("Killing the host", total=options.kills)
        for number in range(options.kills):
            early = dice.random() < _SHARE_KILLED_WHILE_OPENING
            kill_at = 1 if early else dice.randint(1, _MOST_RECORDS)
            run_host(life(number), ledger, kill_at, dice.uniform(0, 0.04))
            store.after_kill(sabotage and SABOTAGES[sabotage].script)
            progress.advance(bar)
        audit = ledger.audit()
        if sabotage:
            audit.patience = _PATIENCE_WITH_SABOTAGE
        run_host(life(options.kills, audit), ledger)
    return ledger


def _try_each_sabotage(options: argparse.Namespace) -> int:
    fired = {}
    for name, sabotage in SABOTAGES.items():
        fired[name] = len(_torment(options, name).faults()[sabotage.counter])
        if not options.json:
            print(f"{fired[name]:>8,}  {sabotage.counter}, with {name}", flush=True)
    if options.json:
        print(json.dumps({"seed": options.seed, "fired": fired}, indent=2))
    return int(not all(fired.values()))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.crash", description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="how many (200)")
    parser.add_argument("--seed", type=int, default=0, help="for the kills and the load (0)")
    parser.add_argument("--postgres", action="store_true", help="start a PostgreSQL, and use that")
    parser.add_argument(
        "--sabotage",
        choices=[*SABOTAGES, _EVERY_SABOTAGE],
        metavar="NAME",
        help="break a guarantee on purpose: %(choices)s. The last tries them all in turn, and "
        "exits with 1 if a counter stayed at 0",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every fault named")
    options, began = parser.parse_args(), time.monotonic()
    if options.sabotage == _EVERY_SABOTAGE:
        return _try_each_sabotage(options)
    ledger = _torment(options, options.sabotage)
    faults = ledger.faults()
    activity = {
        "seconds": round(time.monotonic() - began),
        "kills": ledger.kills,
    } | ledger.activity()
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
