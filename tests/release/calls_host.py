"""A host on either earlier release, which crashes with its runs in the middle of calls.

`make.py` runs it. It uses the real clock, as its ACP agents are processes.
"""

import inspect
import json
import os
import sys
import time
from pathlib import Path

import trio

from subagents import Attachment, open_supervisor, tool
from subagents.models import AssistantTurn, Failure, ModelError, Usage
from subagents.testing import ScriptedModel, call, hang
from tests.release.archives import EPOCH, clock_from

AGENT = Path(__file__).parents[1] / "support/acp_agent.py"
# What each ACP agent does at its first prompt, and at any later one.
ACP_PROMPTS = {
    "acp-works": [[["say", "Halfway."], ["begin", "c"], ["until cancel"]], [["say", "Resumed."]]],
    "acp-asks": [[["ask", "c", "execute", "make"], ["say", "Made."]]],
    "acp-ended": [[["say", "First."]], [["say", "Second."]]],
}
TYPED = {
    "output_schema": {"type": "object", "required": ["total"]},
    "attachments": [Attachment("note.txt", "a note")],
    "idempotency_key": "typed",
}
# Each task's first calls. The tools never return from a call for "stuck".
CALLS = {
    "in a call": [call("charge", order="done"), call("charge", order="stuck")],
    "in an idempotent call": [call("pack", order="stuck")],
    "in the hook": [call("charge", order="hooked")],
    "to approve": [call("refund", order="approved")],
    "to deny": [call("refund", order="denied")],
    "in an approved call": [call("refund", order="stuck")],
    "tenant asks": [call("refund", order="tenant's")],
}


class Thread:
    def __init__(self):
        self.posted = []

    async def post(self, announce, text):
        self.posted.append((announce.route.get("thread"), text))

    async def open_thread(self, route, name):
        return {**route, "thread": "T1"}


def config(root):
    limits = {"maxConcurrent": 50, "maxChildrenPerAgent": 50, "model": "test/up"}
    models = {"test/small": {"contextWindow": 8000}}
    defaults = {"workspace": str(root / "work"), "subagents": limits, "models": models}
    agents = {
        name: {"command": sys.executable, "args": ["-IS", str(AGENT), json.dumps({"prompts": p})]}
        for name, p in ACP_PROMPTS.items()
    }
    return {"agents": {"defaults": defaults}, "acp": {"enabled": True, "agents": agents}}


def tools(act, can_ask=True):
    """Each passes its name and its order to `act`."""

    async def charge(order: str) -> str:
        """Charge a card."""
        return await act("charge", order)

    async def pack(order: str) -> str:
        """Pack a parcel."""
        return await act("pack", order)

    async def refund(order: str) -> str:
        """Refund an order."""
        return await act("refund", order)

    return [charge, tool(pack, idempotent=True), *([tool(refund, ask=True)] if can_ask else [])]


def task_of(request):
    return request.messages[0].text.partition("\n")[0]


async def unsaved(job):
    job.say("Halfway.")
    await trio.sleep_forever()


async def asking(job):
    await job.save("saved")
    return await job.ask("Which colour?")


async def act(name, order):
    if order == "stuck":
        await trio.sleep_forever()
    return "word " * 1000 if order.startswith("page") else f"{order} by the release"


async def approve(request):
    return await trio.sleep_forever() if "hooked" in str(request.arguments) else True


def replier():
    summaries, pages = [], iter(range(100))

    async def reply(request):
        task = task_of(request)
        if request.model == "test/limited":
            return ModelError("HTTP 429", Failure.RATE_LIMIT, retry_after=300)
        if task == "summarised" and "summary" in request.messages[-1].text.lower():
            summaries.append(request)
            return "THE SUMMARY"
        if task == "summarised" and not summaries:
            return call("pack", order=f"page {next(pages)}")
        if task.endswith("ended") or task == "threaded":
            return AssistantTurn(f"{task} by the release", usage=Usage(1, 1), cost=1)
        return CALLS.get(task) or await hang(request)

    return reply


async def spawn_what_0_2_0_added(supervisor, root):
    me, acme = supervisor.requester(), supervisor.requester("chat", tenant="acme")
    for task in ("to approve", "to deny", "in an approved call"):
        await me.spawn(task, label=task)
    await me.spawn("summarised", label="summarised", model="test/small")
    for name in ("unsaved", "asking"):
        await me.spawn(name, label=name, runtime=name)
    for name in ACP_PROMPTS:
        (root / "work" / name).mkdir()
        await me.spawn(name, label=name, runtime="acp", agent_id=name, cwd=name)
    for task in ("tenant runs", "tenant asks", "tenant ended"):
        await acme.spawn(task, label=task, idempotency_key=task)
    await trio.sleep(3)
    (stuck,) = [each for each in await me.questions() if "stuck" in each.text]
    assert await me.approve(stuck.id)


async def live(root, database):
    (root / "work").mkdir()
    is_0_2_0 = "runtimes" in inspect.signature(open_supervisor).parameters
    added = {
        "database": database or None,
        "runtimes": {"unsaved": unsaved, "asking": asking},
        "credentials": lambda tenant, provider: None,
    }
    async with open_supervisor(
        config(root),
        state_dir=root / "state",
        models=dict.fromkeys(("test/up", "test/small", "test/limited"), ScriptedModel(replier())),
        tools=tools(act, can_ask=is_0_2_0),
        approve=approve,
        channels={"chat": Thread()},
        **added if is_0_2_0 else {},
    ) as supervisor:
        me = supervisor.requester()
        for task in ("in a call", "in an idempotent call", "in the hook", "ended"):
            await me.spawn(task, label=task)
        await me.spawn("typed", label="typed", **TYPED)
        await me.spawn("limited", label="limited", model="test/limited")
        chat = supervisor.requester(route={"channel": "chat"})
        await chat.spawn("threaded", label="threaded", thread=True)
        steered = await me.spawn("steered", label="steered")
        if is_0_2_0:
            await spawn_what_0_2_0_added(supervisor, root)
        await trio.sleep(1)
        assert await steered.steer("an unread steer")
        await trio.sleep(2)
        os._exit(0)


if __name__ == "__main__":
    time.time = clock_from(EPOCH)
    trio.run(live, Path(sys.argv[1]), sys.argv[2])
