"""A LangChain agent as the parent. Needs `langchain`, `langchain-openai` and OPENAI_API_KEY."""

import asyncio

from langchain.agents import create_agent
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from langsmith import tracing_context

from subagents import aio


def session_tool(me, schema):
    async def invoke(**arguments):
        return await me.call_tool(schema["name"], arguments)

    name, description, parameters = schema["name"], schema["description"], schema["inputSchema"]
    return StructuredTool.from_function(None, invoke, name, description, args_schema=parameters)


async def main():
    async with aio.open_supervisor() as supervisor:
        me = supervisor.requester()
        tools = [session_tool(me, schema) for schema in me.tool_schemas("mcp")]
        parent = create_agent(ChatOpenAI(model="gpt-5.2", streaming=True), tools)
        task = "Have a sub-agent summarise README.md. Wait for it."
        state = await parent.ainvoke({"messages": task})
        print(state["messages"][-1].text)


with tracing_context(enabled=False):
    asyncio.run(main())
