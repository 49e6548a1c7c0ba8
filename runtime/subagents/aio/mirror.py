"""Makes the asyncio and the sync handles from trio's, so that a method is written only once.

Editors and type checkers read the `handles.pyi` files, which are generated from the same classes.
"""

import inspect
import weakref
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial, wraps
from typing import Any, Self, TypeVar

import trio

from subagents.aio.trio_thread import TrioThread, call_soon
from subagents.client.backend import EventStream

_EVENTS_PER_TRIP = 256


class Handle:
    """Stands for `inner`, which lives on trio's thread."""

    def __init__(self, thread: TrioThread, inner: Any) -> None:
        self._thread, self._inner = thread, inner

    def __repr__(self) -> str:
        return repr(self._inner)


H = TypeVar("H", bound=Handle)


class Items(Handle):
    """What an async iterator gives, fetched from trio's thread. Cancelling a read loses nothing."""

    def __init__(self, thread: TrioThread, inner: AsyncIterator[Any]) -> None:
        super().__init__(thread, inner)
        self._fetched: deque[Any] = deque()

    async def _fetch(self) -> bool:
        """Fetch a batch, as one thread switch per event is too slow. Gives False at the end."""
        async for item in self._inner:
            self._fetched.append(item)
            if len(self._fetched) >= _EVENTS_PER_TRIP or not getattr(self._inner, "_buffer", None):
                return True
        return bool(self._fetched)


class Subscription(Items):
    """Items that stop coming when this is closed or dropped."""

    def __init__(self, thread: TrioThread, inner: EventStream) -> None:
        super().__init__(thread, inner)
        # Even a dropped stream must leave the supervisor's list on the supervisor's own thread.
        token = trio.lowlevel.current_trio_token()
        self._unsubscribe = weakref.finalize(self, call_soon, token, inner.close)

    def close(self) -> None:
        """Take no more events. Those already buffered can still be read."""
        self._unsubscribe()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Mirror:
    """One family of handles. Those that `block` have plain methods in place of async ones."""

    def __init__(self, items: type[Items], events: type[Subscription], *, block: bool) -> None:
        self._items, self._events, self._block = items, events, block
        self._handles: dict[type, type[Handle]] = {}

    def of(self, original: type) -> Callable[[type[H]], type[H]]:
        """Gives a class the docstring, and each public method and property, of `original`."""

        def fill(handle: type[H]) -> type[H]:
            for name, member in inspect.getmembers(original):
                if not name.startswith("_"):
                    setattr(handle, name, self._mirrored(member))
            handle.__doc__ = f"{handle.__doc__}\n\n{inspect.getdoc(original)}"
            self._handles[original] = handle
            return handle

        return fill

    def _mirrored(self, member: Any) -> object:
        if isinstance(member, property) and (read := member.fget):
            return property(wraps(read)(lambda handle: read(handle._inner)))

        async def on_trio(handle: Handle, args: Any, keywords: Any) -> Any:
            result = member(handle._inner, *args, **keywords)
            result = await result if isinstance(result, Awaitable) else result
            return self._converted(handle._thread, result)

        async def awaited(handle: Handle, /, *args: Any, **keywords: Any) -> Any:
            return await handle._thread.call(partial(on_trio, handle, args, keywords))

        def blocking(handle: Handle, /, *args: Any, **keywords: Any) -> Any:
            return handle._thread.wait_for(partial(on_trio, handle, args, keywords))

        is_awaited = inspect.iscoroutinefunction(member) and not self._block
        return wraps(member)(awaited if is_awaited else blocking)

    def _converted(self, thread: TrioThread, result: Any) -> Any:
        if handle := self._handles.get(type(result)):
            return handle(thread, result)
        if not isinstance(result, AsyncIterator):
            return result
        kind: Any = self._events if hasattr(result, "close") else self._items
        return kind(thread, result)
