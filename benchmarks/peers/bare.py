"""The least that a person would write on the openai SDK. It checks nothing and stores nothing."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from openai import AsyncOpenAI

from benchmarks.peers.work import RunOnce, Work

_PARAMETERS = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
    "required": ["a", "b"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "add", "description": Work.add.__doc__, "parameters": _PARAMETERS},
    }
]


async def _reply(client: AsyncOpenAI, messages: list[Any]) -> tuple[str, list[dict[str, Any]]]:
    text, calls = "", {}
    async with await client.chat.completions.create(
        model="adder",
        messages=messages,
        tools=_TOOLS,
        stream=True,
        stream_options={"include_usage": True},
    ) as stream:
        async for chunk in stream:
            for choice in chunk.choices:
                text += choice.delta.content or ""
                for part in choice.delta.tool_calls or ():
                    if part.id:
                        function = {"name": part.function.name, "arguments": ""}
                        calls[part.index] = {
                            "id": part.id,
                            "type": "function",
                            "function": function,
                        }
                    calls[part.index]["function"]["arguments"] += part.function.arguments or ""
    return text, list(calls.values())


@asynccontextmanager
async def open_agent(work: Work) -> AsyncIterator[RunOnce]:
    async def run_once() -> object:
        messages = [
            {"role": "system", "content": work.instructions},
            {"role": "user", "content": work.task},
        ]
        while True:
            text, calls = await _reply(client, messages)
            if not calls:
                return text
            messages.append({"role": "assistant", "content": text, "tool_calls": calls})
            for call in calls:
                result = await work.add(**json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    async with AsyncOpenAI(base_url=work.base_url, api_key="unused") as client:
        yield run_once
