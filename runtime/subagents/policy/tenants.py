"""What a tenant may use: its folder, its budget and its keys. And what would cross tenants."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import PurePath

import attrs

from subagents.config.settings import Agent, Config
from subagents.errors import Forbidden
from subagents.policy.tools import tool_policy

# We make this folder below a workspace, and each tenant's own folder in it.
TENANTS_FOLDER = ".subagents-tenants"


def workspace_of(config: Config, agent: Agent, tenant: str, earlier: str | None = None) -> str:
    """`earlier` is where a run was admitted to, which outlasts a change of current directory."""
    if (entry := config.tenants.entries.get(tenant)) and entry.workspace:
        return entry.workspace
    own, above = f"/{TENANTS_FOLDER}/{tenant}", config.tenants.defaults.workspace or agent.workspace
    if not above and earlier and earlier.endswith(own):
        return earlier
    return (above or config.current_dir).rstrip("/") + own


def confined(config: Config, agent: Agent, tenant: str | None, earlier: str | None = None) -> Agent:
    """The agent as a tenant has it: with the tenant's folder, and no other to choose."""
    if tenant is None:
        return agent
    workspace = workspace_of(config, agent, tenant, earlier)
    return attrs.evolve(agent, workspace=workspace, allow_workspaces=())


@lru_cache(maxsize=8)
def shared_folders(config: Config) -> tuple[str, ...]:
    """Every place where we may have made tenants' folders."""
    agents = (config.defaults, *config.agents.values())
    above = {config.tenants.defaults.workspace, config.current_dir, *(a.workspace for a in agents)}
    places = {str(PurePath(path, TENANTS_FOLDER)) for path in above if path}
    return tuple(sorted({*places, *config.earlier_tenant_folders}))


@lru_cache(maxsize=256)
def folders_near(config: Config, *reachable: str) -> tuple[str, ...]:
    """The tenants' folders that are in one of these, or hold one."""
    near = tuple(f"{path.rstrip('/')}/" for path in reachable)
    own = (entry.workspace for entry in config.tenants.entries.values() if entry.workspace)
    return tuple(
        path
        for path in (*shared_folders(config), *own)
        if f"{path}/".startswith(near) or any(each.startswith(f"{path}/") for each in near)
    )


def check_not_anothers(config: Config, what: str, folder: str, workspace: str) -> None:
    """Raises `Forbidden` if `folder` is a tenant's, other than one that `workspace` is in."""
    for path in folders_near(config, folder):
        if PurePath(folder).is_relative_to(path) and not PurePath(workspace).is_relative_to(path):
            raise Forbidden(f"{what} {folder} belongs to a tenant")


def spent_budget(config: Config, tenant: str | None, usd_today: float) -> str | None:
    """Why a tenant may spend no more today."""
    daily = daily_budget(config, tenant)
    if daily is None or usd_today < daily:
        return None
    return f"the tenant has spent today's ${daily:g} (tenants: usdPerDay)"


def daily_budget(config: Config, tenant: str | None) -> float | None:
    return config.tenant(tenant).usd_per_day if tenant else None


def may_use_configs_keys(config: Config, tenant: str | None) -> bool:
    return tenant is None or config.tenant(tenant).shared_keys


def shows_tenants(config: Config) -> bool:
    document = config.document
    return bool(document.server.tokens) or document.tenants != type(document.tenants)()


def crossing_warnings(config: Config) -> Iterator[str]:
    """What lets one tenant reach another, if the config shows that there are tenants."""
    document = config.document
    if not shows_tenants(config):
        return
    for name, server in document.mcp.servers.items():
        if server.enabled and (server.scope == "shared" or server.url):
            advice = "" if server.url else '; set its scope to "run"'
            yield f"mcp.servers.{name} is shared by all tenants, with all that it holds{advice}"
    for agent in config.agents.values():
        has_shell = tool_policy(config, agent, None).permits("exec", "builtin")
        if has_shell and agent.sandbox.mode == "off":
            yield (
                f'agent "{agent.id}" has exec and no sandbox, so one tenant can read another\'s '
                "files; set its sandbox.mode, or deny exec"
            )
