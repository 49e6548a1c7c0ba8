"""OpenClaw's keys that limit or move a child and have no place in our schema.

A key that we can't enforce turns off what it would have limited, with a warning. None grants more.
A key is removed from the raw config as it is read, so that it isn't also reported as ignored.
"""

from collections.abc import Iterator
from typing import Any, Literal

import attrs

from subagents.config.importers.block import Block
from subagents.config.keys import KeyReport
from subagents.config.schema import AgentTools, Count, Duration
from subagents.config.settings import Restrictions, ToolLimit

Names = tuple[str, ...]

_CONTAINER_LIMITS = ("memory", "memorySwap", "cpus", "pidsLimit", "ulimits", "user")
# These lists belong under the top-level `tools`, but people also write them under an agent.
_AGENTS_OTHER_LISTS: dict[str, Literal["children", "sandboxed"]] = {
    "tools.subagents.tools": "children",
    "sandbox.tools": "sandboxed",
}
_CONTAINER_PROFILES = ("seccompProfile", "apparmorProfile")
# For each key of `tools.exec`, the values that let a command run here with nobody asked.
_EXEC_UNRESTRICTED = {
    "security": ("full",),
    "mode": ("full",),
    "ask": ("off",),
    "host": ("auto", "gateway"),
}
# The values that ask about a command that is on no allowlist. We keep none, so they ask about all.
_EXEC_ASKS = {"mode": ("ask", "auto"), "ask": ("always", "on-miss")}


@attrs.define
class Level:
    """What one level of the config restricts: the top, the agents' defaults, or one agent.

    `settings` holds what a lower level overrides, each value with its key path.
    """

    limits: list[ToolLimit] = attrs.Factory(list)
    settings: dict[str, tuple[Any, str]] = attrs.Factory(dict)

    def take(self, name: str, block: Block, keys: str, kind: Any) -> None:
        if (value := block.take(keys, kind)) is not None:
            self.settings[name] = value, block.where(keys)


def take_top_level(top: Block) -> Level:
    level = _take_tool_keys(top, own_timeout=False)
    _tighten_settings(top)
    if (allowed := top.take("tools.gatewayPolicy.allow", Names)) is not None:
        level.limits.append(
            ToolLimit("tools.gatewayPolicy", allowed, deny=() if allowed else ("*",))
        )
    if actions := top.take("tools.gatewayPolicy.actions", dict[str, Any]):
        top.fail_closed("tools.gatewayPolicy.actions", "the tools that it names are off")
        level.limits.append(ToolLimit("tools.gatewayPolicy.actions", deny=tuple(actions)))
    if denied := top.take("gateway.tools.deny", Names):
        top.fail_closed("gateway.tools.deny", "it binds every parent, not only those over HTTP")
        level.limits.append(ToolLimit("gateway.tools", deny=denied, binds="parent"))
    if top.take(keys := "tools.web.fetch.ssrfPolicy.blockedHostnames", Names):
        top.fail_closed(keys, "web_fetch is off")
        level.limits.append(ToolLimit(keys, deny=("web_fetch",)))
    rules = top.take("session.sendPolicy.rules", tuple[dict[str, Any], ...]) or ()
    if "deny" in (top.take("session.sendPolicy.default", str), *(r.get("action") for r in rules)):
        top.fail_closed("session.sendPolicy", "sessions_send is off")
        level.limits.append(ToolLimit("session.sendPolicy", deny=("sessions_send",)))
    for section in ("session", "channels.discord", "channels.slack"):
        for switch in ("enabled", "spawnSessions", "spawnSubagentSessions"):
            if top.take(keys := f"{section}.threadBindings.{switch}", bool) is False:
                level.settings["no_threads"] = True, keys
    return level


def take_agent_level(agent: Block, top: Block, *, is_defaults: bool = False) -> Level:
    level = _take_tool_keys(agent, own_timeout=True)
    if (targets := agent.take("tools.agentToAgent.send", Names)) is not None and "*" not in targets:
        _cap_visibility(top, agent, "tools.agentToAgent.send", "agent")
    if agent.take(keys := "tools.web.fetch.enabled", bool) is False:
        level.limits.append(ToolLimit(agent.where(keys), deny=("web_fetch",)))
    for keys, binds in _AGENTS_OTHER_LISTS.items():
        if (lists := agent.take_lists(keys)) != AgentTools():
            level.limits.append(_limit(agent.where(keys), lists, binds=binds))
    if is_defaults:
        lists = agent.take_lists("tools")
        level.limits.append(_limit(agent.where("tools"), lists))
        if lists.also_allow or lists.profile in ("coding", "full"):
            agent.report.warnings.append(
                f"{agent.where('tools')} only takes tools away; turn them on under `tools`"
            )
    level.take("runtime", agent, "runtime.type", str)
    level.take("acp_agent", agent, "runtime.acp.agent", str)
    level.take("acp_cwd", agent, "runtime.acp.cwd", str)
    level.take("models", agent, "modelPolicy.allow", Names)
    if agent.take(keys := "modelPolicy.deny", Names):
        raise agent.report.error(agent.where(keys), "unknown key; list the others in allow")
    level.take("backend", agent, "sandbox.backend", str)
    for key in (*_CONTAINER_LIMITS, *_CONTAINER_PROFILES):
        level.take("container", agent, f"sandbox.docker.{key}", Any)
    if agent.take("sandbox.sessionToolsVisibility", str) not in (None, "all"):
        _cap_visibility(top, agent, "sandbox.sessionToolsVisibility", "tree")
    return level


def combine(levels: list[Level], sandboxed: bool, report: KeyReport) -> Restrictions:
    """One agent's restrictions, from its levels, the top first."""
    settings = {name: found for level in levels for name, found in level.settings.items()}
    limits = [limit for level in levels for limit in level.limits]
    limits = [limit for limit in limits if sandboxed or limit.binds != "sandboxed"]
    restricted = list(_exec_restrictions(settings, sandboxed))
    # Only these say that a command which isn't on the allowlist may be approved.
    asks_on_miss = any(value in ("on-miss", *_EXEC_ASKS["mode"]) for *_, value in restricted)
    for name, where, value in restricted:
        if value in _EXEC_ASKS.get(name, ()) or (value == "allowlist" and asks_on_miss):
            limits.append(ToolLimit(where, binds="children", ask=("exec",)))
            continue
        limits.append(ToolLimit(where, deny=("exec",)))
        if value != "deny":
            report.warnings.append(f"{where} can't be applied here, so exec is off")

    def value_of(name: str) -> Any:
        return settings[name][0] if name in settings else None

    refusal, is_acp = None, value_of("runtime") == "acp"
    if value_of("runtime") not in (None, "embedded", "subagent", "acp"):
        refusal = f"{settings['runtime'][1]} can't be applied here"
    elif is_acp and value_of("acp_cwd"):
        refusal = f"{settings['acp_cwd'][1]} can't be applied here (set the agent's cwd instead)"
    if refusal:
        report.warnings.append(f"{refusal}, so that agent can't be spawned")
    return Restrictions(
        tool_limits=tuple(limits),
        exec_seconds=value_of("exec_seconds"),
        allowed_models=value_of("models") or None,
        refusal=refusal,
        acp_agent=(value_of("acp_agent") or "").strip().lower() if is_acp else None,
        threads_off_by=settings["no_threads"][1] if "no_threads" in settings else None,
    )


def _exec_restrictions(
    settings: dict[str, tuple[Any, str]], sandboxed: bool
) -> Iterator[tuple[str, str, Any]]:
    """The settings, each with its key path and value, under which a command may not simply run."""
    for name, unrestricted in _EXEC_UNRESTRICTED.items():
        value, where = settings.get(name, (unrestricted[0], ""))
        never_asks = value == "on-miss" and settings.get("security", ("",))[0] == "full"
        if not (value in unrestricted or never_asks or (value == "sandbox" and sandboxed)):
            yield name, where, value
    if sandboxed:
        if "container" in settings:
            yield "container", settings["container"][1], None
        if "backend" in settings and settings["backend"][0] not in ("docker", "podman"):
            yield "backend", settings["backend"][1], None


def _take_tool_keys(block: Block, *, own_timeout: bool) -> Level:
    """The keys that `tools` and an agent's `tools` have in common."""
    level = Level()
    for name in _EXEC_UNRESTRICTED:
        level.take(name, block, f"tools.exec.{name}", str)
    for key in ("timeoutSeconds", "timeoutSec") if own_timeout else ("timeoutSeconds",):
        level.take("exec_seconds", block, f"tools.exec.{key}", Duration)
    if block.take(keys := "tools.exec.enabled", bool) is False:
        level.limits.append(ToolLimit(block.where(keys), deny=("exec",)))
    block.take("tools.fs.workspaceOnly", bool)  # the file tools never leave it anyway
    if (lists := block.take_lists("tools.sandbox.tools")) != AgentTools():
        level.limits.append(_limit(block.where("tools.sandbox.tools"), lists, binds="sandboxed"))
    for model, lists in block.take_named_lists("tools.byProvider").items():
        path = block.where(f"tools.byProvider.{model}")
        level.limits.append(_limit(path, lists, model=model.strip().lower()))
    for sender, lists in block.take_named_lists("tools.toolsBySender").items():
        keys = f"tools.toolsBySender.{sender}"
        level.limits.append(_limit(block.where(keys), lists))
        if sender != "*" and (lists.allow or lists.deny or lists.ask):
            block.fail_closed(keys, "it binds everyone")
    return level


def _limit(path: str, lists: AgentTools, **others: str) -> ToolLimit:
    return ToolLimit.of(path, lists, profile=lists.profile, **others)


def _tighten_settings(top: Block) -> None:
    """Rewrite the keys that have the same effect as a setting of ours into that setting."""
    if (cap := top.take("tools.web.fetch.maxCharsCap", Count)) is not None:
        chars = min(cap, top.take("tools.web.fetch.maxChars", Count) or cap)
        web = top.raw.setdefault("tools", {}).setdefault("web", {})
        web.setdefault("fetch", {})["maxChars"] = chars
    apart = top.take("tools.agentToAgent.enabled", bool) is False
    if "*" not in (top.take("tools.agentToAgent.allow", Names) or ("*",)) or apart:
        _cap_visibility(top, top, "tools.agentToAgent", "agent")
    for name, server in top.raw.get("mcp", {}).get("servers", {}).items():
        if Block(server, f"mcp.servers.{name}", top.report).take("disabled", bool):
            server["enabled"] = False


def _cap_visibility(top: Block, block: Block, keys: str, widest: str) -> None:
    order = ["self", "tree", "agent", "all"]
    sessions = top.raw.get("tools", {}).get("sessions", {})
    if order.index(sessions.get("visibility", "tree")) > order.index(widest):
        sessions["visibility"] = widest
        block.fail_closed(keys, f'tools.sessions.visibility is "{widest}"')
