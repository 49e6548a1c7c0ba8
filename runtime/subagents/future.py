"""A one-shot future: set once, awaited by many tasks."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, Generic, TypeVar

import trio
from trio.lowlevel import Task

T = TypeVar("T")


class Future(Generic[T]):
    """Holds a value or an error. The first one that is set wins, and later ones are dropped."""

    __slots__ = ("__weakref__", "_error", "_value", "_waiters", "done")

    def __init__(self) -> None:
        self.done = False
        self._value: Any = None
        self._error: Exception | None = None
        self._waiters: tuple[Task | Callable[[], None], ...] = ()

    def succeed(self, value: T) -> None:
        if not self.done:
            self._value = value
            self._wake()

    def fail(self, error: Exception) -> None:
        if not self.done:
            self._error = error
            self._wake()

    def resolve(self, value: T | Exception) -> None:
        if isinstance(value, Exception):
            self.fail(value)
        else:
            self.succeed(value)

    def result(self) -> T:
        if self._error:
            raise copy(self._error)  # one error may fail many futures, and raising it changes it
        value: T = self._value
        return value

    async def wait(self, *, cancellable: bool = True) -> T:
        if not self.done:
            task = trio.lowlevel.current_task()
            self._waiters += (task,)
            await trio.lowlevel.wait_task_rescheduled(
                partial(Future._stop_waiting, self, task) if cancellable else _keep_waiting
            )
        elif cancellable:
            await trio.lowlevel.checkpoint()
        else:
            await trio.lowlevel.cancel_shielded_checkpoint()
        return self.result()

    def when_done(self, call: Callable[[], None]) -> None:
        """Call this when the future is set. If it already is, it is never called."""
        self._waiters += (call,)

    def _wake(self) -> None:
        self.done = True
        waiters, self._waiters = self._waiters, ()
        for waiter in waiters:
            if isinstance(waiter, Task):
                trio.lowlevel.reschedule(waiter)
            else:
                waiter()

    def _stop_waiting(self, waiter: object, _: object = None) -> trio.lowlevel.Abort:
        self._waiters = tuple(other for other in self._waiters if other is not waiter)
        return trio.lowlevel.Abort.SUCCEEDED


def _keep_waiting(_: object) -> trio.lowlevel.Abort:
    return trio.lowlevel.Abort.FAILED


async def wait_for_count(futures: Sequence[Future[Any]], count: int) -> None:
    """Return once `count` of the futures are done."""
    unfinished = [future for future in futures if not future.done]
    missing = count - (len(futures) - len(unfinished))
    enough = trio.Event()

    def one_is_done() -> None:
        nonlocal missing
        missing -= 1
        if missing <= 0:
            enough.set()

    if missing <= 0:
        enough.set()
    for future in unfinished:
        future.when_done(one_is_done)
    try:
        await enough.wait()
    finally:
        for future in unfinished:
            future._stop_waiting(one_is_done)
