"""A transcript stays valid to send after a kill, a steer or a change of provider."""

import itertools

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from subagents import open_supervisor, tool
from subagents.domain.transcript import AssistantTurn, Image, ToolCall, ToolResult, UserTurn
from tests.support.provider import APIS, MESSAGES, Provider, Reply
from tests.support.provider_calls import attempt, lookup, run_task


async def continue_session(requester, run, message):
    arguments = {"sessionKey": run.session_key, "message": message}
    return (await requester.call_tool("sessions_send", arguments))["reply"]


async def test_a_kill_inside_a_tool_leaves_a_result_that_says_so(server, api):
    entered = trio.Event()

    @tool
    async def hang() -> str:
        """Never return."""
        entered.set()
        await trio.sleep_forever()

    server.script(Reply(calls=[("hang", {})]), "Carrying on")
    async with open_supervisor(server.config(api=api), tools=[hang]) as supervisor:
        me = supervisor.requester()
        run = await me.spawn("Wait")
        await entered.wait()
        await run.kill()
        assert await continue_session(me, run, "And now?") == "Carrying on"
    [result] = server.requests[1].results
    assert "outcome is unknown" in result


async def test_a_kill_halfway_through_streamed_arguments_drops_the_call(server, api):
    server.script(Reply(calls=[("lookup", {"order": 123456})], end="stall"), "Carrying on")
    async with open_supervisor(server.config(api=api), tools=[lookup]) as supervisor:
        me = supervisor.requester()
        run = await me.spawn("Check it")
        await server.until(lambda: server.requests and server.requests[0].streaming)
        await run.kill()
        assert await continue_session(me, run, "And now?") == "Carrying on"
    assert {step.kind for step in server.requests[1].steps} == {"user"}
    assert "And now?" in server.requests[1].prompts[-1]


@pytest.mark.parametrize(("first", "second"), list(itertools.product(APIS, APIS)))
async def test_reasoning_goes_back_only_to_the_model_that_signed_it(server, first, second):
    def step(who, order, call_id):
        return Reply(calls=[("lookup", {"order": order}, call_id)], thinking=f"{who} thinks")

    server.script(step("A", 1, "a.1|" + "x" * 70), Reply(status=400), "Done", model="a")
    server.script(step("B", 2, "b:2"), model="b")
    config = server.config({"id": "a", "api": first}, {"id": "b", "api": second})
    outcome = await run_task(config, thinking="high")
    assert (outcome.result, outcome.model) == ("Done", "lab/a")
    assert server.models == ["a", "a", "b", "a"]
    _, before, to_b, back = server.requests
    assert "A thinks" not in to_b.text
    assert "sig-" not in to_b.text
    assert "B thinks" not in back.text
    assert [step.text for step in back.steps if step.kind == "thinking"] == ["A thinks"]
    assert back.steps[: len(before.steps)] == before.steps, "a changed prefix misses the cache"


async def test_a_thinking_budget_waits_for_the_end_of_another_models_tool_loop(server):
    server.script(Reply(calls=[("lookup", {"order": 1})]), Reply(status=400), model="a")
    await run_task(server.config("a", {"id": "b", "api": MESSAGES}), thinking="high")
    assert server.models == ["a", "a", "b"]
    assert "thinking" not in server.requests[-1].body


async def test_a_model_that_is_given_another_protocol_drops_its_old_reasoning(server):
    server.script(Reply("Hi", thinking="a thought"))
    turn = await attempt(server.config(api=MESSAGES))
    own = AssistantTurn(turn.text, model="lab/big", reasoning=turn.reasoning)
    for api in APIS:
        await attempt(server.config(api=api), UserTurn("Hello"), own, UserTurn("More"))
        assert ("a thought" in server.requests[-1].text) == (api == MESSAGES)


TEXT = st.sampled_from(["", " \n", "{}", "null", '{"a": 1}', "x" * 100]) | st.text(max_size=8)
IMAGES = st.sampled_from([(), (Image("image/png", b"png"),), (Image("image/tiff", b"tiff"),)])


@st.composite
def transcripts(draw):
    ids = draw(st.lists(TEXT.filter(bool), unique=True, max_size=6))
    messages = [UserTurn(draw(TEXT), draw(IMAGES))]
    for count in draw(st.lists(st.integers(0, 3), max_size=4)):
        calls = tuple(ToolCall(ids.pop(), draw(TEXT), draw(TEXT)) for _ in ids[:count])
        messages.append(AssistantTurn(draw(TEXT), calls, model="other/x", reasoning=("opaque",)))
        for call in calls:
            failed = draw(st.booleans())
            messages.append(ToolResult(call.id, call.name, draw(TEXT), failed, draw(IMAGES)))
        steers = draw(st.lists(TEXT, min_size=0 if calls else 1, max_size=2))
        messages += map(UserTurn, steers)
    return messages


@pytest.mark.slow
def test_any_transcript_is_accepted_by_every_protocol():
    with Provider() as server:

        @settings(max_examples=60)
        @given(transcripts())
        def check(messages):
            for api in APIS:
                config = server.config({"id": "big", "input": ["image"]}, api=api)
                turn = trio.run(attempt, config, *messages)
                assert isinstance(turn, AssistantTurn), turn

        check()


async def test_a_failed_call_is_sent_with_its_image_and_as_a_failure(server):
    failed = ToolResult("a", "f", "No such button", True, (Image("image/png", b"png"),))
    messages = UserTurn("Hi"), AssistantTurn(calls=(ToolCall("a", "f"),)), failed
    config = server.config({"id": "big", "input": ["image"]}, api=MESSAGES)
    assert isinstance(await attempt(config, *messages), AssistantTurn)
    sent = server.requests[-1].text
    assert "Error: No such button" in sent and "image/png" in sent


@pytest.mark.parametrize(
    "messages",
    [
        [UserTurn("Hi"), AssistantTurn(calls=(ToolCall("a", "f"),)), UserTurn("Well?")],
        [UserTurn("Hi"), ToolResult("a", "f", "ok")],
    ],
)
async def test_the_loopback_provider_refuses_unpaired_calls(server, api, messages):
    assert "HTTP 400" in str(await attempt(server.config(api=api), *messages))
    assert server.invalid.pop()
