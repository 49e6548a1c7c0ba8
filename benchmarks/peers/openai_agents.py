"""The OpenAI Agents SDK."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import agents
from openai import AsyncOpenAI
from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
)

from benchmarks.peers.work import RunOnce, Work


class _Model(agents.Model):
    stream_response = None  # abstract in the base class, and not used by `Runner.run`

    def __init__(self, work: Work) -> None:
        self._work = work

    async def get_response(
        self, system_instructions: str | None, input: list[dict[str, Any]], *_: Any, **__: Any
    ) -> agents.ModelResponse:
        await self._work.think()
        if input[-1].get("type") == "function_call_output":
            content = [
                ResponseOutputText(type="output_text", text=self._work.answer, annotations=[])
            ]
            output = ResponseOutputMessage(
                type="message", id="m0", role="assistant", status="completed", content=content
            )
        else:
            output = ResponseFunctionToolCall(
                type="function_call", call_id="c0", name="add", arguments=self._work.arguments
            )
        return agents.ModelResponse([output], agents.Usage(), response_id=None)


@asynccontextmanager
async def open_agent(work: Work) -> AsyncIterator[RunOnce]:
    agents.set_tracing_disabled(True)
    client = work.base_url and AsyncOpenAI(base_url=work.base_url, api_key="unused")
    shared = agents.Agent(
        name="adder",
        instructions=work.instructions,
        model=agents.OpenAIChatCompletionsModel("adder", client) if client else _Model(work),
        tools=[agents.function_tool(work.add)],
    )

    async def run_once() -> object:
        # Live runs of one `Agent` object slow each other down, so each has a clone.
        if not client:
            return (await agents.Runner.run(shared.clone(), work.task)).final_output
        result = agents.Runner.run_streamed(shared.clone(), work.task)
        async for _ in result.stream_events():
            pass
        return result.final_output

    yield run_once
    if client:
        await client.close()
