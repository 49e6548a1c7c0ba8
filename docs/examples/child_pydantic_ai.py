"""A Pydantic AI agent as a child. Needs `pydantic-ai-slim[openai]` and OPENAI_API_KEY."""

import asyncio

from pydantic_ai import Agent

from subagents import Job, Usage, aio

support = Agent("openai-chat:gpt-5.2", instructions="Answer questions about orders.")


@support.tool_plain
def lookup(order_id: int) -> str:
    return f"Order {order_id} shipped on Monday."


async def answer(job: Job) -> str:
    """Answers a question about an order."""
    async with support.run_stream(job.task) as run:
        text = await run.get_output()
    job.add_usage(Usage(run.usage.input_tokens, run.usage.output_tokens))
    return text


async def main():
    async with aio.open_supervisor(runtimes={"support": answer}) as supervisor:
        me = supervisor.requester()
        run = await me.spawn("Where is order 17?", runtime="support", run_timeout_seconds=60)
        outcome = await run.wait()
        print(outcome.status, outcome.result or outcome.error, outcome.usage)


Agent.instrument_all(False)
asyncio.run(main())
