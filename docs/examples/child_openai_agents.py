"""An OpenAI Agents SDK agent as a child. Needs `openai-agents` and OPENAI_API_KEY.

It saves its conversation after each reply, and asks its requester before it finishes.
"""

import asyncio

from agents import Agent, ModelSettings, Runner, function_tool, set_tracing_disabled

from subagents import Job, Usage, aio


@function_tool
def house_style() -> str:
    return "Short sentences. No exclamation marks."


writer = Agent(
    "writer",
    instructions="Draft texts.",
    model="gpt-5.2",
    tools=[house_style],
    model_settings=ModelSettings(store=False),
)


def said(text):
    return {"type": "message", "role": "user", "content": text}


async def draft(job: Job) -> str:
    """Drafts a text, and revises it until the requester is content."""
    state = job.saved or {"items": [said(job.task)], "draft": None}
    while True:
        if state["draft"] is None:
            result = Runner.run_streamed(writer, state["items"])
            try:
                async for _ in result.stream_events():
                    pass
            finally:
                result.cancel()  # it runs in a task of its own, which a kill must reach
            used = result.context_wrapper.usage
            job.add_usage(Usage(used.input_tokens, used.output_tokens))
            job.say(result.final_output)
            state = {"items": result.to_input_list(), "draft": result.final_output}
            await job.save(state)
        verdict = await job.ask(f"Reply ok, or say what to change:\n{state['draft']}")
        if verdict == "ok":
            return state["draft"]
        state = {"items": [*state["items"], said(verdict)], "draft": None}


async def main():
    verdicts = iter(["Make it shorter.", "ok"])

    async def on_announce(announce):
        if announce.question:
            await me.answer(announce.question.id, next(verdicts))

    async with aio.open_supervisor(
        runtimes={"draft": draft}, on_announce=on_announce
    ) as supervisor:
        me = supervisor.requester()
        outcome = await (await me.spawn("A note to say the lift is mended", runtime="draft")).wait()
        print(outcome.status, outcome.result or outcome.error, outcome.usage)


set_tracing_disabled(True)
asyncio.run(main())
