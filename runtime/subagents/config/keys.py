"""Checks a config against the schema key by key, so that each fault has its full key path."""

import difflib
from collections.abc import Iterable
from functools import cache
from typing import Any

import attrs
import msgspec
from msgspec import inspect

from subagents.config.schema import (
    AgentBase,
    Agents,
    BudgetSettings,
    Document,
    McpServer,
    Sandbox,
    SandboxLimits,
    SandboxNetwork,
    SessionsSpawn,
    Subagents,
    ToolFilter,
    ToolLists,
    Web,
)
from subagents.config.settings import UNSET_VARIABLE
from subagents.errors import ConfigError

_ACCEPTED_WITHOUT_EFFECT = {
    "maxSpawnDepth": "sub-agents never spawn sub-agents",
    "delegationMode": "the tools' descriptions say when to delegate",
    "announceTimeoutMs": "an announce is retried until it is acknowledged",
}
# Ignoring a misspelling of one of these would leave a child with more than was meant.
_RESTRICTING = frozenset(
    {"allow", "deny", "ask", "profile", "tools", "exec", "enabled", "toolFilter", "include"}
    | {"exclude", "sandbox", "mode", "workspace", "workspaceAccess", "subagents", "visibility"}
    | {"permissionMode", "allowedAgents", "tenants", "limits"}
    | {"budget", "usd", "usdPerDay", "tokens", "turns", "allowAgents", "allowModels"}
    | {"runTimeoutSeconds", "maxRunTimeoutSeconds"}
)
# Where the keys of these sections belong. They are easily written too far out.
_HOMES = {
    AgentBase: "agents.defaults",
    Subagents: "agents.defaults.subagents",
    BudgetSettings: "agents.defaults.subagents.budget",
    ToolLists: "tools",
}
# Restrictions that are easily written in the wrong section: where found, which, and their home.
_STRAYS: tuple[tuple[type | tuple[type, ...], tuple[str, ...], str], ...] = (
    (Sandbox, SandboxLimits.__struct_encode_fields__, "sandbox.limits"),
    (Sandbox, SandboxNetwork.__struct_encode_fields__, "sandbox.network"),
    ((Document, Agents, AgentBase), ("workspaceAccess",), "sandbox"),
    ((Document, Agents), ("modelPolicy",), "agents.defaults"),
    (ToolLists, ("security",), "tools.exec"),
    (McpServer, ToolFilter.__struct_encode_fields__, "toolFilter"),
)
# These look like switches, but aren't. Each names the tool that it was meant to turn off.
_NOT_SWITCHES = {Web: "web_fetch", SessionsSpawn: "sessions_spawn"}
# What other products call the lists in `tools`.
_OTHER_NAMES = {
    **dict.fromkeys(("disallow", "disallowed", "disallowedtools", "block", "denylist"), "deny"),
    **dict.fromkeys(("allowed", "allowedtools", "allowlist"), "allow"),
    **dict.fromkeys(("requireapproval", "needsapproval", "confirm"), "ask"),
}
# These blocks hold only keys of ours, so an unknown one there is a mistake.
_STRICT = ("subagents", "tenants", "limits", "network")
# OpenClaw's own keys that are a letter away from one of ours, and mean something else.
_NOT_MISSPELT = (".model", ".models", ".compaction.mode")
# Inspecting the schema takes far longer than checking a config against it.
_type_info = cache(inspect.type_info)


@attrs.define
class KeyReport:
    """What checking one config found: the keys that have no effect, and what to warn of."""

    source: str
    ignored: list[str] = attrs.Factory(list)
    warnings: list[str] = attrs.Factory(list)

    def check(self, raw: Any, kind: Any = Document, path: str = "") -> None:
        """Note the keys that we ignore, and raise for a bad value or a mistyped key of ours."""
        self._walk(raw, _type_info(kind), path and f".{path}", strict=False)

    def error(self, path: str, problem: str) -> ConfigError:
        return ConfigError(f"{self.source}: {path.lstrip('.') or 'top level'}: {problem}")

    def _walk(self, value: Any, kind: inspect.Type, path: str, strict: bool) -> None:
        for option in kind.types if isinstance(kind, inspect.UnionType) else [kind]:
            if isinstance(option, inspect.StructType) and isinstance(value, dict):
                self._walk_section(value, option, path, strict)
            elif isinstance(option, inspect.DictType) and isinstance(value, dict):
                for key, item in value.items():
                    self._walk(item, option.value_type, f"{path}.{key}", strict)
            elif isinstance(option, inspect.VarTupleType) and isinstance(value, list):
                for index, item in enumerate(value):
                    self._walk(item, option.item_type, f"{path}[{index}]", strict)

    def _walk_section(
        self, section: dict[str, Any], kind: inspect.StructType, path: str, strict: bool
    ) -> None:
        fields = {field.encode_name: field.type for field in kind.fields}
        for key, value in section.items():
            here = f"{path}.{key}"
            if key in fields:
                self._walk(value, fields[key], here, strict or key in _STRICT)
            elif home := _home_of(key, kind.cls):
                self._ignore_misplaced(here, key, home)
            elif not strict:
                self._ignore(here, str(key), fields.keys() - section.keys())
                self._refuse_lost_restriction(here, str(key), section, kind.cls)
            elif key in _ACCEPTED_WITHOUT_EFFECT:
                self.warnings.append(f"{here[1:]} has no effect: {_ACCEPTED_WITHOUT_EFFECT[key]}")
            else:
                nearest = difflib.get_close_matches(str(key), fields, n=1)
                hint = f'did you mean "{nearest[0]}"?' if nearest else f"use {', '.join(fields)}"
                raise self.error(here, f"unknown key; {hint}")
        try:
            msgspec.convert(section, kind.cls, strict=False)
        except msgspec.ValidationError as error:
            problem, _, where = str(error).partition(" - at `$")
            where = where.rstrip("`")
            if unset := UNSET_VARIABLE.search(str(section.get(where[1:]))):
                problem = f"the environment variable {unset[1]} is not set"
            elif choices := _choices(fields.get(where[1:])):
                problem += f" (use {', '.join(choices)})"
            raise self.error(path + where, problem) from None
        except UnicodeError:
            raise self.error(path, "it has a lone surrogate") from None

    def _ignore_misplaced(self, path: str, key: str, home: str) -> None:
        if key in _RESTRICTING:
            raise self.error(path, f"it would have no effect here; move it to {home}.{key}")
        self.warnings.append(f"{path[1:]} is ignored; did you mean {home}.{key}?")
        self.ignored.append(path[1:])

    def _refuse_lost_restriction(
        self, path: str, key: str, section: dict[str, Any], found_in: type
    ) -> None:
        """Raise if a key that we would ignore is a restriction in other words, or holds one."""
        value = section.get(key)
        if issubclass(found_in, ToolLists) and (meant := _OTHER_NAMES.get(folded_key(key))):
            raise self.error(path, f'unknown key; did you mean "{meant}"?')
        if found_in is Sandbox and key == "enabled" and value and "mode" not in section:
            raise self.error(path, 'unknown key; set mode to "all"')
        if found_in in _NOT_SWITCHES and key == "enabled" and value is False:
            raise self.error(path, f'unknown key; put "{_NOT_SWITCHES[found_in]}" in tools.deny')
        for kinds, keys, home in _STRAYS:
            if issubclass(found_in, kinds) and key in keys:
                raise self.error(path, f"it would have no effect here; move it to {home}.{key}")
        if found_in is Agents and isinstance(value, dict) and _RESTRICTING & value.keys():
            homes = f"agents.defaults or agents.entries.{key}"
            raise self.error(path, f"it would have no effect here; move it to {homes}")
        if buried := _buried_restriction(path, key, value):
            self._ignore_misplaced(*buried, "agents.defaults")

    def _ignore(self, path: str, key: str, unset: Iterable[str]) -> None:
        if not path.endswith(_NOT_MISSPELT) and (meant := nearest_key(key, unset)):
            if meant in _RESTRICTING:
                raise self.error(path, f'unknown key; did you mean "{meant}"?')
            self.warnings.append(f'{path[1:]} is ignored; did you mean "{meant}"?')
        self.ignored.append(path[1:])


def _buried_restriction(path: str, key: str, value: Any) -> tuple[str, str] | None:
    """The path and the name of a block like an agent's `sandbox` or `subagents`, at any depth."""
    if not isinstance(value, dict):
        return None
    name = nearest_key(key, ("sandbox", "subagents"))
    if name == "sandbox" and value.get("mode") in ("all", "non-main"):
        return path, name
    if name == "subagents" and _RESTRICTING & value.keys() & {*Subagents.__struct_encode_fields__}:
        return path, name
    inner = (_buried_restriction(f"{path}.{k}", str(k), v) for k, v in value.items())
    return next(filter(None, inner), None)


def _home_of(key: str, found_in: type) -> str | None:
    """Where a key of ours belongs, if it was found at the top level or among the agents."""
    is_agent = issubclass(found_in, AgentBase)
    if not (is_agent or found_in in (Document, Agents)):
        return None
    if is_agent and key == "maxConcurrent":  # OpenClaw's own, for its main agents
        return None
    if key == "tools":
        return "agents.defaults" if found_in is Agents else None
    homes = (home for kind, home in _HOMES.items() if key in kind.__struct_encode_fields__)
    return next(homes, None)


def folded_key(key: str) -> str:
    """The key without its case or separators, so that its spellings compare equal."""
    return key.strip().lower().replace("_", "").replace("-", "")


def nearest_key(written: str, keys: Iterable[str]) -> str | None:
    """The key that this is a spelling or a likely misspelling of."""
    spellings = {folded_key(key): key for key in keys}
    nearest = difflib.get_close_matches(folded_key(written), spellings, n=1, cutoff=0.85)
    swapped = (key for key in spellings.values() if is_respelt(written, key))
    return spellings[nearest[0]] if nearest else next(swapped, None)


def is_respelt(written: str, key: str) -> bool:
    """Whether they differ only in case, in separators, or by two neighbouring letters swapped."""
    ours = folded_key(key)
    swaps = (ours[:i] + ours[i + 1] + ours[i] + ours[i + 2 :] for i in range(len(ours) - 1))
    return folded_key(written) in (ours, *swaps)


def _choices(kind: inspect.Type | None) -> list[str]:
    if isinstance(kind, inspect.UnionType):
        return [choice for option in kind.types for choice in _choices(option)]
    return [str(value) for value in kind.values] if isinstance(kind, inspect.LiteralType) else []
