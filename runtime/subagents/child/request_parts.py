"""A model request without its messages, in the parts that the store keeps once each."""

import hashlib

from msgspec.json import encode
from msgspec.structs import replace

from subagents.bounded_cache import BoundedCache
from subagents.models.protocol import ModelRequest

# The digests of a request's settings, system prompt and tools, and the three as JSON.
Parts = tuple[tuple[int, ...], tuple[bytes, ...]]


class RequestParts:
    """Most requests are alike, so their parts are worked out once."""

    def __init__(self) -> None:
        # A key has the tools' `id`s, so each value holds the tools, which stops their reuse.
        self._known: BoundedCache[object, tuple[Parts, object]] = BoundedCache(64)

    def of(self, request: ModelRequest) -> Parts:
        bare = replace(request, system="", messages=(), tools=(), session_key="", tenant=None)
        key = (settings := encode(bare), request.system, *map(id, request.tools))
        if (known := self._known.get(key)) is None:
            parts = (settings, encode(request.system), encode(request.tools))
            known = self._known[key] = (tuple(map(_digest, parts)), parts), request.tools
        return known[0]


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)
