"""Finds the channel that a route names."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import msgspec

from subagents.channels.protocol import Channel
from subagents.config.settings import Config
from subagents.core.announce import Announce
from subagents.errors import InvalidRequest


class Switchboard:
    def __init__(self, channels: Mapping[str, Channel]) -> None:
        self.channels = channels

    def sink_for(self, route: object) -> Callable[[Announce], Awaitable[None]] | None:
        channel = self._channel(route)
        return partial(_post, channel) if channel else None

    def thread_problem(self, route: str | None) -> str | None:
        if self._channel(route and msgspec.json.decode(route)) is None:
            return "the requester's route names no chat channel"
        return None

    async def open_thread(self, route: str | None, name: str) -> tuple[str, str]:
        """The new thread's route as JSON text, and its key."""
        parent = msgspec.json.decode(route or "null")
        opened = await self.channels[parent["channel"]].open_thread(parent, name)
        return msgspec.json.encode(opened).decode(), self.thread_key(opened)

    def thread_key(self, route: Mapping[str, Any]) -> str:
        """What the routes of all of one thread's messages have in common."""
        if not (route.get("channel") and route.get("thread")):
            raise InvalidRequest('a thread\'s route needs "channel" and "thread"')
        return f"{route['channel']}:{route.get('to')}:{route['thread']}"

    def _channel(self, route: object) -> Channel | None:
        name = route.get("channel") if isinstance(route, dict) else None
        return self.channels.get(name) if isinstance(name, str) else None


async def _post(channel: Channel, announce: Announce) -> None:
    await channel.post(announce, announce.text)


@asynccontextmanager
async def open_switchboard(
    config: Config, host_channels: Mapping[str, Channel]
) -> AsyncIterator[Switchboard]:
    yield Switchboard(host_channels)
