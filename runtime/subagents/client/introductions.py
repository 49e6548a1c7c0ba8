"""What a client or a server asks before its real work: who is who, and where the owner is."""

from msgspec import Struct

from subagents.client.backend import Query, Request


class GetGroupLimit(Query[int], frozen=True):
    """The most members that a group of this agent's may have."""

    agent_id: str


class Greeting(Struct, frozen=True):
    """What a client in another process needs to know. `scope` is the one that its token has."""

    scope: str | None
    default_agent: str


class Greet(Query[Greeting], frozen=True):
    """A client asks this first, and again of each new owner."""


class Bearer(Struct, frozen=True):
    """Whoever sent a good token. The operator has no `tenant`."""

    tenant: str | None


class FindBearer(Query[Bearer | None], frozen=True):
    """Whom the token with this digest stands for, under the config in force."""

    allowed = "operator"

    digest: str


class Advertise(Request[None], frozen=True):
    """A server in this process listens at `url`. Its token, and `key`, are the operator's.

    The key goes in the lease, for clients that have the database. With no `url`, it has stopped.
    """

    allowed = "operator"

    url: str = ""
    key: str = ""
    token_digest: str = ""
