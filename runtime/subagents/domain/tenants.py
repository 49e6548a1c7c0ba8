"""Tenants. Inside the runtime a requester is one string, which joins its tenant and its key.

So whatever is scoped to a requester is scoped to its tenant too. The separator is a control
character, which no key can contain. A host is always shown the plain key and the tenant apart.
"""

from functools import lru_cache

from subagents.config.settings import AGENT_ID
from subagents.domain.text import one_line
from subagents.errors import InvalidRequest

_SEPARATOR = "\x1f"


def checked_tenant(written: object) -> str:
    """A tenant's id. It is never normalised, or two of a host's customers could become one."""
    if not (isinstance(written, str) and AGENT_ID.fullmatch(written)):
        shown = one_line(str(written), 80)
        raise InvalidRequest(f'tenant "{shown}" is malformed; it must match {AGENT_ID.pattern}')
    return written


def scoped_key(tenant: str | None, key: str) -> str:
    return f"{tenant}{_SEPARATOR}{key}" if tenant else key


@lru_cache(maxsize=1024)  # A run asks this dozens of times.
def tenant_of(requester: str) -> str | None:
    return requester.rpartition(_SEPARATOR)[0] or None


@lru_cache(maxsize=1024)
def key_of(requester: str) -> str:
    return requester.rpartition(_SEPARATOR)[2]
