"""autogen-agentchat's `AssistantAgent`."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_core import FunctionCall
from autogen_core.models import (
    ChatCompletionClient,
    CreateResult,
    FunctionExecutionResultMessage,
    LLMMessage,
    ModelInfo,
    RequestUsage,
)
from autogen_core.tools import FunctionTool

from benchmarks.peers.work import RunOnce, Work

_INFO = ModelInfo(
    family="unknown",
    function_calling=True,
    json_output=False,
    structured_output=False,
    vision=False,
)
_USAGE = RequestUsage(prompt_tokens=10, completion_tokens=5)


class _Model(ChatCompletionClient):
    model_info = _INFO
    # Abstract in the base class, and never used by an agent that doesn't stream.
    actual_usage = capabilities = count_tokens = create_stream = None
    remaining_tokens = total_usage = None

    def __init__(self, work: Work) -> None:
        self._work = work

    async def create(self, messages: Sequence[LLMMessage], **_: Any) -> CreateResult:
        await self._work.think()
        if isinstance(messages[-1], FunctionExecutionResultMessage):
            content, reason = self._work.answer, "stop"
        else:
            content, reason = [FunctionCall("c0", self._work.arguments, "add")], "function_calls"
        return CreateResult(content=content, finish_reason=reason, usage=_USAGE, cached=False)

    async def close(self) -> None:
        pass


def _remote_model(base_url: str) -> ChatCompletionClient:
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    return OpenAIChatCompletionClient(
        model="adder",
        base_url=base_url,
        api_key="unused",
        model_info=_INFO,
        stream_options={"include_usage": True},
    )


@asynccontextmanager
async def open_agent(work: Work) -> AsyncIterator[RunOnce]:
    model = _remote_model(work.base_url) if work.base_url else _Model(work)
    tools = [FunctionTool(work.add, description=work.add.__doc__)]

    async def run_once() -> object:
        # An agent is one conversation, and its docs forbid concurrent use.
        agent = AssistantAgent(
            "adder",
            model,
            tools=tools,
            system_message=work.instructions,
            max_tool_iterations=work.tool_turns + 1,
            model_client_stream=bool(work.base_url),
        )
        return (await agent.run(task=work.task)).messages[-1].content

    yield run_once
    await model.close()
