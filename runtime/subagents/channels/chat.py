"""A chat service. A long text is posted as several messages, in order, and each only once."""

from abc import abstractmethod
from typing import ClassVar
from weakref import WeakValueDictionary

import trio

from subagents.bounded_cache import BoundedCache
from subagents.channels.parts import split
from subagents.channels.protocol import Route
from subagents.channels.service import Service
from subagents.config.settings import Config
from subagents.domain.announce import Announce

# The host may acknowledge a half-posted announce itself, so the record of those is bounded.
_MAX_UNFINISHED = 10_000


class Chat(Service):
    """The base of Slack and Discord."""

    max_message: ClassVar[int]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._locks: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()
        self._parts_posted = BoundedCache[str, int](_MAX_UNFINISHED)

    async def post(self, announce: Announce, text: str) -> None:
        parts, posted = split(text, self.max_message, self._escape), self._parts_posted
        async with self._lock_for(self._place(announce.route)):
            for index in range(posted.get(announce.id, 0), len(parts)):
                await self._post_part(announce.route, parts[index], f"{announce.id}:{index}")
                posted[announce.id] = index + 1
        posted.pop(announce.id, None)

    def _lock_for(self, place: str) -> trio.Lock:
        """One post at a time, so that parts don't interleave and each sees the last rate limit."""
        return self._locks.setdefault(place, trio.Lock())

    @abstractmethod
    def _place(self, route: Route) -> str:
        """What the service counts this route's messages against."""

    @abstractmethod
    def _escape(self, line: str) -> str: ...

    @abstractmethod
    async def _post_part(self, route: Route, text: str, part_id: str) -> None: ...
