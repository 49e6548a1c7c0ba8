"""The arguments that several routes take to narrow a list, and reading them."""

from typing import Annotated

import msgspec
from msgspec import Meta

from subagents.client.backend import Backend, requester_named
from subagents.domain.lifecycle import Status
from subagents.domain.tenants import checked_tenant
from subagents.errors import InvalidRequest
from subagents.server.address import MAX_ROWS
from subagents.server.routes.route import Arguments

_DAY_SECONDS = 86_400

Limit = Annotated[int, Meta(ge=1, le=MAX_ROWS)]
# The limit is longer than the label and the start of a task, which are what is searched.
SearchText = Annotated[str, Meta(max_length=1000, pattern=r"^[^\x00]*$")]
Cursor = Annotated[int, Meta(ge=0, le=2**62)]


class Page(Arguments, frozen=True):
    start: Annotated[int, Meta(ge=0, le=2**40)] = 0
    limit: Limit = 100


class Whose(Page, frozen=True):
    session_key: str = ""


class Period(Arguments, frozen=True):
    """The last `days` UTC days, counting today."""

    days: Annotated[int, Meta(ge=1, le=36_500)] = 30
    tenant: str = ""

    def start(self, backend: Backend) -> float:
        return backend.now() - (self.days - 1) * _DAY_SECONDS


def of_tenant(backend: Backend, tenant: str) -> Backend:
    """An empty name leaves the backend's scope as it is."""
    return backend.within(checked_tenant(tenant)) if tenant else backend


def requester_of(backend: Backend, session_key: str) -> str | None:
    """The requester that a session key names. An empty key gives None: every requester."""
    return requester_named(backend, session_key) if session_key else None


def statuses_of(written: str) -> tuple[Status, ...]:
    try:
        names = [name.strip() for name in written.split(",") if name.strip()]
        return msgspec.convert(names, tuple[Status, ...])
    except msgspec.ValidationError:
        raise InvalidRequest(f"status takes any of {', '.join(Status)}") from None
