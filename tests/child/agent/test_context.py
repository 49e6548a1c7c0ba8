"""A long run's context, its kept results and its notices, with a scripted model."""

import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import trio

from subagents import events, open_supervisor, tool
from subagents.client.lead.agent import Brief, open_lead
from subagents.domain import context
from subagents.domain.prompt import asks_for_summary
from subagents.models import AssistantTurn, ToolResult, Usage
from subagents.testing import ScriptedModel, call, hang
from tests.support.host import crash_image, host, limits, said, settle

MODEL = "test/model"


def small_window(**subagents):
    models = {MODEL: {"contextWindow": 8000, "cost": {"input": 1e6, "output": 0}}}
    return {"agents": {"defaults": {"models": models, "subagents": subagents}}}


@tool
async def page(number: int) -> str:
    """Read a page."""
    return f"page {number} ".ljust(2000, ".")


def pages(count):
    return [call("page", number=number) for number in range(count)]


def summaries(model):
    return sum(asks_for_summary(request.messages) for request in model.requests)


async def test_a_script_keeps_its_place_and_a_summary_is_billed_but_is_no_turn(autojump_clock):
    async with host(*pages(30), "Done", config=small_window(), tools=[page]) as h:
        with h.supervisor.events() as feed:
            run = await h.me.spawn("task")
            seen = []
            async for event in feed:
                seen.append(event)
                if isinstance(event, events.StateChanged) and event.run.status == "success":
                    break
        outcome, history = await run.wait(), await h.supervisor.history(run.session_key)
    calls = 31 + summaries(h.model)
    assert (outcome.result, outcome.turns) == ("Done", 31)
    assert (outcome.usage, outcome.cost) == (Usage(10 * calls, 5 * calls), 10 * calls)
    assert [m.text.split()[1] for m in history if isinstance(m, ToolResult)] == [
        str(number) for number in range(30)
    ]
    assert sum(isinstance(e, events.Summarised) for e in seen) == summaries(h.model) >= 2
    assert "".join(e.text for e in seen if isinstance(e, events.TextDelta)) == "Done"


@pytest.mark.parametrize("damaged", ["steps", "progress"])
async def test_a_resume_sends_the_same_and_loads_from_the_last_summary(
    autojump_clock, tmp_path, damaged
):
    options = {"config": small_window(), "tools": [page]}
    async with host(*pages(30), call("stuck"), state_dir=tmp_path / "a", **options) as h:
        run = await h.me.spawn("task")
        await trio.sleep(1)
        image, before = crash_image(tmp_path / "a", tmp_path / "b"), h.model
    with closing(sqlite3.connect(image / "subagents.db")) as db, db:
        if damaged == "steps":
            db.execute("UPDATE steps SET entry = x'00' WHERE number < 10")
        else:
            db.execute("UPDATE runs SET progress = x'00'")
    async with host(*pages(31), "Done", state_dir=image, **options) as h:
        outcome = await (await h.supervisor.get_run(run.run_id)).wait()
    sent = before.requests[-1].messages
    assert h.model.requests[0].messages[: len(sent)] == sent
    calls = 32 + summaries(before) + summaries(h.model)
    assert (outcome.result, outcome.turns, outcome.usage.input) == ("Done", 32, 10 * calls)


async def test_steers_stay_word_for_word_until_they_fill_half_the_window(autojump_clock):
    async with host(*pages(40), "Done", config=small_window(), tools=[page], latency=1) as h:
        run = await h.me.spawn("task")
        steers = [f"steer {number} ".ljust(1500, "!") for number in range(12)]
        for steer in steers:
            await run.steer(steer)
            await trio.sleep(2)
        outcome = await run.wait()
    last = said(h.model.requests[-1])
    held = [steer for steer in steers if steer in last]
    assert (outcome.result, last[0]) == ("Done", "task")
    assert 3 <= len(held) < 12
    assert held == steers[-len(held) :]
    asked = str([said(r) for r in h.model.requests if asks_for_summary(r.messages)])
    assert all(steer in asked for steer in steers if steer not in held)
    assert any("no longer fit word for word" in note for note in outcome.notes)


async def test_a_huge_task_does_not_push_out_a_short_steer(autojump_clock):
    async with host(*pages(20), "Done", config=small_window(), tools=[page], latency=1) as h:
        run = await h.me.spawn("task " * 3600)
        await run.steer("Use metric units.")
        outcome = await run.wait()
    assert outcome.result == "Done" and summaries(h.model)
    assert "Use metric units." in said(h.model.requests[-1])


async def test_an_answer_stays_word_for_word(autojump_clock):
    config = small_window() | {"tools": {"subagents": {"tools": {"alsoAllow": ["ask_parent"]}}}}
    script = call("ask_parent", question="Which colour?"), *pages(30), "Done"
    async with host(*script, config=config, tools=[page]) as h:
        run = await h.me.spawn("task")
        await settle()
        (question,) = await h.me.questions()
        await h.me.answer(question.id, "Deep teal")
        await run.wait()
    assert summaries(h.model) >= 2
    assert any("colour?" in text and "Deep teal" in text for text in said(h.model.requests[-1]))
    assert "Nobody can answer" not in h.model.requests[0].system


async def test_a_session_of_many_runs_is_summarised(autojump_clock):
    async with host("reply ".ljust(1500, "."), config=small_window()) as h:
        run = await h.me.spawn("first", mode="session")
        for number in range(40):
            await run.wait()
            run = await run.send(f"message {number} ".ljust(500, "."))
        assert (await run.wait()).turns == 1
    last = h.model.requests[-1]
    assert (said(last)[0], said(last)[-1][:10]) == ("first", "message 39")
    assert max(sum(len(m.text) for m in r.messages) for r in h.model.requests) < 8000 * 3


async def test_a_task_that_begins_like_a_notice_stays_word_for_word(autojump_clock):
    task = "[Runtime] It crashes on start"
    async with host(*pages(30), "Done", config=small_window(), tools=[page]) as h:
        await (await h.me.spawn(task)).wait()
    assert summaries(h.model) >= 2
    assert said(h.model.requests[-1])[0] == task


async def test_a_held_message_is_not_passed_off_as_work_to_do(autojump_clock):
    async with host("Sent", *pages(15), "Done", config=small_window(), tools=[page]) as h:
        run = await h.me.spawn("Email Bob", mode="session")
        await run.wait()
        await (await run.send("Read the pages")).wait()
    first, second, notes = said(h.model.requests[-1])
    assert (first, second) == ("Email Bob", "Read the pages")
    assert "Don't do again what is done" in notes
    asked = next(r for r in h.model.requests if asks_for_summary(r.messages))
    assert "say which are dealt with" in said(asked)[-1]


async def test_a_resumed_lead_waits_again(autojump_clock, tmp_path):
    def reply(request):
        if said(request) == ["task"]:
            return "found it" if results(request) else call("nap", seconds=100)
        if results(request):
            return results(request)[-1]
        return [call("sessions_spawn", task="task"), call("subagents", action="wait")]

    brief = Brief("goal")
    async with (
        host(reply, state_dir=tmp_path / "a", sink=False) as h,
        open_lead(h.supervisor, brief) as lead,
    ):
        with trio.move_on_after(10):
            await lead.run()
        image = crash_image(tmp_path / "a", tmp_path / "b")
    async with (
        host(reply, state_dir=image, sink=False) as h,
        open_lead(h.supervisor, brief) as lead,
    ):
        outcome = await lead.run()
        assert len(await lead.children()) == 1
    assert "found it" in outcome.result
    assert outcome.turns == 2


async def test_a_lead_is_summarised(autojump_clock):
    turns = [
        AssistantTurn(f"{number} " * 1000, (call("subagents", action="list", limit=number),))
        for number in range(1, 20)
    ]
    async with (
        host(*turns, "Done", config=small_window(), sink=False) as h,
        open_lead(h.supervisor, Brief("goal")) as lead,
    ):
        outcome = await lead.run()
    assert (outcome.result, outcome.turns) == ("Done", 20)
    assert summaries(h.model) >= 2


@tool
async def flood() -> str:
    """Say too much."""
    return "\n".join(f"line {number}" for number in range(50_000))


def kept_path(request):
    return re.search(r"is in (\S+) for you", "".join(m.text for m in request.messages))[1]


def results(request):
    return [message.text for message in request.messages if isinstance(message, ToolResult)]


def looks(request):
    path = kept_path(request)
    return [
        call("grep", pattern="^line 25000$", path=str(Path(path).parent)),
        call("read", path=path, offset=30_001, limit=1),
        call("write", path=path, content=""),
    ]


@pytest.mark.parametrize("moves", [False, True])
async def test_a_cut_result_can_be_read_and_searched(tmp_path, moves):
    state, config = tmp_path / "state", {"agents": {"defaults": {"workspace": str(tmp_path)}}}
    options = {"config": config, "tools": [flood]}
    async with host(
        call("flood"), hang if moves else looks, "Done", state_dir=state, **options
    ) as h:
        run = await h.me.spawn("task", cleanup="delete")
        while len(h.model.requests) < 2:
            await trio.sleep(0.01)
        path = kept_path(h.model.requests[1])
        if moves:
            other = ScriptedModel(call("read", path=path), lambda request: results(request)[0])
            h.model.complete, first = other.complete, h.model.complete
            assert "is protected" in (await (await h.me.spawn("pry")).wait()).result
            h.model.complete = first
        else:
            await run.wait()
    if moves:
        state = shutil.move(state, tmp_path / "elsewhere")
        async with host(call("flood"), looks, "Done", state_dir=state, **options) as h:
            await (await h.supervisor.get_run(run.run_id)).wait()
    cut, found, read, written = results(h.model.requests[-1])
    assert "line 25000" not in cut
    assert "line 25000" in found
    assert read.startswith("line 30000")
    assert "read-only" in written
    assert not list(tmp_path.rglob("result-*"))
    async with open_supervisor(state_dir=state, on_announce=lambda announce: None):
        pass  # leaving waits for the announce, and so for the cleanup
    with closing(sqlite3.connect(state / "subagents.db")) as db:
        assert db.execute("SELECT count(*) FROM kept_results").fetchone() == (0,)


@pytest.mark.parametrize(
    "text",
    [
        'Now:\n<tool_call>\n{"name": "nap", "arguments": {"seconds": 1}}\n</tool_call>',
        "<function=nap>\n<parameter=seconds>1</parameter>\n</function>",
        "<tool_call>nap\n<arg_key>seconds</arg_key><arg_value>1</arg_value></tool_call>",
        '[TOOL_CALLS]nap[ARGS]{"seconds": 1}',
        '<function_calls><invoke name="nap"></invoke></function_calls>',
        '<|python_tag|>{"name": "nap", "parameters": {}}',
        '```json\n{"name": "nap", "arguments": {"seconds": 1}}\n```',
    ],
)
async def test_a_call_written_as_text_is_no_result(autojump_clock, text):
    async with host(text, "Done") as h:
        outcome = await (await h.me.spawn("task")).wait()
    assert (outcome.result, outcome.runtime) == ("Done", 0)
    assert "as text" in outcome.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        'Qwen writes `<tool_call>{"name": "nap"}</tool_call>`.',
        'Like so:\n```\n<tool_call>{"name": "nap"}</tool_call>\n```',
        "The parser looks for <tool_call> and then will read the name.",
        '{"name": "Ada", "arguments": 3}',
    ],
)
async def test_a_reply_that_only_speaks_of_a_call_stands(autojump_clock, text):
    async with host(text, "Wrong") as h:
        assert (await (await h.me.spawn("task")).wait()).result == text


@pytest.mark.parametrize("config", [{}, small_window()])
async def test_a_repeated_call_is_told_of_twice_and_then_stopped(autojump_clock, config):
    async with host(call("page", number=1), config=config, tools=[page]) as h:
        run = await h.me.spawn("task")
        outcome, history = await run.wait(), await h.supervisor.history(run.session_key)
    assert (outcome.reason, outcome.turns) == ("loop", 24)
    assert sum("the same call" in message.text for message in history) == 2
    assert bool(summaries(h.model)) == bool(config)


async def test_a_repeated_call_with_new_results_is_no_loop(autojump_clock):
    async def clock() -> str:
        """Tell the time."""
        return str(trio.current_time())

    async with host(*[call("clock")] * 40, "Done", tools=[clock], latency=1) as h:
        assert (await (await h.me.spawn("task")).wait()).notes == ()


async def test_a_run_with_a_large_turn_budget_may_poll_for_longer(autojump_clock):
    config = limits(budget={"turns": 400})
    async with host(call("nap", seconds=1), config=config) as h:
        outcome = await (await h.me.spawn("task")).wait()
    assert (outcome.reason, outcome.turns) == ("loop", 99)


@pytest.mark.parametrize("limit", [("MOST_KEPT_RESULTS", 2), ("MOST_KEPT_BYTES", 1_200_000)])
async def test_a_session_keeps_only_its_newest_cut_results(tmp_path, monkeypatch, limit):
    def read_each(request):
        paths = re.findall(r"is in (\S+) for you", "".join(results(request)))
        return [call("read", path=path, limit=1) for path in paths]

    monkeypatch.setattr(context, *limit)
    state, config = tmp_path / "state", {"agents": {"defaults": {"workspace": str(tmp_path)}}}
    script = *[call("flood")] * 3, read_each, "Done"
    async with host(*script, state_dir=state, config=config, tools=[flood]) as h:
        for task in ("one", "two"):
            await (await h.me.spawn(task)).wait()
    oldest, *newer = results(h.model.requests[-1])[3:]
    assert "is no longer kept" in oldest and "repeat the call" in oldest
    assert [text.split("\n")[0] for text in newer] == ["line 0"] * 2
    with closing(sqlite3.connect(state / "subagents.db")) as db:
        assert db.execute("SELECT count(*) FROM kept_results").fetchone() == (4,)


async def test_a_run_that_is_cut_short_gives_its_summary_and_not_its_last_read(autojump_clock):
    async with host(*pages(30), config=small_window(budget={"turns": 12}), tools=[page]) as h:
        outcome = await (await h.me.spawn("task")).wait()
    assert (outcome.reason, outcome.result) == (
        "turn limit",
        "The script has been followed so far.",
    )
    assert "The result is partial" in outcome.notes
