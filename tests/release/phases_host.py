"""One life of a host on release 0.2.0, which ends in a crash. `make.py` runs it."""

import os
import sys
from pathlib import Path

import trio
import trio.testing

from subagents import Attachment, ToolContext, open_supervisor
from subagents.models import AssistantTurn, Failure, ModelError, Usage
from subagents.testing import ScriptedModel, call, hang
from tests.release.archives import EPOCH

LEAD_IDS = {
    "lead that left": "00000000-0000-4000-8000-000000000001",
    "lead at the crash": "00000000-0000-4000-8000-000000000002",
}


def config(root, slots=50):
    limits = {"maxConcurrent": slots, "maxChildrenPerAgent": 50, "model": "test/up"}
    prices = {f"test/{name}": {"cost": {"input": 1, "output": 1}} for name in ("up", "down")}
    defaults = {"workspace": str(root / "repo"), "subagents": limits, "models": prices}
    return {
        "agents": {"defaults": defaults},
        "tools": {"subagents": {"tools": {"alsoAllow": ["ask_parent"]}}},
    }


async def work(context: ToolContext) -> str:
    """Leave a file in a worktree."""
    if context.workspace.name != "repo":
        (context.workspace / "work.txt").write_text("work\n")
    return "worked"


async def count(job):
    if job.saved:
        return f"resumed from {job.saved}"
    for number in (1, 2, 3):
        await job.save(number)
    return await trio.sleep_forever()


async def reply(request):
    task, is_first = request.messages[0].text.partition("\n")[0], len(request.messages) == 1
    if task.startswith(("suspect", "culprit")):
        return await hang(request)
    if task.startswith("lead"):
        return call("agents_list") if is_first else await hang(request)
    if is_first:
        return AssistantTurn("Halfway.", (call("work"),), Usage(1, 1), cost=1)
    if task.startswith("asks"):
        return call("ask_parent", question="Which colour?")
    if request.model == "test/down":
        return ModelError("HTTP 503", Failure.UNAVAILABLE, transient=True)
    if task == "spends":
        await trio.sleep(1)
        return AssistantTurn("Spent.", usage=Usage(1, 1), cost=10)
    return await hang(request) if task.startswith("running") else f"{task} by the release"


async def last_life(supervisor, root, nursery):
    from subagents.lead.agent import Brief, open_lead

    me = supervisor.requester(route={"chat": 1})

    async def spawn(task, **options):
        return await me.spawn(task, label=task, **options)

    async def spawn_many(label, tasks, **options):
        return await me.spawn_many([{"task": t, "label": t} for t in tasks], label=label, **options)

    async def lead(goal):
        async with open_lead(supervisor, Brief(goal, model="test/up", id=LEAD_IDS[goal])) as opened:
            await opened.run()

    ended = await spawn("ended")
    await (await spawn("idle", mode="session")).wait()
    await ended.wait()
    await me.acknowledge(*await me.announcements())
    await spawn("unannounced")
    await spawn("running", attachments=[Attachment("note.txt", "a note")])
    await spawn("saves", runtime="count")
    await spawn("waits for a model", model="test/down")
    asks = await spawn("asks")
    await spawn("after", after=[ended, asks])
    await spawn_many("held", ["held member"], after=[asks])
    await spawn_many("open", ["ended member", "running member", "queued member"], max_concurrent=1)
    await spawn("running in a worktree", worktree=True)
    await spawn("closing", worktree=True)
    parked = await spawn("asks and is killed", worktree=True)
    killed = await spawn_many("killed", ["running and killed"], worktree=True)
    members = [{"task": t, "label": t} for t in ("spends", "running past the cap")]
    await me.spawn_many([members[0], members[1] | {"worktree": True}], label="spent", total_usd=5)
    with trio.move_on_after(10):
        await lead("lead that left")
    nursery.start_soon(lead, "lead at the crash")
    await parked.kill()
    nursery.start_soon(killed.kill)
    await trio.sleep(30)
    await supervisor.reload(config(root, slots=1))
    await spawn("queued")


async def live(root, life, database):
    model = ScriptedModel(reply)
    async with (
        open_supervisor(
            config(root),
            state_dir=root / "state",
            database=database or None,
            models={"test/up": model, "test/down": model},
            tools=[work],
            runtimes={"count": count},
        ) as supervisor,
        trio.open_nursery() as nursery,
    ):
        me = supervisor.requester(route={"chat": 1})
        if life == "first":
            for task in ("culprit 1", "culprit 2", "suspect"):  # the first two get the last trials
                await me.spawn(task, label=task)
            members = [{"task": f"suspect {n}", "label": f"suspect {n}"} for n in (1, 2)]
            await me.spawn_many(members, label="suspects")
        elif life == "last":
            await last_life(supervisor, root, nursery)
        await trio.sleep(1)
        os._exit(0)


async def never_close(*arguments):
    await trio.sleep_forever()


if __name__ == "__main__":
    from subagents import runloop
    from subagents.workplaces.worktrees import Worktrees

    runloop._VIRTUAL_EPOCH = EPOCH
    Worktrees.close = never_close  # the crash comes before Git's work
    clock = trio.testing.MockClock(autojump_threshold=0)
    trio.run(live, Path(sys.argv[1]), *sys.argv[2:], clock=clock)
