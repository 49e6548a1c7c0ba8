"""A request is the same, byte for byte, whatever its task encoded before."""

import gc
import random
import weakref

import msgspec
import pytest
import trio

from subagents.config.clouds import CHAT, MESSAGES, RESPONSES
from subagents.config.loading import load_config
from subagents.domain.transcript import AssistantTurn, Image, ToolCall, ToolResult, UserTurn
from subagents.models.protocol import ModelRequest
from subagents.models.quirks import find_target
from subagents.models.wire import chat, messages, responses
from subagents.models.wire.encoded_history import EncodedHistories
from subagents.models.wire.replay import pack_reasoning
from tests.support.provider import Reply
from tests.support.provider_calls import run_task

QUIRKS = {
    "big": {},
    "marked": {"cacheControlFormat": "anthropic", "requiresAssistantAfterToolResult": True},
    "plain": {"supportsTools": False, "supportsImages": False},
}
APIS = {chat: CHAT, messages: MESSAGES, responses: RESPONSES}
THOUGHT = pack_reasoning(MESSAGES, [{"type": "redacted_thinking", "data": "x"}])


def targets(api):
    models = [{"id": name, "reasoning": True, "compat": quirks} for name, quirks in QUIRKS.items()]
    lab = {"baseUrl": "http://127.0.0.1:1/v1", "api": api, "models": models}
    config = load_config({"models": {"providers": {"lab": lab}}})
    return {f"lab/{name}": find_target(config, f"lab/{name}") for name in QUIRKS}


def next_messages(dice, number):
    images = (Image("image/png", b"png"),) * (dice.random() < 0.2)
    reasoning = THOUGHT if dice.random() < 0.5 else ()
    calls = tuple(ToolCall(f"c:{number}:{n}", "f") for n in range(dice.randint(1, 2)))
    results = [ToolResult(call.id, "f", f"result {number}", images=images) for call in calls]
    loop = [AssistantTurn("", calls, model="lab/big", reasoning=reasoning), *results]
    said = [AssistantTurn(f"said {number}", model="lab/big", reasoning=reasoning)]
    return dice.choice([loop, loop, loop, said, [AssistantTurn(" ")], [UserTurn("More", images)]])


@pytest.mark.slow
@pytest.mark.parametrize("protocol", [chat, responses, messages])
async def test_a_history_may_grow_or_be_rewritten_between_requests(protocol):
    dice, models = random.Random(0), targets(APIS[protocol])
    histories, history, model, reused = EncodedHistories(), [UserTurn("Go")], "lab/big", 0
    for number in range(1500):
        at, luck = dice.randrange(len(history)), dice.random()
        if luck < 0.04:
            history[: at + 1] = [UserTurn(f"Summary {number}")]
        elif luck < 0.08:
            history[at] = msgspec.structs.replace(history[at], text=dice.choice(["", "cut"]))
        elif luck < 0.12:
            del history[at + 1 :]
        elif luck < 0.18:
            model = dice.choice(list(models))
        history += next_messages(dice, number)
        request = ModelRequest(model, "Hi" * (luck < 0.98), tuple(history), thinking="low")
        target = models[model]
        earlier = histories.start_of(request, target.quirks, protocol.encode_messages)
        reused += len(earlier.pieces) > 1
        afresh = msgspec.json.encode(protocol.build_body(request, target))
        assert msgspec.json.encode(protocol.build_body(request, target, earlier)) == afresh
    assert reused > 300


async def test_the_work_of_a_long_run_is_in_step_with_its_turns(server, monkeypatch):
    encoded, original = [], chat._assistant
    monkeypatch.setattr(chat, "_assistant", lambda *a: encoded.append(1) or original(*a))
    server.script(*(Reply(calls=[("lookup", {"order": n})]) for n in range(30)))
    assert (await run_task(server.config())).result == "ok"
    assert server.requests[-1].results == [f"order {n} shipped" for n in range(30)]
    assert len(encoded) <= 3 * 30


async def test_nothing_outlasts_its_task():
    histories, kept = EncodedHistories(), []
    history = (UserTurn("Go"), AssistantTurn("Yes")) * 5
    request, target = ModelRequest("lab/big", "Hi", history), targets(CHAT)["lab/big"]

    async def encode():
        kept.append(weakref.ref(histories.start_of(request, target.quirks, chat.encode_messages)))
        assert kept[0]().pieces

    async with trio.open_nursery() as nursery:
        nursery.start_soon(encode)
    await trio.lowlevel.checkpoint()
    gc.collect()
    assert kept[0]() is None
