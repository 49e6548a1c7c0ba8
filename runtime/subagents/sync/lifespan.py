"""`connect` and `open_supervisor` for code that isn't async: asyncio's, on another thread."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, suppress
from functools import partial, wraps
from typing import Any, ParamSpec

from subagents import aio
from subagents.sync.handles import Supervisor

P = ParamSpec("P")


def _blocking(
    opening: Callable[P, AbstractAsyncContextManager[aio.Supervisor]],
) -> Callable[P, AbstractContextManager[Supervisor]]:
    @wraps(opening)
    def open_blocking(*args: P.args, **options: P.kwargs) -> AbstractContextManager[Supervisor]:
        for name in ("on_announce", "approve"):
            if callable(callback := options.get(name)):
                options[name] = partial(_call_off_loop, callback)
        return _held_open(opening(*args, **options))

    open_blocking.__module__ = __name__  # `help` would otherwise name asyncio's
    return open_blocking


async def _call_off_loop(callback: Callable[[Any], Any], argument: Any) -> Any:
    """A plain one may block, on a database or on a handle."""
    result = await asyncio.to_thread(callback, argument)
    return await result if inspect.isawaitable(result) else result


@contextmanager
def _held_open(manager: AbstractAsyncContextManager[aio.Supervisor]) -> Iterator[Supervisor]:
    """An exception in the block, or Ctrl-C while leaving it, cancels the manager."""
    entered: Future[aio.Supervisor] = Future()
    ended: Future[None] = Future()
    loop, leave = asyncio.new_event_loop(), asyncio.Event()

    async def hold() -> None:
        async with manager as supervisor:
            entered.set_result(supervisor)
            await leave.wait()

    def run() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.get_loop().run_until_complete(task)
            ended.set_result(None)
        except BaseException as error:
            ended.set_exception(error)
            if not entered.done():
                entered.set_exception(error)

    def tell(action: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(action)

    task = loop.create_task(hold(), context=contextvars.copy_context())
    # A daemon, so that a host which never leaves the block can still exit.
    threading.Thread(target=run, name="subagents-host", daemon=True).start()
    try:
        supervisor = entered.result()
        yield Supervisor(supervisor._thread, supervisor._inner)
        tell(leave.set)
        ended.result()
    finally:
        tell(task.cancel)
        ended.exception()


connect = _blocking(aio.connect)
connect.__doc__ = "`subagents.connect` for a `with` block, with the same arguments and errors."

open_supervisor = _blocking(aio.open_supervisor)
open_supervisor.__doc__ = """`subagents.open_supervisor` for a `with` block.

It has the same arguments and errors. Plain tools, verifiers, `credentials`, `on_announce` and
`approve` run in threads, and may block. Async code runs under asyncio, on one thread. An exception
in the block, or Ctrl-C, stops the runs, and they resume at the next open.
"""
