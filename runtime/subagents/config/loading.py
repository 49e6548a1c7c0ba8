"""Turns a path or a mapping, and the environment, into a `Config`."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import msgspec
from msgspec.structs import replace

from subagents.config.files import Includes, merge, user_path
from subagents.config.hosts import check_network
from subagents.config.importers import openclaw
from subagents.config.importers.agent_files import AgentFile, add_agent_files
from subagents.config.importers.block import Block
from subagents.config.importers.mcp_files import ServerImporter, take_servers, with_variables
from subagents.config.keys import KeyReport
from subagents.config.presets import KEY_VARIABLES, with_presets
from subagents.config.schema import AgentBase, AgentEntry, Document, ModelChoice, Provider
from subagents.config.secrets import Secrets
from subagents.config.settings import AGENT_ID, Agent, Config
from subagents.config.tenants import check_tokens, resolved_tenants

ConfigSource: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | Config | None"

_SECRET_VARIABLES = (*KEY_VARIABLES, "SUBAGENTS_TOKEN")
_SECRET_WORDS = ("auth", "key", "token", "secret", "cookie", "password")
_HOST_WIDE = ("maxConcurrent", "retainDays", "maxAbsenceHours")


def load_config(source: ConfigSource = None) -> Config:
    """Load a JSON5 file or a mapping of the same shape. Raises `ConfigError`."""
    if isinstance(source, Config):
        return source
    includes, file = Includes(), None
    if source is None or isinstance(source, Mapping):
        folder, report = Path.cwd(), KeyReport("config")
        raw = includes.expand(source or {}, folder)
    else:
        path = user_path(source)
        folder, report = path.absolute().parent, KeyReport(str(path))
        raw, file = includes.read(path), str(path.absolute())
    if not isinstance(raw, dict):
        raise report.error("", "expected an object")

    environ = _own_variables(raw.pop("env", None)) | {k: v for k, v in os.environ.items() if v}
    unset: set[str] = set()
    servers = take_servers(raw)  # first, as their variables have a syntax of their own
    raw = with_variables(raw, folder, environ, unset)
    KeyReport(report.source).check(raw)  # the steps below assume that the types are right
    ServerImporter(report, includes, environ, unset).add_to(raw, servers, folder)
    section = raw.get("agents", {})
    entries = _agent_entries(section, report) or {"main": Block({}, "", report)}
    default_agent = next(
        (name for name, entry in entries.items() if entry.raw.get("default")),
        "main" if "main" in entries else next(iter(entries)),
    )
    definitions, agent_files = add_agent_files(entries, section, folder, report)
    top = Block(raw, "", report)
    shared = Block(section.get("defaults", {}), "agents.defaults", report)
    inherited = [
        openclaw.take_top_level(top),
        openclaw.take_agent_level(shared, top, is_defaults=True),
    ]
    levels = {name: openclaw.take_agent_level(entry, top) for name, entry in entries.items()}
    report.check(raw)
    document = msgspec.convert(raw, Document, strict=False)

    defaults = merge({"subagents": section.get("subagents", {})}, section.get("defaults", {}))
    defaults = {key: defaults[key] for key in AgentBase.__struct_encode_fields__ if key in defaults}
    agents = {
        name: _with_restrictions(
            _agent(name, e.raw, defaults, folder), [*inherited, levels[name]], report
        )
        for name, e in entries.items()
    }
    agents |= {name: _with_agent_file(agents[name], file) for name, file in definitions.items()}
    fallback_agent = _with_restrictions(_agent("", {}, defaults, folder), inherited, report)
    _check_allowlists([fallback_agent, *agents.values()], report)
    _check_aliases(document, report)
    check_network(fallback_agent.sandbox.network, "agents.defaults.sandbox.network", report)
    for name, entry in entries.items():
        check_network(agents[name].sandbox.network, entry.where("sandbox.network"), report)
    _check_acp(document, report)
    check_tokens(document.server, report)
    tenants = resolved_tenants(raw.get("tenants", {}), folder, report)
    providers = with_presets(document.models.providers, environ)
    return Config(
        document=document,
        agents=agents,
        defaults=fallback_agent,
        default_agent=default_agent,
        current_dir=str(Path.cwd()),
        providers=providers,
        files=(*includes.files, *agent_files),
        ignored=tuple(report.ignored),
        warnings=tuple(dict.fromkeys(report.warnings)),
        unset_variables=frozenset(unset),
        hidden=Secrets(_secrets(document, providers, environ)),
        tenants=tenants,
        path=file,
    )


def _with_agent_file(agent: Agent, file: AgentFile) -> Agent:
    limits = attrs.evolve(agent.restrictions, refusal=file.problem or agent.restrictions.refusal)
    return attrs.evolve(agent, file_models=file.models, restrictions=limits)


def _own_variables(section: object) -> dict[str, str]:
    """The file's `env` block, which supplies variables that the environment lacks."""
    if not isinstance(section, dict):
        return {}
    own = {name: value for name, value in section.items() if isinstance(value, str)}
    return own | _own_variables(section.get("vars"))


def _agent_entries(section: dict[str, Any], report: KeyReport) -> dict[str, Block]:
    written = [
        (f"agents.list[{i}]", e.get("id", ""), e) for i, e in enumerate(section.get("list", []))
    ]
    written += [(f"agents.entries.{k}", k, e) for k, e in section.get("entries", {}).items()]
    entries: dict[str, Block] = {}
    for path, name, entry in written:
        agent_id = name.strip().lower()
        if not AGENT_ID.fullmatch(agent_id):
            raise report.error(path, f'the id "{name}" must match {AGENT_ID.pattern}')
        if agent_id in entries:
            raise report.error(path, f'the agent "{agent_id}" is defined twice')
        entries[agent_id] = Block(entry, path, report)
        report.warnings += [
            f"{path}.subagents.{key} has no effect: set it under agents.defaults.subagents"
            for key in _HOST_WIDE
            if key in entry.get("subagents", {})
        ]
    return entries


def _agent(name: str, own: dict[str, Any], defaults: dict[str, Any], folder: Path) -> Agent:
    written = merge(defaults, own)
    entry = msgspec.convert(written, AgentEntry, strict=False)
    subagents = entry.subagents
    if subagents.allow_agents is not None:
        allowed = tuple(listed.strip().lower() for listed in subagents.allow_agents)
        subagents = replace(subagents, allow_agents=allowed)

    def real(*paths: str | None) -> tuple[str, ...]:
        return tuple(os.path.realpath(folder / user_path(path)) for path in paths if path)

    return Agent(
        id=name,
        name=entry.name,
        description=entry.description or "",
        workspace=next(iter(real(entry.cwd, entry.workspace)), None),
        instructions=entry.instructions or "",
        sandbox=entry.sandbox,
        declines_sandbox=written.get("sandbox", {}).get("mode") == "off",
        compaction=entry.compaction,
        tools=entry.tools,
        subagents=subagents,
        child_models=(
            _model_choice(own.get("subagents", {})),
            _model_choice(defaults["subagents"]),
        ),
        own_models=(_model_choice(own), _model_choice(defaults)),
        read_paths=real(*entry.read_paths),
        allow_workspaces=real(*entry.allow_workspaces),
    )


def _with_restrictions(agent: Agent, levels: list[openclaw.Level], report: KeyReport) -> Agent:
    return attrs.evolve(agent, restrictions=openclaw.combine(levels, agent.is_sandboxed, report))


def _model_choice(block: dict[str, Any]) -> ModelChoice:
    setting = block.get("model", {})
    return msgspec.convert(
        {"primary": setting} if isinstance(setting, str) else setting, ModelChoice
    )


def _check_allowlists(agents: list[Agent], report: KeyReport) -> None:
    known = {"*", *(agent.id for agent in agents if agent.id)}
    for agent in agents:
        for listed in agent.subagents.allow_agents or ():
            if listed in known:
                continue
            if not AGENT_ID.fullmatch(listed):
                raise report.error("allowAgents", f'"{listed}" must match {AGENT_ID.pattern}')
            report.warnings.append(
                f'allowAgents lists "{listed}", which is not configured and runs on the defaults'
            )


def _check_acp(document: Document, report: KeyReport) -> None:
    acp = document.acp
    for name in acp.agents:
        if not AGENT_ID.fullmatch(name):
            raise report.error(f"acp.agents.{name}", f"the id must match {AGENT_ID.pattern}")
    for name in (*acp.allowed_agents, acp.default_agent or "") if acp.enabled else ():
        if name and name.strip().lower() not in ("*", *acp.agents):
            report.warnings.append(f'acp names "{name}", but acp.agents has no command for it')


def _check_aliases(document: Document, report: KeyReport) -> None:
    owners: dict[str, str] = {}
    for name, entry in document.agents.defaults.models.items():
        if entry.alias and (owner := owners.setdefault(entry.alias.lower(), name)) != name:
            path = f"agents.defaults.models.{name}.alias"
            raise report.error(path, f'"{entry.alias}" is already the alias of {owner}')


def _secrets(
    document: Document, providers: Mapping[str, Provider], environ: Mapping[str, str]
) -> set[str]:
    def in_table(table: Mapping[str, object]) -> Iterator[object]:
        for name, value in table.items():
            if isinstance(value, str) and any(word in name.lower() for word in _SECRET_WORDS):
                yield value.removeprefix("Bearer ")

    channels = document.channels
    found: list[object] = [environ.get(name) for name in _SECRET_VARIABLES]
    found += [document.server.token, *(confined.token for confined in document.server.tokens)]
    found.append(channels.slack and channels.slack.bot_token)
    found.append(channels.discord and channels.discord.token)
    found.append(channels.webhook and channels.webhook.secret)
    for provider in providers.values():
        found += [provider.api_key, *in_table(provider.headers)]
    for server in document.mcp.servers.values():
        found += [*in_table(server.headers), *in_table(server.env)]
    for agent in document.acp.agents.values():
        found += in_table(agent.env)
    texts = {value.strip() for value in found if isinstance(value, str) and "${" not in value}
    return texts - {""}
