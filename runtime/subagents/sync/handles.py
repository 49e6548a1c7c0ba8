"""The blocking handles. Each method has the signature and docstring of the one that it calls."""

from typing import Any, Self

from subagents.aio.mirror import Handle, Items, Mirror, Subscription
from subagents.client.handles import group, requester, run, supervisor


class _Iterator(Items):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while not self._fetched:
            if not self._thread.wait_for(self._fetch):
                raise StopIteration
        return self._fetched.popleft()


class EventStream(_Iterator, Subscription):
    """An iterator of the events since it was made. It ends when the supervisor closes.

    Drop it, close it or use it in a `with` block to unsubscribe. A read blocks for an event.
    """


_MIRROR = Mirror(_Iterator, EventStream, block=True)


@_MIRROR.of(run.Run)
class Run(Handle):
    """`subagents.Run`, for sync code. Each call blocks, and Ctrl-C cancels it."""


@_MIRROR.of(group.Group)
class Group(Handle):
    """`subagents.Group`, for sync code. Each call blocks, and Ctrl-C cancels it."""


@_MIRROR.of(requester.Requester)
class Requester(Handle):
    """`subagents.Requester`, for sync code. Each call blocks, and Ctrl-C cancels it."""


@_MIRROR.of(supervisor.Supervisor)
class Supervisor(Handle):
    """`subagents.Supervisor`, for sync code. Each call blocks, and Ctrl-C cancels it."""
