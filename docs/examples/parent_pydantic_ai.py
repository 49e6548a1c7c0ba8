"""A Pydantic AI agent as the parent. Needs `pydantic-ai-slim[openai]` and OPENAI_API_KEY."""

import asyncio

from pydantic_ai import Agent, Tool

from subagents import aio


def session_tool(me, schema):
    async def invoke(**arguments):
        return await me.call_tool(schema["name"], arguments)

    return Tool.from_schema(invoke, schema["name"], schema["description"], schema["inputSchema"])


async def main():
    async with aio.open_supervisor() as supervisor:
        me = supervisor.requester()
        tools = [session_tool(me, schema) for schema in me.tool_schemas("mcp")]
        parent = Agent("openai-chat:gpt-5.2", tools=tools)
        async with parent.run_stream("Have a sub-agent summarise README.md. Wait for it.") as run:
            print(await run.get_output())


Agent.instrument_all(False)
asyncio.run(main())
