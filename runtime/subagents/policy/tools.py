"""Which tools a child, or a parent's model, may call."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache

from msgspec import Struct

from subagents.config.settings import Agent, Config, ToolLimit
from subagents.policy.tool_names import (
    ASK_PARENT,
    BUILTIN_TOOLS,
    FILE_TOOLS,
    GRANTABLE_SESSION_TOOLS,
    MCP_SEPARATOR,
    PARENT_ONLY_TOOLS,
    SESSION_TOOLS,
    ToolOrigin,
    denies,
    matches,
    server_prefix,
)

_PROFILES = {
    None: FILE_TOOLS,
    "minimal": (),
    "messaging": (),
    "coding": BUILTIN_TOOLS,
    "full": BUILTIN_TOOLS,
}


class ToolPolicy(Struct, frozen=True, cache_hash=True):
    """The config's rules for one agent's children, and the spawn's own narrowing (`only`)."""

    builtins: tuple[str, ...]
    allowlists: tuple[tuple[str, ...], ...]
    deny: tuple[str, ...]
    named: tuple[str, ...]
    session_tools: tuple[str, ...]
    sandboxed: bool
    only: tuple[str, ...] | None
    ask: tuple[str, ...] = ()

    def asks_before(self, name: str, origin: ToolOrigin, known: Collection[str] = ()) -> bool:
        """Whether an `ask` list covers a tool. It reads names as widely as `deny` does."""
        return denies(name, origin, self.ask, known)

    def permits(self, name: str, origin: ToolOrigin, known: Collection[str] = ()) -> bool:
        """A name among the `known` tools is never read as another product's name for ours."""
        if name in PARENT_ONLY_TOOLS or denies(name, origin, self.deny, known):
            return False
        if (name, origin) == ("process", "builtin"):
            return self.permits("exec", origin, known)  # it comes with exec, and never alone
        if self.only is not None and not matches(name, self.only):
            return False
        if not all(matches(name, allowed) for allowed in self.allowlists):
            return False
        if origin == "session":
            return name in self.session_tools
        if origin == "builtin":
            return name in self.builtins
        # Host and MCP tools run outside the sandbox, so they must be named: "*" isn't enough.
        return not self.sandboxed or matches(name, self.named)


@lru_cache(maxsize=256)
def tool_policy(
    config: Config,
    agent: Agent,
    only: tuple[str, ...] | None,
    models: tuple[str, ...] | None = None,
) -> ToolPolicy:
    """Join `tools`, the agent's `tools` and `tools.subagents.tools`. Every level can take away.

    A limit for one provider binds a run with any of its `models`, or every run if those are None.
    """
    tools = config.document.tools
    for_children = tools.subagents.tools
    levels = (tools, agent.tools, for_children)
    listed = [name for level in levels for name in (*level.allow, *level.also_allow)]
    named = tuple(name for name in listed if name.strip("* "))
    # `tools.allow` is written for the parent, so only the children's own list grants these.
    granted = {name.strip().lower() for name in (*for_children.allow, *for_children.also_allow)}
    session_tools = [n for n in GRANTABLE_SESSION_TOOLS if {n, "group:sessions"} & granted]
    sandboxed = agent.is_sandboxed
    limits = [
        limit
        for limit in _limits(config, agent)
        if limit.binds != "parent" and _is_for(limit, models)
    ]

    profile = _PROFILES[agent.tools.profile or tools.profile]
    builtins = {name for name in BUILTIN_TOOLS if name in profile or matches(name, named)}
    for limit in limits:
        if limit.profile:
            kept = (*_PROFILES[limit.profile], *limit.allow, *limit.also_allow)
            builtins = {name for name in builtins if matches(name, kept)}
    if not tools.web.fetch.enabled or (sandboxed and not matches("web_fetch", named)):
        builtins.discard("web_fetch")
    if sandboxed and agent.sandbox.workspace_access != "rw":
        builtins -= {"write", "edit"}
    return ToolPolicy(
        builtins=tuple(name for name in BUILTIN_TOOLS if name in builtins),
        allowlists=tuple(limit.allow + limit.also_allow for limit in limits if limit.allow),
        deny=tuple(name for limit in limits for name in limit.deny),
        named=named,
        session_tools=(*session_tools, *({ASK_PARENT} & granted)),
        sandboxed=sandboxed,
        only=only,
        ask=tuple(name for limit in limits for name in limit.ask),
    )


@lru_cache(maxsize=256)
def withheld_from_parent(config: Config, agent: Agent) -> dict[str, str]:
    """The session tools that this agent's model may not call, each with the key that says so."""
    withheld: dict[str, str] = {}
    for limit in _limits(config, agent):
        if limit.binds == "children":
            continue
        allowed = limit.allow and limit.allow + limit.also_allow
        # A list that names no tool of the parent's was written for the children.
        is_for_parent = any(matches(name, allowed) for name in PARENT_ONLY_TOOLS)
        for name in SESSION_TOOLS:
            # Only a child's call can wait for an approval, so `ask` is `deny` to a parent.
            if denies(name, "session", limit.deny + limit.ask, ()) or (
                is_for_parent and not matches(name, allowed)
            ):
                withheld.setdefault(name, limit.path)
    return withheld


def list_warnings(config: Config, host_tools: Collection[str] = ()) -> list[str]:
    """The entries of tool lists that don't do what they seem to."""
    limits = dict.fromkeys(limit for agent in config.all_agents for limit in _limits(config, agent))
    return [warning for limit in limits for warning in _warnings(config, limit, host_tools)]


def _warnings(config: Config, limit: ToolLimit, host_tools: Collection[str]) -> Iterator[str]:
    known: dict[str, ToolOrigin] = dict.fromkeys(BUILTIN_TOOLS, "builtin")
    known |= dict.fromkeys((*SESSION_TOOLS, ASK_PARENT), "session")
    known |= dict.fromkeys(host_tools, "host")
    prefixes = [server_prefix(server).lower() for server in config.document.mcp.servers]
    if limit.binds != "children" and (
        lost := [name for name in SESSION_TOOLS if denies(name, "session", limit.ask, ())]
    ):
        yield (
            f"{limit.path}.ask: a parent can't be made to wait, so it loses {', '.join(lost)}; "
            "tools.subagents.tools.ask binds only children"
        )
    for key, entries in (
        ("allow", limit.allow),
        ("alsoAllow", limit.also_allow),
        ("deny", limit.deny),
        ("ask", limit.ask),
    ):
        unmatched = []
        for entry in entries:
            if any(matches(name, (entry,)) for name in known):
                continue
            if any(may_match(entry, prefix) for prefix in prefixes):
                continue
            meant = [name for name, origin in known.items() if denies(name, origin, (entry,), ())]
            # Any tool of a server's, or the one that the entry ends with.
            endings = ("x", entry.rpartition(MCP_SEPARATOR)[2])
            meant += [
                f"{p}*" for p in prefixes for e in endings if denies(p + e, "mcp", (entry,), ())
            ]
            if not meant:
                unmatched.append(f'"{entry}"')
            elif key == "ask":
                if "(" in entry:
                    yield f'{limit.path}.ask: "{entry}" asks before every call of {meant[0]}'
            elif key != "deny":
                yield f'{limit.path}.{key}: "{entry}" allows nothing; did you mean "{meant[0]}"?'
            elif "(" in entry:
                yield f'{limit.path}.deny: "{entry}" can\'t be applied here, so {meant[0]} is off'
        if unmatched:
            yield f"{limit.path}.{key}: no tool here matches {', '.join(unmatched)}"


def may_match(pattern: str, prefix: str) -> bool:
    """Whether `pattern` could cover a name that starts with this lower-case prefix."""
    head, *wild = re.split(r"[*?\[]", pattern.strip().lower())
    return head.startswith(prefix) or (bool(wild) and prefix.startswith(head))


def _limits(config: Config, agent: Agent) -> list[ToolLimit]:
    tools = config.document.tools
    return [
        ToolLimit.of("tools", tools),
        ToolLimit.of(f"agents.{agent.id}.tools", agent.tools),
        ToolLimit.of("tools.subagents.tools", tools.subagents.tools, binds="children"),
        *agent.restrictions.tool_limits,
    ]


def _is_for(limit: ToolLimit, models: tuple[str, ...] | None) -> bool:
    if limit.model is None or models is None:
        return True
    return any(limit.model in (name.lower(), name.lower().partition("/")[0]) for name in models)
