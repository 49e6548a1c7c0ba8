"""Runs that an earlier release left in the middle of a call, or waiting for a person, go on."""

import time

import pytest
import trio

from subagents import open_supervisor
from subagents.models import AssistantTurn, ToolResult, Usage
from subagents.testing import ScriptedModel
from tests.release.archives import EPOCH, clock_from, unpack
from tests.release.calls_host import TYPED, Thread, asking, config, task_of, tools, unsaved
from tests.support.host import assert_valid, said

TODAY = ("success", None, "today")
ENDINGS = {
    **dict.fromkeys(("in a call", "in an idempotent call", "in the hook"), TODAY),
    **dict.fromkeys(("limited", "steered"), TODAY),
    "typed": ("success", None, '{"total": 3}'),
    "ended": ("success", None, "ended by the release"),
    "threaded": ("success", None, "threaded by the release"),
}
ENDINGS_SINCE_0_2_0 = {
    **dict.fromkeys(("to approve", "to deny", "in an approved call", "summarised"), TODAY),
    **dict.fromkeys(("tenant runs", "tenant asks"), TODAY),
    "tenant ended": ("success", None, "tenant ended by the release"),
    "unsaved": ("failure", "interrupted", "Halfway."),
    "asking": ("success", None, "Blue."),
    "acp-works": ("success", None, "Resumed."),
    "acp-asks": ("success", None, "Made."),
    "acp-ended": ("success", None, "First."),
}


def reply(request):
    text = '{"total": 3}' if task_of(request) == "typed" else "today"
    return AssistantTurn(text, usage=Usage(1, 1), cost=1)


class Host:
    """Today's host, which records what its model, its tools and its hook are asked."""

    def __init__(self):
        self.model, self.thread = ScriptedModel(reply), Thread()
        self.calls, self.hooked, self.heard = [], [], []

    async def act(self, name, order):
        self.calls.append((name, order))
        return f"{order} today"

    async def approve(self, request):
        self.hooked.append(request.arguments.get("order"))
        return True

    def open(self, root, store):
        return open_supervisor(
            config(root),
            models=dict.fromkeys(("test/up", "test/small", "test/limited"), self.model),
            tools=tools(self.act),
            runtimes={"unsaved": unsaved, "asking": asking},
            approve=self.approve,
            on_announce=self.heard.append,
            channels={"chat": self.thread},
            **store,
        )

    def announced(self, tenant=None):
        results = [each for each in self.heard if not each.question]
        return sorted(each.label for each in results if each.tenant == tenant)

    def request_of(self, task):
        (request,) = [each for each in self.model.requests if task_of(each) == task]
        assert_valid(request.messages)
        return request

    def results_of(self, task):
        messages = self.request_of(task).messages
        return [message.text for message in messages if isinstance(message, ToolResult)]


async def endings_of(supervisor):
    endings = {}
    for info in await supervisor.runs():
        outcome = await (await supervisor.get_run(info.run_id)).wait()
        endings[info.label] = outcome.status, outcome.reason, outcome.result
    return endings


async def check_what_both_releases_left(host, supervisor):
    me = supervisor.requester()
    done, cut_short = host.results_of("in a call")
    assert done == "done by the release" and "unknown" in cut_short
    assert host.results_of("in an idempotent call") == ["stuck today"]
    assert "an unread steer" in said(host.request_of("steered"))[-1]

    typed = await me.spawn("typed", label="typed", **TYPED)
    assert (await typed.wait()).output == {"total": 3}
    assert "a note" in said(host.request_of("typed"))[0]

    answering = await supervisor.thread_message({"channel": "chat", "thread": "T1"}, "again")
    await answering.wait()
    assert said(host.request_of("threaded")) == ["threaded", "again"]


@pytest.fixture(autouse=True)
def ten_minutes_later(monkeypatch):
    monkeypatch.setattr(time, "time", clock_from(EPOCH + 600))


async def test_what_0_1_0_left(tmp_path, request, caplog):
    host = Host()
    with trio.fail_after(120):
        async with host.open(tmp_path, unpack("calls-0.1.0-sqlite", tmp_path, request)) as today:
            assert await endings_of(today) == ENDINGS
            await check_what_both_releases_left(host, today)
    assert host.announced() == sorted(ENDINGS.keys() - {"threaded"})
    assert host.calls == [("pack", "stuck")]
    # That release stored nothing to tell a call in the hook from one that had started.
    assert "unknown" in host.results_of("in the hook")[0]
    assert host.thread.posted == [("T1", "today")]
    assert not caplog.records


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def store(request, tmp_path):
    return unpack(f"calls-0.2.0-{request.param}", tmp_path, request)


async def test_what_0_2_0_left(store, tmp_path, caplog):
    host = Host()
    with trio.fail_after(120):
        async with host.open(tmp_path, store) as today:
            me, acme = today.requester(), today.requester("chat", tenant="acme")
            labels = {run.run_id: run.label for run in await today.runs()}
            asked = {labels[each.run_id]: each for each in await me.questions()}
            assert asked.keys() == {"to approve", "to deny", "asking", "acp-asks"}
            assert asked["to approve"].arguments == {"order": "approved"}
            (tenants,) = await acme.questions()
            assert await acme.approve(tenants.id)
            assert await me.approve(asked["to approve"].id)
            assert await me.approve(asked["acp-asks"].id)
            assert await me.deny(asked["to deny"].id, "not today")
            assert await me.answer(asked["asking"].id, "Blue.")
            assert await endings_of(today) == ENDINGS | ENDINGS_SINCE_0_2_0
            assert not await today.questions()

            await check_what_both_releases_left(host, today)
            again = await (await me.find("acp-ended")).send("again")
            assert (await again.wait()).result == "Second."
            repeated = await acme.spawn(
                "tenant ended", label="tenant ended", idempotency_key="tenant ended"
            )
            assert labels[repeated.run_id] == "tenant ended"
            assert sum(day.cost for day in await today.usage(tenant="acme")) == 3

    tenants_runs = ["tenant asks", "tenant ended", "tenant runs"]
    assert host.announced("acme") == tenants_runs
    others = {*labels.values()} - {"threaded", *tenants_runs}
    assert host.announced() == sorted([*others, "acp-ended"])  # which answered twice
    assert host.results_of("in the hook") == ["hooked today"] and "hooked" in host.hooked
    assert sorted(host.calls) == [
        *(("charge", "hooked"), ("pack", "stuck"), ("refund", "approved"), ("refund", "tenant's"))
    ]
    assert "not today" in host.results_of("to deny")[0]
    assert "unknown" in host.results_of("in an approved call")[0]
    assert any("THE SUMMARY" in message.text for message in host.request_of("summarised").messages)
    assert (tmp_path / "work/acp-asks/ran").read_text() == "make;"
    assert host.thread.posted == [("T1", "today")]
    assert not caplog.records
