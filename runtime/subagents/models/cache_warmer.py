"""Letting one request fill a provider's prompt cache before the others that begin like it.

A prefix can be read from the cache only once the reply to the request that wrote it has begun.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import attrs
import trio

from subagents.bounded_cache import BoundedCache
from subagents.models.protocol import ModelRequest
from subagents.models.wire.reply import signs_of_life

_LONGEST_WAIT_SECONDS = 4
# Providers keep a prefix for five minutes or more after its last use.
_KEPT_SECONDS = 280


@attrs.define
class _Prefix:
    first_sent_at: float
    last_sent_at: float
    reply_began: trio.Event = attrs.Factory(trio.Event)


class CacheWarmer:
    """Holds requests back, for a few seconds at most, until the first like them gets a reply."""

    def __init__(self) -> None:
        self._prefixes = BoundedCache[tuple[str, str], _Prefix]()

    @asynccontextmanager
    async def after_first_reply(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> AsyncIterator[Callable[[str], None]]:
        """Wait until the request may be sent. Gives the `on_text` to use for its reply."""
        key, now = (request.model, request.cache_key), trio.current_time()
        prefix = self._prefixes.get(key)
        if prefix is None or now - prefix.last_sent_at > _KEPT_SECONDS:
            prefix = self._prefixes[key] = _Prefix(now, now)
        elif not prefix.reply_began.is_set():
            with trio.move_on_at(prefix.first_sent_at + _LONGEST_WAIT_SECONDS):
                async with signs_of_life(on_text):
                    await prefix.reply_began.wait()
        prefix.last_sent_at, began = now, prefix.reply_began

        def on_reply(text: str) -> None:
            began.set()
            on_text(text)

        try:
            yield on_reply
        finally:
            began.set()
