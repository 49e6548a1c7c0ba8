"""A reply slot: the part of a request that can't be data."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, Generic, TypeVar, cast

import trio

T = TypeVar("T")


class Slot(Generic[T]):
    """Filled once, with a value or an error, and awaited by any number of tasks."""

    __slots__ = ("_error", "_value", "_wakers", "done")

    def __init__(self) -> None:
        self.done = False
        self._value: T | None = None
        self._error: Exception | None = None
        self._wakers: tuple[Callable[[], None], ...] = ()

    def fill(self, result: T | Exception) -> None:
        """Later results are dropped: the first one wins."""
        if self.done:
            return
        self.done = True
        if isinstance(result, Exception):
            self._error = result
        else:
            self._value = result
        wakers, self._wakers = self._wakers, ()
        for wake in wakers:
            wake()

    def then(self, action: Callable[[], None]) -> None:
        """Call `action` once this is filled, which may be now."""
        if self.done:
            action()
        else:
            self._wakers += (action,)

    def result(self) -> T:
        if self._error is not None:
            raise copy(self._error)  # one error may fill many slots, and each raise changes it
        return cast("T", self._value)

    async def wait(self, *, cancellable: bool = True) -> T:
        if self.done:
            await trio.lowlevel.checkpoint()
            return self.result()
        wake = partial(trio.lowlevel.reschedule, trio.lowlevel.current_task())
        self._wakers += (wake,)
        await trio.lowlevel.wait_task_rescheduled(
            partial(self._abort, wake) if cancellable else _keep_waiting
        )
        return self.result()

    def _abort(self, wake: Callable[[], None], _: object = None) -> trio.lowlevel.Abort:
        self._wakers = tuple(other for other in self._wakers if other is not wake)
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
