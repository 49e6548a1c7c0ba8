"""A reply slot: the part of a request that can't be data."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, Generic, TypeVar, cast

import trio
from trio.lowlevel import Task

T = TypeVar("T")


class Slot(Generic[T]):
    """Filled once, with a value or an error, and awaited by any number of tasks."""

    __slots__ = ("_result", "_waiters", "done")

    def __init__(self) -> None:
        self.done = False
        self._result: T | Exception | None = None
        self._waiters: tuple[Task | Callable[[], None], ...] = ()

    def fill(self, result: T | Exception) -> None:
        """Later results are dropped: the first one wins."""
        if self.done:
            return
        self.done, self._result = True, result
        waiters, self._waiters = self._waiters, ()
        for waiter in waiters:
            if isinstance(waiter, Task):
                trio.lowlevel.reschedule(waiter)
            else:
                waiter()

    def then(self, action: Callable[[], None]) -> None:
        """Call `action` once this is filled, which may be now."""
        if self.done:
            action()
        else:
            self._waiters += (action,)

    def result(self) -> T:
        if isinstance(self._result, Exception):
            raise copy(self._result)  # one error may fill many slots, and each raise changes it
        return cast("T", self._result)

    async def wait(self, *, cancellable: bool = True) -> T:
        if not self.done:
            task = trio.lowlevel.current_task()
            self._waiters += (task,)
            await trio.lowlevel.wait_task_rescheduled(
                partial(Slot._abort, self, task) if cancellable else _keep_waiting
            )
        elif cancellable:
            await trio.lowlevel.checkpoint()
        else:
            await trio.lowlevel.cancel_shielded_checkpoint()
        return self.result()

    def _abort(self, waiter: object, _: object = None) -> trio.lowlevel.Abort:
        self._waiters = tuple(other for other in self._waiters if other is not waiter)
        return trio.lowlevel.Abort.SUCCEEDED


def _keep_waiting(_: object) -> trio.lowlevel.Abort:
    return trio.lowlevel.Abort.FAILED


async def wait_for_count(slots: Sequence[Slot[Any]], count: int) -> None:
    """Return once `count` of the slots are filled."""
    missing = count
    enough = trio.Event()

    def filled() -> None:
        nonlocal missing
        missing -= 1
        if missing <= 0:
            enough.set()

    if count <= 0:
        enough.set()
    for slot in slots:
        slot.then(filled)
    try:
        await enough.wait()
    finally:
        for slot in slots:
            slot._abort(filled)
