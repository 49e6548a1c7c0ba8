"""Checks on the host's own code, as it is given to `open_supervisor`."""

from collections.abc import Iterable, Mapping
from typing import Any

from subagents.child.function import may_be_async
from subagents.errors import ConfigError


def check_host_code(arguments: Mapping[str, Any]) -> None:
    """`arguments` are any of those of `open_supervisor`, by name. Raises `ConfigError`."""
    tools = arguments.get("tools", ())
    if isinstance(tools, str) or not isinstance(tools, Iterable):
        raise ConfigError("tools must be a list of tools or functions")
    for name in ("models", "channels", "verifiers"):
        if (mapping := arguments.get(name)) is not None and not (
            isinstance(mapping, Mapping) and all(isinstance(key, str) for key in mapping)
        ):
            raise ConfigError(f"{name} must be a mapping by name")
    for name in ("on_announce", "approve", "credentials"):
        if (hook := arguments.get(name)) is not None and not callable(hook):
            raise ConfigError(f"{name} must be a function")
    for name in ("around_tool", "around_model"):
        if (hook := arguments.get(name)) is not None and not may_be_async(hook):
            raise ConfigError(f"{name} must be an async function of a request and proceed")
    for name, verifier in (arguments.get("verifiers") or {}).items():
        if not (callable(verifier) and name and name == name.strip() and name.isprintable()):
            raise ConfigError(f"verifiers: {name!r} must be a plain name, for a function")
