"""Blocking work, off the event loop."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import trio

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


async def in_thread(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Call `function` in a thread that has the caller's context. Cancelling abandons it.

    Long work should call `trio.from_thread.check_cancelled` now and then.
    """
    # An abandoned thread keeps its place in a limiter, so a shared one would fill with stuck calls.
    return await trio.to_thread.run_sync(
        function, *arguments, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
    )
