"""The interface through which handles, routes, session tools and commands reach a store's runs.

Whatever goes through it is plain data, so the owner of the store can be another process.
"""

import hashlib
from collections.abc import Awaitable
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar

from msgspec import Struct

from subagents.config.settings import Config
from subagents.domain import session_keys
from subagents.domain.output_types import OutputTypes
from subagents.domain.tenants import scoped_key, tenant_of
from subagents.domain.text import one_line
from subagents.errors import Forbidden, NotFound, SupervisorClosed
from subagents.supervisor.broadcast import EventStream as EventStream

T = TypeVar("T")


def not_found(kind: str, name: str) -> NotFound:
    return NotFound(f'there is no {kind} "{one_line(name, 80)}"')


class NoOwner(SupervisorClosed):
    """This needs a supervisor, and none has the store."""


class Asking(
    Struct, Generic[T], frozen=True, tag=True, omit_defaults=True, forbid_unknown_fields=True
):
    """Anything that a backend answers. `T` is the type of the answer.

    A field named `requester` or `caller` includes its tenant; see `domain/tenants.py`.
    An owner of an older release refuses a field that it doesn't know, so a default isn't sent.
    """

    # Who may ask, and what anyone else is told that they can't do.
    allowed: ClassVar[Literal["anyone", "no child", "operator"]] = "anyone"
    action: ClassVar[str] = "do that"


class Request(Asking[T], frozen=True):
    """It changes something, or waits for something."""


class Instant(Asking[T], frozen=True):
    """A request that waits for nothing, so code that isn't async can make it."""


class Query(Asking[T], frozen=True):
    """It changes nothing, so it can be cancelled or sent again."""


class EventFilter(Struct, frozen=True):
    """A reader more than `buffer` events behind loses the oldest. `text` asks for text deltas.

    With a `run_id`, the stream is that run's: from the text of its reply in flight, to its end.
    """

    buffer: int
    text: bool
    run_id: str | None = None


class Backend(Protocol):
    """Its methods raise `SubagentsError`. A run outside its `scope` is one that doesn't exist."""

    @property
    def scope(self) -> str | None:
        """Whose runs it reaches: a tenant's, with "" those of no tenant, or with None all."""

    @property
    def config(self) -> Config: ...

    @property
    def has_config(self) -> bool:
        """If not, `config` is the default one, with the owner's default agent if that is known."""

    @property
    def state_dir(self) -> Path | None: ...

    @property
    def output_types(self) -> OutputTypes:
        """The Python types that this process's spawns have asked for."""

    def now(self) -> float:
        """Seconds since the epoch, on the clock of the stored times."""

    def within(self, tenant: str | None) -> "Backend":
        """A backend of one tenant's runs, or of those with none. It never reaches more."""

    def call(self, request: Request[T]) -> Awaitable[T]: ...

    def call_now(self, request: Instant[T]) -> T: ...

    async def query(self, query: Query[T]) -> T: ...

    def events(self, wanted: EventFilter) -> EventStream: ...


def requester_named(backend: Backend, session_key: str) -> str:
    """The requester that a session key means there. Raises `InvalidRequest`."""
    return scoped_key(backend.scope, session_keys.parse(backend.config, session_key)[0])


def narrowed(scope: str | None, tenant: str | None) -> str:
    """The scope of `Backend.within`."""
    if scope not in (None, tenant or ""):
        raise Forbidden("that is another tenant")
    return tenant or ""


def check_authority(asking: Asking[T], scope: str | None, is_child: bool) -> None:
    """Raises `Forbidden`. The backend that has the store calls this before anything else."""
    if asking.allowed == "operator" and (is_child or scope is not None):
        raise Forbidden(f"only the operator can {asking.action}")
    if asking.allowed == "no child" and is_child:
        raise Forbidden(f"a sub-agent can't {asking.action}")
    if scope is None:
        return
    fields: Any = asking
    if "requester" in asking.__struct_fields__ and fields.requester:
        narrowed(scope, tenant_of(fields.requester))
    if "caller" in asking.__struct_fields__:
        narrowed(scope, tenant_of(fields.caller.key))
        if fields.caller.payer:
            narrowed(scope, tenant_of(fields.caller.payer))


def token_digest(token: str) -> str:
    """Digests are compared in place of tokens, so the time that takes gives nothing away."""
    return hashlib.sha256(token.strip().encode()).hexdigest()
