"""LangChain's `create_agent`; with a state directory, on its SQLite checkpointer."""

import json
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Self

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from benchmarks.meter import expect
from benchmarks.peers.work import RunOnce, Work


def local_model(work: Work) -> BaseChatModel:
    call = {"id": "c0", "name": "add", "args": json.loads(work.arguments)}

    class Model(BaseChatModel):
        @property
        def _llm_type(self) -> str:
            return "adder"

        def bind_tools(self, *_: Any, **__: Any) -> Self:
            return self

        def _generate(self, *_: Any, **__: Any) -> ChatResult:
            raise NotImplementedError("the benchmark is async")

        async def _agenerate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
            await work.think()
            has_sum = isinstance(messages[-1], ToolMessage)
            reply = AIMessage(work.answer) if has_sum else AIMessage("", tool_calls=[call])
            return ChatResult(generations=[ChatGeneration(message=reply)])

    return Model()


def _remote_model(base_url: str) -> BaseChatModel:
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(
        model="adder", base_url=base_url, api_key="unused", streaming=True, stream_usage=True
    )


@asynccontextmanager
async def open_agent(work: Work) -> AsyncIterator[RunOnce]:
    model = _remote_model(work.base_url) if work.base_url else local_model(work)
    finished = 0

    async def run_once() -> object:
        nonlocal finished
        config = {"configurable": {"thread_id": str(uuid.uuid4())}} if saver else None
        state = await agent.ainvoke({"messages": [{"role": "user", "content": work.task}]}, config)
        finished += 1
        return state["messages"][-1].content

    async with AsyncExitStack() as stack:
        saver = work.state_dir and await stack.enter_async_context(
            AsyncSqliteSaver.from_conn_string(str(work.state_dir / "checkpoints.db"))
        )
        agent = create_agent(model, [work.add], system_prompt=work.instructions, checkpointer=saver)
        yield run_once
        if saver:
            query = "SELECT count(DISTINCT thread_id) FROM checkpoints"
            [(stored,)] = await saver.conn.execute_fetchall(query)
            expect("every finished run has checkpoints", stored >= finished, True)
