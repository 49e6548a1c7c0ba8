"""What a tenant may use: its folder, its budget and its keys, and warnings of what is shared."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import PurePath

import attrs
from msgspec.structs import replace

from subagents.config.schema import Tenants
from subagents.config.settings import Agent, Config, TenantFolder
from subagents.errors import Forbidden
from subagents.policy.tools import tool_policy

# We make this folder below a workspace, and each tenant's own folder in it.
TENANTS_FOLDER = ".subagents-tenants"


def workspace_of(config: Config, agent: Agent, tenant: str, earlier: str | None = None) -> str:
    """A tenant's folder. A run keeps its `earlier` one if only the current directory changed."""
    if (entry := config.tenants.entries.get(tenant)) and entry.workspace:
        return entry.workspace
    own, above = f"/{TENANTS_FOLDER}/{tenant}", config.tenants.defaults.workspace or agent.workspace
    if not above and earlier and earlier.endswith(own):
        return earlier
    return (above or config.current_dir).rstrip("/") + own


def confined(config: Config, agent: Agent, tenant: str | None, earlier: str | None = None) -> Agent:
    """The agent as a tenant has it: in the tenant's folder alone, with any shell sandboxed."""
    if tenant is None:
        return agent
    workspace = workspace_of(config, agent, tenant, earlier)
    sandbox = agent.sandbox
    if has_shell_to_sandbox(config, agent):
        sandbox = replace(sandbox, mode="all")
    return attrs.evolve(agent, workspace=workspace, allow_workspaces=(), sandbox=sandbox)


def has_shell_to_sandbox(config: Config, agent: Agent, only: tuple[str, ...] | None = None) -> bool:
    """Whether a tenant's child of this agent is sandboxed for its shell, whatever the mode."""
    return not agent.declines_sandbox and tool_policy(config, agent, only).permits(
        "exec", "builtin"
    )


def may_need_sandbox(config: Config) -> bool:
    """Whether the config shows that some run will be sandboxed."""
    shells = (has_shell_to_sandbox(config, agent) for agent in config.all_agents)
    return config.has_sandbox or (shows_tenants(config) and any(shells))


@lru_cache(maxsize=8)
def configured_folders(config: Config) -> tuple[TenantFolder, ...]:
    """Everywhere that this config may put a tenant."""
    workspaces = (agent.workspace for agent in config.all_agents)
    above = {config.tenants.defaults.workspace, config.current_dir, *workspaces}
    places = sorted(str(PurePath(path, TENANTS_FOLDER)) for path in above if path)
    entries = config.tenants.entries.items()
    own = (TenantFolder(name, entry.workspace) for name, entry in entries if entry.workspace)
    return (*(TenantFolder("", place) for place in places), *own)


@lru_cache(maxsize=8)
def _all_folders(config: Config) -> tuple[TenantFolder, ...]:
    """The configured folders, and the earlier ones outside their tenant's present workspace."""

    def is_absorbed(folder: TenantFolder) -> bool:
        entry = config.tenants.entries.get(folder.tenant)
        return bool(
            entry and entry.workspace and PurePath(folder.path).is_relative_to(entry.workspace)
        )

    earlier = (each for each in config.earlier_tenant_folders if not is_absorbed(each))
    return tuple(dict.fromkeys((*configured_folders(config), *earlier)))


def shared_folders(config: Config) -> list[str]:
    """Every place where we may have made tenants' folders."""
    return [path for tenant, path in _all_folders(config) if not tenant]


@lru_cache(maxsize=256)
def folders_near(config: Config, *reachable: str) -> tuple[str, ...]:
    """The tenants' folders that are in one of these, or hold one."""
    near = tuple(f"{path.rstrip('/')}/" for path in reachable)
    return tuple(
        path
        for _, path in _all_folders(config)
        if f"{path}/".startswith(near) or any(each.startswith(f"{path}/") for each in near)
    )


def check_not_anothers(config: Config, what: str, folder: str, workspace: str) -> None:
    """Raises `Forbidden` if `folder` is a tenant's, other than one that `workspace` is in."""
    for path in folders_near(config, folder):
        if PurePath(folder).is_relative_to(path) and not PurePath(workspace).is_relative_to(path):
            raise Forbidden(f"{what} {folder} belongs to a tenant")


def over_budget(daily: float) -> str:
    return f"the tenant has spent today's ${daily:g} (tenants: usdPerDay)"


def daily_budget(config: Config, tenant: str | None) -> float | None:
    return config.tenant(tenant).usd_per_day if tenant else None


def may_use_configs_keys(config: Config, tenant: str | None) -> bool:
    return tenant is None or config.tenant(tenant).shared_keys


def shows_tenants(config: Config) -> bool:
    document = config.document
    is_named = bool(document.server.tokens) or document.tenants != Tenants()
    return is_named or config.expects_tenants


def crossing_warnings(config: Config) -> Iterator[str]:
    """What lets one tenant reach another, if the config shows that there are tenants."""
    document = config.document
    if not shows_tenants(config):
        return
    yield from _shared_workspaces(config)
    for name, server in document.mcp.servers.items():
        if server.enabled and (server.scope == "shared" or server.url):
            advice = "" if server.url else "; take out its scope"
            yield f"mcp.servers.{name} is shared by all tenants, with all that it holds{advice}"
    for agent in config.agents.values():
        has_shell = tool_policy(config, agent, None).permits("exec", "builtin")
        if has_shell and agent.declines_sandbox:
            yield (
                f'agent "{agent.id}" has exec and no sandbox, so one tenant can read another\'s '
                'files; take out its sandbox.mode "off", or deny exec'
            )


def _shared_workspaces(config: Config) -> Iterator[str]:
    """Warn of shared folders. A nested one is safe: the outer one's children can't see it."""
    users = {
        agent.workspace or config.current_dir: f'agent "{agent.id}", for runs with no tenant'
        for agent in config.agents.values()
    }
    places = shared_folders(config)
    for tenant, path in configured_folders(config):
        if not tenant:
            continue
        key, folder = f"tenants.entries.{tenant}.workspace", PurePath(path)
        if path in users:
            yield f"{key} is also the workspace of {users[path]}, so they share its files"
        elif any(
            folder.is_relative_to(p) and not folder.is_relative_to(f"{p}/{tenant}") for p in places
        ):
            yield f"{key} is among the folders of other tenants, in {TENANTS_FOLDER}"
        users.setdefault(path, f'tenant "{tenant}"')
