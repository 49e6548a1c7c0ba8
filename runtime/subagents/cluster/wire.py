"""What passes between the supervisor and a worker: the link's own messages, in batches.

A batch is JSON lines. The store holds JSON too, so whatever was accepted can be sent.
"""

from collections import deque

import msgspec
from msgspec import Struct

from subagents.protocol.child_messages import FromChild, ToChild

# After it is told to stop, a worker's children have this long to clean up.
STOP_SECONDS = 2

_BATCH_BYTES = 4 * 1024 * 1024


class Hello(Struct, frozen=True):
    """A worker's answer to its start. With a `problem`, it takes no children."""

    name: str
    problem: str | None = None
    sandbox_problem: str | None = None


class Logged(Struct, frozen=True, tag=True, array_like=True):
    """A record of a worker's, for the host's log."""

    logger: str
    level: int
    text: str


class NewConfig(Struct, frozen=True, tag=True, array_like=True):
    """The config that a reload has put in force, pickled."""

    pickled: bytes


ToWorker = ToChild | NewConfig

encode = msgspec.json.Encoder().encode
TO_WORKER: msgspec.json.Decoder[ToWorker] = msgspec.json.Decoder(ToWorker)
FROM_WORKER: msgspec.json.Decoder[FromChild | Logged] = msgspec.json.Decoder(FromChild | Logged)


def take_batch(lines: deque[bytes]) -> bytes:
    """The oldest lines, up to a size that neither fills Ray's object store nor delays a lease."""
    batch, size = [], 0
    while lines and size < _BATCH_BYTES:
        batch.append(lines.popleft())
        size += len(batch[-1])
    return b"\n".join(batch)
