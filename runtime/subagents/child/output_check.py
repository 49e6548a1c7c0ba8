"""Checking a final reply against the output that its spawn asked for."""

from subagents.child.link import Link
from subagents.domain import output
from subagents.domain.runs import RunSpec
from subagents.domain.transcript import Note
from subagents.protocol.child_messages import Denied
from subagents.runloop import run_blocking


async def problem_with_output(reply: str, spec: RunSpec, link: Link) -> str | None:
    """What is wrong with the reply, in words that a model can act on, or None if it fits.

    A Python type exists only in the host's process, so the host is asked to check against one.
    """
    if spec.output_schema is None:
        return None
    if spec.output_type is None:
        return await run_blocking(output.problem_with, reply, spec.output_schema, abandon=True)
    verdict = await link.check_output(reply)
    if isinstance(verdict, Denied):
        return verdict.text
    if verdict.note:
        link.record(Note(verdict.note))
    return None
