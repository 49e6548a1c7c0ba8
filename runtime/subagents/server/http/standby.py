"""What a server says while it waits to take over, so that a load balancer skips it."""

import trio

from subagents.server.http import listener
from subagents.server.http.replies import refusal


class Standby:
    """Answers every request with 503, until it is stopped."""

    def __init__(self) -> None:
        self._scope, self._has_stopped = trio.CancelScope(), trio.Event()

    async def serve(
        self, host: str, port: int, task_status: trio.TaskStatus[tuple[str, int]]
    ) -> None:
        """`nursery.start` gives the URL and the port."""
        listeners = await listener.bind(host, port)
        with listener.url_of(listeners) as url:
            task_status.started((url, listeners[0].socket.getsockname()[1]))
            with self._scope:
                await listener.accept(listeners, refusal(503, "this server is a standby"))
        self._has_stopped.set()

    async def stop(self) -> None:
        """Once this returns, the port is free."""
        self._scope.cancel()
        await self._has_stopped.wait()
