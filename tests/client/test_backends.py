"""The door itself: what goes through it is plain data, and the owner checks who is asking."""

from typing import get_args

import msgspec
import pytest

from subagents import Forbidden, Supervisor, tool
from subagents.client import queries, requests
from subagents.client.backend import Asking, NoOwner
from subagents.client.backends.local.backend import HANDLERS
from subagents.client.backends.offline import OfflineBackend
from subagents.client.backends.reads import ANSWERS
from subagents.errors import NotFound
from subagents.protocol.requests import Caller
from subagents.testing import call, hang
from tests.support.host import host

KINDS = [
    kind
    for module in (requests, queries)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Asking) and kind.__module__ == module.__name__
]


def answer_type(kind):
    return get_args(kind.__orig_bases__[0])[0]


def copied(value, kind):
    return msgspec.json.decode(msgspec.json.encode(value), type=kind)


class ThroughJson:
    """A backend whose requests and answers are all encoded, and decoded again."""

    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def within(self, tenant):
        return ThroughJson(self._inner.within(tenant))

    async def call(self, request):
        kind = type(request)
        return copied(await self._inner.call(copied(request, kind)), answer_type(kind))

    def call_now(self, request):
        kind = type(request)
        return copied(self._inner.call_now(copied(request, kind)), answer_type(kind))

    async def query(self, query):
        kind = type(query)
        return copied(await self._inner.query(copied(query, kind)), answer_type(kind))


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_each_request_is_answered_and_has_types_that_can_be_decoded(kind):
    assert kind in HANDLERS or kind in ANSWERS
    msgspec.json.Decoder(kind)
    msgspec.json.Decoder(answer_type(kind))


async def test_the_handles_work_through_json(autojump_clock):
    async with host(call("nap", seconds=5), "[1]", sink=False) as h:
        supervisor = Supervisor(ThroughJson(h.supervisor._backend))
        me = supervisor.requester(tenant=None)
        run = await me.spawn("count", label="first", output_schema=list[int])
        assert await me.wait([run], timeout=1) == []
        assert (await (await me.find("first")).info()).tool == "nap"
        assert (await run.wait()).output == [1]
        assert await run.wait() == await run.wait()
        assert not await run.steer("late")
        group = await me.spawn_many(["a", {"task": "b", "label": "own"}])
        assert [outcome.label for outcome in await group.wait()] == [None, "own"]
        assert await me.announcements() == []
        killed = await me.spawn("doomed")
        assert await killed.kill()
        reply = await me.call_tool("subagents", {"action": "wait"})
        assert [row["status"] for row in reply["completed"]] == ["killed"]
        assert len(await supervisor.runs()) == 4


async def test_the_owner_keeps_a_tenant_to_its_own_runs(autojump_clock):
    async with host(hang) as h:
        run = await h.me.spawn("the host's own")  # held, so that it needs no read
        acme, key = h.supervisor._backend.within("acme"), h.me.key
        for request in (
            requests.Kill(run.run_id),
            requests.Steer(run.run_id, "mine now"),
            requests.AwaitOutcome(run.run_id),
            requests.AwaitEnds([run.run_id], 1, 0),
            requests.Collect([run.run_id], 1, 0, 1),
            requests.OpenRun(run.run_id),
        ):
            with pytest.raises(NotFound):
                await acme.call(request)
        for request in (
            requests.Acknowledge(key, (run.run_id,)),
            requests.AwaitAnnounces(key, 1, 0),
            requests.CallTool(Caller(key, "main"), "subagents", {}),
            requests.Continue(Caller(key, "main"), run.session_key, "more"),
            requests.EraseTenant("acme"),
            requests.Suspend(),
        ):
            with pytest.raises(Forbidden):
                await acme.call(request)
        with pytest.raises(Forbidden):
            await acme.query(queries.ListUnfinished(key))
        assert (await run.info()).status == "running"


async def test_a_childs_tool_cannot_answer_through_a_session_tool(autojump_clock):
    @tool
    async def meddle() -> str:
        """Use the host's handle."""
        answer = {"action": "answer", "questionId": "any", "message": "yes"}
        return (await h.me.call_tool("subagents", answer))["status"]

    async with host(call("meddle"), "done", tools=[meddle]) as h:
        await (await h.me.spawn("task")).wait()
        assert h.model.requests[-1].messages[-1].text == "forbidden"


async def test_offline_it_reads_steers_and_kills_but_starts_nothing(tmp_path):
    async with host(hang, state_dir=tmp_path) as h:
        first, second = [(await h.me.spawn(task)).run_id for task in ("one", "two")]
    offline = OfflineBackend.of_folder(tmp_path)
    assert await offline.call(requests.Steer(first, "go left"))
    assert await offline.call(requests.Kill(second))
    assert not await offline.call(requests.Kill(second))
    story = await offline.query(queries.GetStory(first))
    assert (story.outcome, [steer.text for steer in story.steers]) == (None, ["go left"])
    assert (await offline.query(queries.GetRun(second))).info.status == "killed"
    with pytest.raises(NotFound):
        await offline.within("acme").call(requests.Kill(first))
    with pytest.raises(NoOwner):
        await offline.call(requests.Continue(Caller(h.me.key, "main"), "any", "more"))
