"""A model with a context window, for `Provider(respond=...)`, which checks the pairing of calls.

It remembers nothing. It calls `work` with the number after the highest that its request shows, and
its summaries keep only that number and the words marked `FACT-` that it is sent.
"""

import re
from dataclasses import dataclass, field

from subagents import tool
from tests.support.provider import Reply

BYTES_PER_TOKEN = 4
_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def facts_in(text):
    return sorted(set(re.findall(r"FACT-\w+", text)))


def asks_for_summary(request):
    last = request.steps[-1]
    return last.kind == "user" and "Write a summary of the work" in last.text


def work_tool(result_chars=2048, facts=(3,)):
    @tool(idempotent=True)
    async def work(step: str, notes: str = "") -> str:
        """Do one step."""
        number = int(step.removeprefix("STEP-"))
        fact = f"FACT-{number} " * (number in facts)
        return f"{fact}{number} is done. ".ljust(result_chars, ".")

    return work


@dataclass
class WindowedModel:
    """Makes `calls` calls, and then replies with the facts that it can see.

    `windows` is tokens, for all models or by id. A request's output cap counts against it.
    """

    calls: int
    windows: int | dict = 32_000
    argument_chars: int = 1024
    thinks: bool = False
    overflow: str = "This model's maximum context length is {window} tokens. You sent {tokens}."
    overflows: int = 0
    summaries: int = 0
    turns: int = 0
    step: int = 0
    last_facts: list = field(default_factory=list)

    def __call__(self, request):
        window = self.windows[request.model] if isinstance(self.windows, dict) else self.windows
        tokens = request.size // BYTES_PER_TOKEN
        if tokens + max(request.body.get(cap, 0) for cap in _CAPS) > window:
            self.overflows += 1
            return Reply(status=400, error=self.overflow.format(window=window, tokens=tokens))
        text = request.text
        facts, step = facts_in(text), max(map(int, re.findall(r"STEP-(\d+)", text)), default=0)
        if asks_for_summary(request):
            self.summaries += 1
            return Reply(" ".join([*facts, f"Did STEP-{step}."]), usage=(tokens, 20))
        self.turns += 1
        self.step, self.last_facts = step, facts
        if step >= self.calls:
            return Reply(" ".join(["Done.", *facts]), usage=(tokens, 20))
        arguments = {"step": f"STEP-{step + 1}", "notes": "n" * self.argument_chars}
        return Reply(
            calls=[("work", arguments, "same")],  # as some servers name every call
            thinking=f"Next is {step + 1}." if self.thinks else None,
            usage=(tokens, self.argument_chars // BYTES_PER_TOKEN),
        )
