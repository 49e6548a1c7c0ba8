"""Pydantic AI's `Agent`."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager

from pydantic_ai import Agent, ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models import Model
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from benchmarks.peers.work import RunOnce, Work


def _local_model(work: Work) -> Model:
    async def reply(messages: list[ModelMessage], _: object) -> ModelResponse:
        await work.think()
        has_sum = isinstance(messages[-1].parts[-1], ToolReturnPart)
        part = TextPart(work.answer) if has_sum else ToolCallPart("add", work.arguments, "c0")
        # Without usage, the model would spend time on estimating it.
        return ModelResponse([part], usage=RequestUsage(input_tokens=10, output_tokens=5))

    return FunctionModel(reply)


def _remote_model(base_url: str) -> Model:
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIChatModel("adder", provider=OpenAIProvider(base_url=base_url, api_key="unused"))


async def _read_all(_: object, events: AsyncIterable[object]) -> None:
    async for _event in events:
        pass


@asynccontextmanager
async def open_agent(work: Work) -> AsyncIterator[RunOnce]:
    model = _remote_model(work.base_url) if work.base_url else _local_model(work)
    # Having a handler is what makes `run` stream.
    handler = _read_all if work.base_url else None

    async def run_once() -> object:
        return (await agent.run(work.task, event_stream_handler=handler)).output

    async with Agent(
        model, name="adder", instructions=work.instructions, tools=[work.add]
    ) as agent:
        yield run_once
