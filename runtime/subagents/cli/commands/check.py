"""`subagents check`."""

import shutil
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from subagents.cli.app import NO_APP, App, load_app
from subagents.cli.exits import FAILED, OK
from subagents.cli.flags import NO_DATABASE, AppFlag, DatabaseFlags, default_config
from subagents.cli.input.foreign_files import config_naming, print_agent, print_servers
from subagents.cli.input.handoff import is_handoff, missing_parts, parts_of, read_content
from subagents.cli.output.sandboxes import print_sandboxes
from subagents.cli.output.table import plain_table, print_table
from subagents.cli.output.terminal import say
from subagents.cli.state_dirs import StateDir, chosen_dir, state_root
from subagents.client.backends.offline import folders_with_stores
from subagents.client.queries import ListAgentIds
from subagents.config.files import user_path
from subagents.config.loading import load_config
from subagents.config.settings import Agent, Config
from subagents.domain.handoff import task_warnings
from subagents.domain.text import one_line
from subagents.errors import InvalidRequest, StoreError
from subagents.models.backends import has_local_engine
from subagents.policy import agents as agent_policy
from subagents.policy.models import ModelCatalog
from subagents.policy.tenants import crossing_warnings
from subagents.policy.tools import list_warnings


def check(
    file: Annotated[
        Path | None, Parameter(help="A config, handoff, task, agent or .mcp.json file.")
    ] = None,
    /,
    *,
    config: Annotated[Path | None, Parameter(help="A file to check as a config.")] = None,
    app: AppFlag = None,
    state_dir: Annotated[
        Path | None, Parameter(help="Where to look for stored agent ids. Default: all your own.")
    ] = None,
    database: DatabaseFlags = NO_DATABASE,
    strict: Annotated[bool, Parameter(help="Exit with 1 if there is any warning.")] = False,
) -> int:
    if file and config:
        raise InvalidRequest("check one file at a time")
    usable = True
    content = read_content(file) if file else {}
    if file and (recognised := config_naming(file, content)):
        warnings = _check_named(file, *recognised)
    elif file and (isinstance(content, str) or is_handoff(content)):
        usable, warnings = _check_task(file, content)
    else:
        own = load_app(app)
        chosen = chosen_dir(*own.store(state_dir, database))
        warnings = _check_config(file or config or default_config(), own, chosen)
    _print_list("Warnings", warnings)
    return OK if usable and not (strict and warnings) else FAILED


def _check_task(file: Path, content: str | dict[str, Any]) -> tuple[bool, list[str]]:
    if isinstance(content, str) and not content.strip():
        raise InvalidRequest(f"{file}: the file is empty")
    parts = parts_of(content, file)
    missing = ", ".join(missing_parts(parts))
    texts = [v if isinstance(v, str) else "\n".join(v) for k, v in parts.items() if k != "silent"]
    warnings = task_warnings(content if isinstance(content, str) else "\n".join(texts))
    if isinstance(content, str) and not parts:
        say(f"{file}: a plain task")
        return True, [f"it has no heading for these parts of a handoff: {missing}", *warnings]
    say(f"{file}: a handoff that lacks {missing}" if missing else f"{file}: a complete handoff")
    return not missing, warnings


def _check_named(file: Path, source: dict[str, Any], kind: str) -> list[str]:
    """Check an agent's or MCP servers' file, through a config that names only that file."""
    config = load_config(source)
    say(f"{file}: {kind}")
    warnings = _warnings_of(config) + print_servers(config)
    if "agents" in source:
        print_agent(config)
        catalog = ModelCatalog(config, (), has_local_engine())
        if (agent := config.agent(config.default_agent)).file_models:
            say(f"Model: {_chain(catalog, agent, None, warnings)}")
    _print_list("Ignored", [*config.ignored])
    return [config.redact(warning) for warning in warnings]


def _warnings_of(config: Config, app: App = NO_APP) -> list[str]:
    found = (
        *list_warnings(config, app.tool_names),
        *crossing_warnings(config),
        *_unmatched_allow_models(config, app),
    )
    return [*config.warnings, *found, *config.unset_warnings]


def _unmatched_allow_models(config: Config, app: App) -> list[str]:
    catalog, tenants = ModelCatalog(config, app.models, has_local_engine()), config.tenants
    lists = {
        **{f'agent "{a.id}": subagents': a.subagents.allow_models for a in config.agents.values()},
        "tenants.defaults": tenants.defaults.allow_models,
        **{
            f"tenants.entries.{name}": entry.allow_models
            for name, entry in tenants.entries.items()
            if entry.allow_models != tenants.defaults.allow_models
        },
    }
    return [
        f'{owner}.allowModels: "{entry}" matches no model of this config; write provider/model, '
        "an alias or a glob"
        for owner, entries in lists.items()
        for entry in entries or ()
        if not catalog.could_match(entry)
    ]


def _check_config(file: Path | None, app: App, chosen: StateDir | None) -> list[str]:
    config = app.config(file)
    warnings = _warnings_of(config, app)
    stale = _stale_agents(config, chosen, warnings)
    catalog, rows = ModelCatalog(config, app.models, has_local_engine()), []
    warnings += catalog.retirements(catalog.known())
    for agent in config.agents.values():
        name = f"{agent.id} (default)" if agent.id == config.default_agent else agent.id
        is_acp = agent.restrictions.acp_agent is not None
        model = "its ACP agent's" if is_acp else _chain(catalog, agent, None, warnings)
        rows.append((name, _may_spawn(config, agent), model))
        for route in agent.subagents.routes:
            _chain(catalog, agent, route, warnings)
        try:
            if agent.compaction.model:
                catalog.resolve(agent.compaction.model)
        except InvalidRequest as error:
            warnings.append(f'agent "{agent.id}": compaction.{error}')
    source = file or app.name
    say(f"{source}: a valid config\n" if source else "No config file, so these are the defaults\n")
    print_table(plain_table(("Agent", "May spawn", "Model as a sub-agent"), rows))
    warnings += print_sandboxes(config) + print_servers(config) + _print_acp_agents(config)
    _print_list("The app's tools", app.tool_names)
    _print_list("Ignored", [*config.ignored])
    _print_list("Stored agent ids that are not configured", stale)
    return [config.redact(warning) for warning in warnings]


def _print_acp_agents(config: Config) -> list[str]:
    """Gives a warning for each whose command isn't here. None is started."""
    acp = config.document.acp
    if acp.agents and not acp.enabled:
        return ["acp.agents has no effect, as acp.enabled is not true"]
    _print_list("ACP agents", [f"{name}: {own.command}" for name, own in acp.agents.items()])
    return [
        f'acp.agents.{name}: the command "{own.command}" was not found'
        for name, own in acp.agents.items()
        if not shutil.which(user_path(own.command), path=str(own.env.get("PATH", "")) or None)
    ]


def _may_spawn(config: Config, agent: Agent) -> str:
    allowed = set(agent_policy.allowed_agents(config, agent.id))
    if not agent.subagents.require_agent_id:
        allowed.add(agent.id)  # by naming no agent
    names = "any id" if agent_policy.allows_any(config, agent.id) else ", ".join(sorted(allowed))
    return names or "none"


def _chain(catalog: ModelCatalog, agent: Agent, route: str | None, warnings: list[str]) -> str:
    try:
        chain = catalog.chain(agent, task_type=route)
    except InvalidRequest as error:
        warnings.append(f'route "{route}": {error}' if route else f'agent "{agent.id}": {error}')
        return "none that can be used; see the warnings"
    warnings += chain.warnings
    return " > ".join(chain.models)


def _stale_agents(config: Config, chosen: StateDir | None, warnings: list[str]) -> list[str]:
    own = [StateDir(folder) for folder in folders_with_stores(state_root())]
    stale = []
    for directory in [chosen] if chosen else own:
        try:
            with closing(directory.store) as store:
                if directory.database and not store.exists():
                    continue  # a config is checked before its first start
                stored = store.query_now(ListAgentIds())
        except StoreError as error:
            if chosen:
                raise
            warnings.append(str(error))
        else:
            known = (*config.agents, *config.document.acp.agents)
            stale += [f"{name} (in {directory})" for name in stored if name not in known]
    return stale


def _print_list(title: str, items: list[str]) -> None:
    if items:
        lines = [f"  {one_line(item, 2000)}" for item in dict.fromkeys(items)]
        say("\n".join(["", f"{title}:", *lines]))
