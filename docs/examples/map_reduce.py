import sys
from pathlib import Path

import trio

from subagents import open_supervisor


async def main(config, tasks):
    async with open_supervisor(config, state_dir="state") as supervisor:
        me = supervisor.requester()
        group = await me.spawn_many(tasks, max_concurrent=4, idempotency_key="map")
        ranking = await me.spawn("Rank these results", after=[group], idempotency_key="reduce")
        print((await ranking.wait()).result)


trio.run(main, sys.argv[1], Path(sys.argv[2]).read_text(encoding="utf-8-sig").splitlines())
