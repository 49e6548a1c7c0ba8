"""`--app module:name`: a host's own arguments for `open_supervisor`, given to a command."""

import importlib
import inspect
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, redirect_stdout
from pathlib import Path
from typing import Any, Self, TypeVar

import attrs

from subagents.cli.flags import NO_DATABASE, DatabaseFlags
from subagents.client.host_code import check_host_code
from subagents.client.lifespan import open_supervisor
from subagents.config.loading import load_config
from subagents.config.settings import Config
from subagents.errors import ConfigError, describe
from subagents.tools.decorator import tool
from subagents.tools.tool import Tool

Flags = TypeVar("Flags", bound=DatabaseFlags)

# The rest of an app's arguments are its code. These say where and how to open, as flags do.
_SETTINGS = ("config", "state_dir", "database", "namespace", "standby", "shared", "loop")


@attrs.frozen
class App:
    """A flag wins over the app's argument of the same name. With no `name`, there is no app."""

    name: str | None = None
    _arguments: Mapping[str, Any] = attrs.Factory(dict)

    @property
    def models(self) -> tuple[str, ...]:
        return tuple(self._arguments.get("models") or ())

    @property
    def tool_names(self) -> list[str]:
        given = self._arguments.get("tools", ())
        return [(own if isinstance(own, Tool) else tool(own)).name for own in given]

    @property
    def has_sink(self) -> bool:
        return self._arguments.get("on_announce") is not None

    @property
    def is_standby(self) -> bool:
        return bool(self._arguments.get("standby"))

    def without_sink(self) -> Self:
        """For a command that hands over the results itself."""
        return attrs.evolve(self, arguments={**self._arguments, "on_announce": None})

    def config(self, flag: str | Path | None) -> Config:
        """A command may open any host's store, so it leaves alone the runs that it can't run."""
        loaded = load_config(flag or self._arguments.get("config"))
        return attrs.evolve(loaded, leaves_runs_waiting=True)

    def store(self, state_dir: Path | None, flags: Flags) -> tuple[Path | None, Flags]:
        """The state directory and the database."""
        own = self._arguments
        if flags.database is None and own.get("database"):
            flags = attrs.evolve(flags, database=own["database"])
        if flags.database and flags.namespace == NO_DATABASE.namespace and "namespace" in own:
            flags = attrs.evolve(flags, namespace=own["namespace"])
        return state_dir or (Path(own["state_dir"]) if own.get("state_dir") else None), flags

    @asynccontextmanager
    async def code(self) -> AsyncIterator[dict[str, Any]]:
        """Its tools, models and hooks, as arguments that can be used under trio."""
        code = {name: value for name, value in self._arguments.items() if name not in _SETTINGS}
        if not code or self._arguments.get("loop") == "trio":
            yield code
            return
        from subagents.aio.background import on_background_loop

        async with on_background_loop(code) as bridged:
            yield bridged


NO_APP = App()


def load_app(name: str | None) -> App:
    """Raises `ConfigError`."""
    if name is None:
        return NO_APP
    module, _, attribute = name.partition(":")
    if not (module and attribute):
        raise ConfigError("--app takes module:name, as in: --app host:app")
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr):  # standard output is for results, or an MCP client
            found = getattr(importlib.import_module(module), attribute)
            found = found() if inspect.isroutine(found) else found
    except Exception as error:
        raise ConfigError(f"--app {name}: {describe(error)}") from None
    if not isinstance(found, Mapping):
        raise ConfigError(
            f"--app {name} must be a mapping of open_supervisor's arguments, or a plain function "
            f"that returns one, not {type(found).__name__}"
        )
    _check(name, found)
    return App(name, {**found, "tools": list(found["tools"])} if "tools" in found else found)


def _check(name: str, given: Mapping[str, Any]) -> None:
    known = inspect.signature(open_supervisor).parameters
    if unknown := [key for key in given if key not in known and key not in _SETTINGS]:
        raise ConfigError(f'--app {name}: open_supervisor has no argument "{unknown[0]}"')
    if given.get("loop", "asyncio") not in ("asyncio", "trio"):
        raise ConfigError(f'--app {name}: "loop" is "asyncio" or "trio"')
    check_host_code(given)
