"""What the runtime asks of a chat service."""

from collections.abc import Mapping
from typing import Any, Protocol

from subagents.core.announce import Announce


class Channel(Protocol):
    """Serves the routes of the form `{"channel": <its name>, "to": ..., "thread"?: ...}`."""

    async def post(self, announce: Announce, text: str) -> None:
        """Post `text` on `announce.route`. Raise to have the same announce tried again."""
        ...

    async def open_thread(self, route: Mapping[str, Any], name: str) -> Mapping[str, Any]:
        """Open a thread on `route`, and return the route to it, which has a `thread`."""
        ...
