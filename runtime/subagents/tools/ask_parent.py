"""The tool with which a child asks its requester something."""

from typing import Annotated

import attrs
from msgspec import Meta

from subagents.tools.decorator import tool

_Choice = Annotated[str, Meta(max_length=200)]


async def ask_parent(
    question: str, choices: Annotated[tuple[_Choice, ...], Meta(max_length=20)] = ()
) -> str:
    """Ask your requester something that you can't go on without, and wait for the answer.

    Args:
        question: Complete in itself, as the requester can't see your work.
        choices: Answers to suggest.
    """
    raise AssertionError("the executor opens a question instead of calling this")


ASK_PARENT = attrs.evolve(tool(ask_parent), origin="session")
