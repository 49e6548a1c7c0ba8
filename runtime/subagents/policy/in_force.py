"""The config in force. The supervisor's parts all hold one `Policy`, which a reload changes."""

import math
from collections.abc import Awaitable, Callable, Collection, Mapping

import attrs

from subagents.bounded_cache import BoundedCache
from subagents.config.schema import Sandbox
from subagents.config.settings import Config
from subagents.domain.conclusion import ArchivePolicy, archive_policy
from subagents.domain.transcript import Usage
from subagents.policy import tenants
from subagents.policy.models import KeySource, ModelCatalog
from subagents.policy.tool_names import ToolOrigin

CONFIGS_CREDENTIAL = ""


@attrs.define(eq=False)
class Policy:
    """The config, and the facts about this host that admission depends on."""

    config: Config
    host_models: tuple[str, ...]
    has_local_engine: bool
    tools: Mapping[str, ToolOrigin]
    has_price: Callable[[str], bool]
    price: Callable[[str, Usage], float | None]
    load_prices: Callable[[], Awaitable[None]]
    thread_problem: Callable[[str | None], str | None]
    has_approve_hook: bool
    has_credentials_hook: bool = False
    sandbox_problem: Callable[[], str | None] = lambda: None
    unenforceable: Callable[[Sandbox], str | None] = lambda _: None
    functions: Collection[str] = ()
    verifiers: Collection[str] = ()
    hooks: tuple[str, ...] = ()
    # A command on a stopped store steers, kills and settles. It starts and expires nothing.
    is_offline: bool = False
    # Set offline on a database: a worktree that isn't on this machine is left for its owner.
    leaves_absent_worktrees: bool = False
    # Whether a run that needs code which this supervisor lacks waits for one that has it.
    leaves_runs_waiting: bool = False
    host_tools: tuple[str, ...] = ()
    archive: ArchivePolicy = attrs.field(init=False)
    _catalogs: BoundedCache[object, ModelCatalog] = attrs.field(factory=BoundedCache, init=False)

    def __attrs_post_init__(self) -> None:
        self.adopt(self.config)

    @property
    def longest_absence(self) -> float:
        return (self.config.defaults.subagents.max_absence_hours or math.inf) * 3600

    def max_wait(self, agent_id: str) -> float:
        """`maxWaitMinutes`, in seconds."""
        return self.config.agent(agent_id).subagents.max_wait_minutes * 60

    def adopt(self, config: Config) -> None:
        self.config, self.archive = config, archive_policy(config)
        self._catalogs.clear()

    def models(self, agent_id: str, tenant: str | None) -> ModelCatalog:
        """The models that a tenant's children of this agent may use. Tenants alike share one."""
        config = self.config
        keys: KeySource = "config" if tenants.may_use_configs_keys(config, tenant) else "none"
        keys = "hook" if self.has_credentials_hook else keys
        of_tenant = config.tenant(tenant).allow_models if tenant else None
        kind = (keys, config.agent(agent_id).subagents.allow_models, of_tenant)
        if (catalog := self._catalogs.get(kind)) is None:
            lists = tuple(allowed for allowed in kind[1:] if allowed is not None)
            catalog = ModelCatalog(config, self.host_models, self.has_local_engine, keys, lists)
            self._catalogs[kind] = catalog
        return catalog

    def leads_models(self) -> ModelCatalog:
        """A lead is no child, so `allowModels` doesn't bind it."""
        return ModelCatalog(self.config, self.host_models, self.has_local_engine)

    def credential_of(self, tenant: str | None) -> str:
        """Whose key a tenant's calls use, and so whose cooldowns apply to them."""
        if tenant and (self.has_credentials_hook or not self.config.tenant(tenant).shared_keys):
            return tenant
        return CONFIGS_CREDENTIAL
