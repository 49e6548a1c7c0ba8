"""Which tools a child may call."""

from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from subagents.config.settings import Agent, Config

ToolOrigin = Literal["builtin", "host", "mcp", "session"]

FILE_TOOLS = ("read", "write", "edit", "glob", "grep")
BUILTIN_TOOLS = (*FILE_TOOLS, "exec", "web_fetch")
GRANTABLE_SESSION_TOOLS = ("sessions_list", "sessions_history", "sessions_send")
PARENT_ONLY_TOOLS = ("sessions_spawn", "subagents", "agents_list")
MCP_SEPARATOR = "__"

_GROUPS = {
    "group:fs": FILE_TOOLS,
    "group:runtime": ("exec",),
    "group:web": ("web_fetch",),
    "group:sessions": GRANTABLE_SESSION_TOOLS,
}
_PROFILES = {
    None: FILE_TOOLS,
    "minimal": (),
    "messaging": (),
    "coding": BUILTIN_TOOLS,
    "full": BUILTIN_TOOLS,
}


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """Whether a name, a glob or a group among `patterns` covers this tool, ignoring case."""
    name = name.lower()
    for written in patterns:
        pattern = written.strip().lower()
        if name in _GROUPS.get(pattern, ()) or fnmatchcase(name, pattern):
            return True
    return False


class ToolPolicy(Struct, frozen=True, cache_hash=True):
    """The config's rules for one agent's children, and the spawn's own narrowing (`only`)."""

    builtins: tuple[str, ...]
    allowlists: tuple[tuple[str, ...], ...]
    deny: tuple[str, ...]
    named: tuple[str, ...]
    session_tools: tuple[str, ...]
    sandboxed: bool
    only: tuple[str, ...] | None

    def permits(self, name: str, origin: ToolOrigin) -> bool:
        if name in PARENT_ONLY_TOOLS or matches(name, self.deny):
            return False
        if self.only is not None and not matches(name, self.only):
            return False
        if not all(matches(name, allowed) for allowed in self.allowlists):
            return False
        if origin == "session":
            return name in self.session_tools
        if origin == "builtin":
            return name in self.builtins
        # These run outside the sandbox, so a bare "*" isn't enough to let them through it.
        return not self.sandboxed or matches(name, self.named)


@lru_cache(maxsize=256)
def tool_policy(config: Config, agent: Agent, only: tuple[str, ...] | None) -> ToolPolicy:
    """Join `tools`, the agent's `tools` and `tools.subagents.tools`. Every level can take away."""
    tools = config.document.tools
    for_children = tools.subagents.tools
    levels = (tools, agent.tools, for_children)
    listed = [name for level in levels for name in (*level.allow, *level.also_allow)]
    named = tuple(name for name in listed if name.strip("* "))
    # `tools.allow` is written for the parent, so only the children's own list grants these.
    granted = {name.strip().lower() for name in (*for_children.allow, *for_children.also_allow)}
    sandboxed = agent.sandbox.mode != "off"

    profile = _PROFILES[agent.tools.profile or tools.profile]
    builtins = {name for name in BUILTIN_TOOLS if name in profile or matches(name, named)}
    if not tools.web.fetch.enabled or (sandboxed and not matches("web_fetch", named)):
        builtins.discard("web_fetch")
    if sandboxed and agent.sandbox.workspace_access != "rw":
        builtins -= {"write", "edit"}
    return ToolPolicy(
        builtins=tuple(name for name in BUILTIN_TOOLS if name in builtins),
        allowlists=tuple(level.allow + level.also_allow for level in levels if level.allow),
        deny=tuple(name for level in levels for name in level.deny),
        named=named,
        session_tools=tuple(n for n in GRANTABLE_SESSION_TOOLS if {n, "group:sessions"} & granted),
        sandboxed=sandboxed,
        only=only,
    )
