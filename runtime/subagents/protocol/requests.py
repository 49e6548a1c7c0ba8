"""What the host may ask of the supervisor. No child can import this module."""

from msgspec import Struct

from subagents.domain.options import SpawnOptions
from subagents.domain.runs import RunSpec


class Caller(Struct, frozen=True):
    """Who asks. `route` is JSON text, and `model` the model that the caller itself runs on."""

    key: str
    agent_id: str
    route: str | None = None
    model: str | None = None
    inside_child: bool = False


class _Request(Struct, frozen=True, tag=True):
    pass


class Spawn(_Request, frozen=True):
    caller: Caller
    options: SpawnOptions


class FollowUp(_Request, frozen=True):
    """Start a new run, with the same history, in the session where `previous` ended."""

    caller: Caller
    previous: RunSpec
    text: str


class Steer(_Request, frozen=True):
    run_id: str
    text: str
    interrupt: bool = False


class Kill(_Request, frozen=True):
    run_id: str


class Notify(_Request, frozen=True):
    """Send text to a host's session, through the outbox."""

    sender: str
    recipient: str
    route: str | None
    text: str


class Hold(_Request, frozen=True):
    """Keep these announces from the sink, since a waiting tool call may return them."""

    ids: tuple[str, ...]


class Release(_Request, frozen=True):
    ids: tuple[str, ...]


class Acknowledge(_Request, frozen=True):
    requester: str
    ids: tuple[str, ...]


class Drain(_Request, frozen=True):
    """Answered once no run is live and each pending announce has had one more try."""


class Suspend(_Request, frozen=True):
    """Answered once every run has stopped and been stored, ready to resume."""


Request = Spawn | FollowUp | Steer | Kill | Notify | Hold | Release | Acknowledge | Drain | Suspend
