"""`connect` and `open_supervisor` for code that isn't async: asyncio's, on another thread."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, suppress
from functools import partial, wraps
from typing import Any, ParamSpec

import trio

from subagents import aio
from subagents.sync.handles import Supervisor

P = ParamSpec("P")


def _blocking(
    opening: Callable[P, AbstractAsyncContextManager[aio.Supervisor]],
) -> Callable[P, AbstractContextManager[Supervisor]]:
    @wraps(opening)
    def open_blocking(*args: P.args, **options: P.kwargs) -> AbstractContextManager[Supervisor]:
        # Announces can come in thousands, so they share a pool. Approvals are bounded by the slots.
        for name, in_thread in (("on_announce", asyncio.to_thread), ("approve", _in_own_thread)):
            if callable(callback := options.get(name)):
                options[name] = partial(_call_off_loop, in_thread, callback)
        return _held_open(opening(*args, **options))

    # `help` would otherwise show asyncio's module and return type.
    open_blocking.__module__ = __name__
    vars(open_blocking)["__signature__"] = inspect.signature(opening).replace(
        return_annotation=AbstractContextManager[Supervisor]
    )
    return open_blocking


async def _call_off_loop(
    in_thread: Callable[..., Awaitable[Any]], callback: Callable[[Any], Any], argument: Any
) -> Any:
    """A plain callback may block, on a database or on a handle."""
    result = await in_thread(callback, argument)
    return await result if inspect.isawaitable(result) else result


async def _in_own_thread(function: Callable[[Any], Any], argument: Any) -> Any:
    """For a call that may wait for a person. In a pool it would hold up others, and our exit."""
    ended: Future[Any] = Future()
    ended.set_running_or_notify_cancel()  # so that cancelling only ends the wait
    call = partial(contextvars.copy_context().run, function, argument)
    trio.lowlevel.start_thread_soon(call, ended.set_result)
    return (await asyncio.wrap_future(ended)).unwrap()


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
