"""What the owner tells its clients and its servers: who they are, and where it listens."""

from functools import lru_cache

from subagents.client import introductions
from subagents.client.backend import token_digest
from subagents.client.backends.local.owner import Owner
from subagents.config.settings import Config
from subagents.store.operations.clients import StoreAddress


async def greet(owner: Owner, scope: str | None, _: introductions.Greet) -> introductions.Greeting:
    return introductions.Greeting(scope, owner.config.default_agent)


async def group_limit(owner: Owner, _: str | None, query: introductions.GetGroupLimit) -> int:
    return owner.config.agent(query.agent_id).subagents.max_group_size


async def advertise(owner: Owner, _: str | None, server: introductions.Advertise) -> None:
    owner.operator_digests.clear()
    if server.url:
        owner.operator_digests.update((server.token_digest, token_digest(server.key)))
    if lease := owner.services.store.lease:
        await owner.services.store.write(StoreAddress(lease.holder, server.url, server.key))


async def bearer(
    owner: Owner, _: str | None, query: introductions.FindBearer
) -> introductions.Bearer | None:
    """Whom a token stands for. If it is both the operator's and a tenant's, it is the tenant's."""
    if tenant := _tenants_by_digest(owner.config).get(query.digest):
        return introductions.Bearer(tenant)
    return introductions.Bearer(None) if query.digest in owner.operator_digests else None


@lru_cache(maxsize=4)
def _tenants_by_digest(config: Config) -> dict[str, str]:
    """Tokens whose variable isn't set are left out, or the placeholder would work as a token."""
    return {
        token_digest(confined.token): confined.tenant
        for confined in config.document.server.tokens
        if isinstance(confined.token, str) and not config.unresolved(confined.token)
    }
