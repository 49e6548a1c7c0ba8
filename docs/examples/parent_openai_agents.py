"""An OpenAI Agents SDK agent as the parent. Needs `openai-agents` and OPENAI_API_KEY."""

import asyncio
import json

from agents import Agent, FunctionTool, Runner, set_default_openai_api, set_tracing_disabled

from subagents import aio


def session_tool(me, schema):
    async def invoke(context, arguments):
        return json.dumps(await me.call_tool(schema["name"], arguments))

    name, description, parameters = schema["name"], schema["description"], schema["inputSchema"]
    return FunctionTool(name, description, parameters, invoke, strict_json_schema=False)


async def main():
    async with aio.open_supervisor() as supervisor:
        me = supervisor.requester()
        tools = [session_tool(me, schema) for schema in me.tool_schemas("mcp")]
        parent = Agent("parent", model="gpt-5.2", tools=tools)
        result = Runner.run_streamed(parent, "Have a sub-agent summarise README.md. Wait for it.")
        async for _ in result.stream_events():
            pass
        print(result.final_output)


set_default_openai_api("chat_completions")
set_tracing_disabled(True)
asyncio.run(main())
