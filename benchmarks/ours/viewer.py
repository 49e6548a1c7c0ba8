"""Asks a server for what an open dashboard does: the table of runs, and one run's live text.

It is a process of its own, as a browser would be. It prints a line once the table is open, and
how many pieces of text it saw when the run has ended.
"""

import json
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any
from urllib.request import Request, urlopen


def _follow(url: str, token: str, path: str) -> Iterator[Any]:
    with urlopen(Request(url + path, headers={"authorization": f"Bearer {token}"})) as response:
        yield from (json.loads(line[5:]) for line in response if line.startswith(b"data:"))


def main(url: str, token: str) -> None:
    table = _follow(url, token, "/runs?follow=true&recentMinutes=1440&limit=5000")
    earlier = {run["run_id"] for run in next(table)["runs"]}
    os.write(1, b"open\n")
    ids = (run["run_id"] for update in table for run in update["runs"])
    watched = next(run_id for run_id in ids if run_id not in earlier)
    threading.Thread(target=lambda: sum(1 for _ in table), daemon=True).start()
    events = _follow(url, token, f"/runs/{watched}/transcript?follow=true")
    os.write(1, b"%d\n" % sum("whole" in event for event in events))
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
