"""A host to freeze or kill: `python cluster_host.py FOLDER RAY_SETTINGS TASK...`."""

import json
import sys
from pathlib import Path

import trio

from tests.support.cluster_script import open_scripted


async def main(folder, ray, *tasks):
    async with open_scripted(Path(folder), json.loads(ray)) as supervisor:
        for task in tasks:
            await supervisor.requester().spawn(task, attachments=[{"name": "a", "content": "b"}])


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
