"""Finds the channel that a route names."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import msgspec
import trio

from subagents.channels.chat import destination
from subagents.channels.discord import Discord
from subagents.channels.protocol import Channel, Route
from subagents.channels.service import ChannelError, Service
from subagents.channels.slack import Slack
from subagents.channels.webhook import Webhook
from subagents.config.settings import Config
from subagents.core.announce import Announce
from subagents.core.lifecycle import Status
from subagents.core.tally import NO_FINAL_REPLY
from subagents.core.text import one_line
from subagents.errors import InvalidRequest

_BUILT_IN: dict[str, Callable[[Config, Any], Service]] = {
    kind.name: kind for kind in (Slack, Discord, Webhook)
}
# Marks the route of a child's own thread, as against one that its requester happens to be in.
_BOUND = "bound"

log = logging.getLogger("subagents.channels")


class Switchboard:
    """`problems` says why each configured channel that is missing from `channels` is."""

    def __init__(self, channels: Mapping[str, Channel], problems: Mapping[str, str]) -> None:
        self.channels = channels
        self._problems = problems

    def sink_for(self, route: Any) -> Callable[[Announce], Awaitable[None]] | None:
        return None if self._problem(route) else partial(_post, self.channels[route["channel"]])

    def thread_problem(self, route: str | None) -> str | None:
        return self._problem(route and msgspec.json.decode(route))

    async def open_thread(self, route: str | None, name: str) -> tuple[str, str]:
        """The new thread's route as JSON text, and its key."""
        parent = msgspec.json.decode(route or "null")
        opened = await self.channels[parent["channel"]].open_thread(parent, name)
        key = self.thread_key(opened)
        return msgspec.json.encode({**opened, _BOUND: True}).decode(), key

    def thread_key(self, route: Route) -> str:
        """What the routes of all of one thread's messages have in common."""
        if not (isinstance(route, Mapping) and route.get("channel") and route.get("thread")):
            raise InvalidRequest('a thread\'s route needs "channel" and "thread"')
        # A Discord message names only its thread, whose id is unique. So is a webhook thread's.
        parent = "" if route["channel"] in (Discord.name, Webhook.name) else destination(route)
        return f"{route['channel']}:{parent}:{route['thread']}"

    def _problem(self, route: object) -> str | None:
        if not (isinstance(route, dict) and isinstance(name := route.get("channel"), str)):
            return "the requester's route names no chat channel"
        if (channel := self.channels.get(name)) is None:
            return self._problems.get(name) or f'there is no chat channel "{one_line(name, 80)}"'
        return channel.route_problem(route) if isinstance(channel, Service) else None


async def _post(channel: Channel, announce: Announce) -> None:
    await channel.post(announce, announce.result if _is_reply(announce) else announce.text)


def _is_reply(announce: Announce) -> bool:
    """Whether this is the child speaking in its own thread."""
    return (
        announce.route.get(_BOUND) is True
        and (announce.kind, announce.status) == ("result", Status.SUCCESS)
        and bool(announce.result.strip())
        and NO_FINAL_REPLY not in announce.notes
    )


@asynccontextmanager
async def open_switchboard(
    config: Config, host_channels: Mapping[str, Channel]
) -> AsyncIterator[Switchboard]:
    """The config's channels and the host's, which win. One that isn't set up is left out."""
    services: dict[str, Service] = {}
    problems: dict[str, str] = {}
    for name, make in _BUILT_IN.items():
        settings = getattr(config.document.channels, name)
        if settings and settings.enabled and name not in host_channels:
            try:
                services[name] = make(config, settings)
            except ChannelError as error:
                problems[name] = one_line(config.redact(str(error)), 300)
                log.warning("%s; its announces go to the host", problems[name])
    try:
        yield Switchboard({**services, **host_channels}, problems)
    finally:
        with trio.CancelScope(shield=True):
            for service in services.values():
                await service.aclose()
