"""What the runtime asks of a chat service."""

from collections.abc import Mapping
from typing import Any, Protocol

from subagents.domain.announce import Announce

Route = Mapping[str, Any]


def destination(route: Route) -> str:
    """The route's `to`, which OpenClaw writes as `channel:<id>`."""
    return str(route.get("to") or "").strip().removeprefix("channel:")


class Channel(Protocol):
    """Serves the routes of the form `{"channel": <its name>, "to": ..., "thread"?: ...}`."""

    async def post(self, announce: Announce, text: str) -> None:
        """Post `text` on the `route` of `announce`. It is the announce's own, or a thread's reply.

        The text is a child's, so escape it. If this raises, or is cancelled after 60 s, it is
        called again with the same `announce.id`.
        """
        ...

    async def open_thread(self, route: Route, name: str) -> Route:
        """Open a thread called `name` on `route`, and return the route to it, which has a `thread`.

        If this raises, or is cancelled after 30 s, the spawn is refused.
        """
        ...
