"""Whom a bearer token stands for: the operator, or one tenant."""

from collections.abc import Collection

import attrs
import trio

from subagents.client.backend import Backend, token_digest
from subagents.client.introductions import Bearer, FindBearer
from subagents.client.requests import AwaitReload

# A new owner reads the config again, and counts its reloads from 0.
_RECHECK_SECONDS = 5


@attrs.frozen(repr=False)
class Tokens:
    """`operators` has the digests of this server's tokens. The store's owner knows tenants'."""

    _backend: Backend
    _operators: Collection[str]

    async def bearer_of(self, token: str) -> Bearer | None:
        """A token that is both the operator's and a tenant's counts as the tenant's."""
        if not token:
            return None
        bearer = await self._backend.query(FindBearer(digest := token_digest(token)))
        return bearer or (Bearer(None) if digest in self._operators else None)

    async def until_revoked(self, token: str, bearer: Bearer) -> None:
        reloads = 0
        while await self.bearer_of(token) == bearer:
            seen, reloads = reloads, 0
            with trio.move_on_after(_RECHECK_SECONDS):
                reloads = await self._backend.call(AwaitReload(seen))
