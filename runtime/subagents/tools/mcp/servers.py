"""The configured MCP servers as sources of tools, each started for a tenant, a run or all."""

import re
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any

import attrs
import trio

from subagents.bounded_cache import BoundedCache
from subagents.config.settings import Config
from subagents.domain.schemas import ToolSchema
from subagents.errors import ConfigError, ToolError
from subagents.policy.tool_names import matches, server_prefix
from subagents.policy.tools import ToolPolicy, may_match
from subagents.tools.arguments import ArgumentReader
from subagents.tools.attempt import AttemptScope
from subagents.tools.mcp.instance import ListedTool, Listing, McpInstance
from subagents.tools.tool import Tool, ToolContext, ToolOutput, attempt_of

RETRY_SECONDS = 30

_MAX_NAME = 64
_STOP_SECONDS = 3
# For each server. Without a limit, every tenant that ever called it would keep a process.
_MAX_IDLE_TENANTS = 32
_RESTARTED = (
    "[The MCP server was started again, so what it held from your earlier calls is gone.]\n"
)


class McpSource:
    """One server of the config.

    Its `standing` instance lists the tools that runs start with. With the scope "shared", all runs
    call that one. With "tenant", those that have no tenant do, and each tenant gets another. With
    "run", the first to call takes it, and each later one gets a new instance.
    """

    def __init__(self, name: str, config: Config, nursery: trio.Nursery) -> None:
        self.name = name
        self.prefix = server_prefix(name)
        self.settings = config.document.mcp.servers[name]
        self._new_instance = partial(McpInstance, name, config, nursery)
        self.standing = self._new_instance(None)
        self._nursery = nursery
        # The one that was used longest ago comes first.
        self._of_tenants: dict[str, McpInstance] = {}
        self._callers = Counter[str]()
        self._tools = BoundedCache[Listing, tuple[Tool, ...]](16)

    def start(self) -> bool:
        """Start the server if a new run needs that, and say whether the run should wait for it.

        Only an optional server's first start is waited for, so a broken one delays runs once.
        """
        instance = self.standing
        if self.settings.required:
            if instance.listing is None or self.settings.scope != "run":
                instance.start()
            return True
        if instance.listing is None and instance.failed_at is not None:
            if trio.current_time() >= instance.failed_at + RETRY_SECONDS:
                instance.start()
            return False
        if instance.listing is None:
            instance.start()
        return instance.failed_at is None

    async def use_by(self, attempt: AttemptScope, tenant: str | None) -> "McpUse":
        """The same for each call of an attempt. Any instance of its own ends with the attempt."""
        return await attempt.hold(self, partial(_open_use, self, attempt, tenant))

    def take_instance(self) -> McpInstance:
        """An instance that has served no call, and is now the caller's to stop."""
        taken, self.standing = self.standing, self._new_instance(self.standing.listing)
        return taken

    @contextmanager
    def instance_of(self, tenant: str) -> Iterator[McpInstance]:
        """The tenant's own instance, which its next runs get too. It starts at its first call."""
        if tenant not in self._of_tenants:
            self._of_tenants[tenant] = self._new_instance(self.standing.listing)
        self._callers[tenant] += 1
        try:
            yield self._of_tenants[tenant]
        finally:
            self._callers -= Counter([tenant])
            if tenant in self._of_tenants:
                self._of_tenants[tenant] = self._of_tenants.pop(tenant)
            idle = [each for each in self._of_tenants if each not in self._callers]
            for each in idle[:-_MAX_IDLE_TENANTS]:
                self.forget(each)

    def forget(self, tenant: str) -> None:
        """Stop the tenant's instance, with all that it holds."""
        if instance := self._of_tenants.pop(tenant, None):
            self._nursery.start_soon(instance.stop)

    def tools(self, listing: Listing) -> tuple[Tool, ...]:
        if (tools := self._tools.get(listing)) is None:
            tools = self._tools[listing] = self._wrap(listing)
        return tools

    def _wrap(self, listing: Listing) -> tuple[Tool, ...]:
        wanted = self.settings.tool_filter
        listed = [
            each
            for each in listing.tools
            if matches(each.name, wanted.include or ("*",))
            and not matches(each.name, wanted.exclude)
        ]
        # Where calls change the server's state, as in a browser, reading it has an order too.
        ordered = not all(each.read_only for each in listed)
        tools: dict[str, Tool] = {}
        # The tools whose names are valid as they are come first, so they keep those names.
        listed.sort(key=lambda each: (_as_tool_name(each.name) != each.name, each.name))
        for each in listed:
            name = self.prefix + _as_tool_name(each.name)
            if len(name) > _MAX_NAME or name in tools:
                name = f"{name[: _MAX_NAME - 9]}_{zlib.crc32(each.name.encode()):08x}"
            tools[name] = Tool(
                ToolSchema(name, each.description, {"properties": {}} | each.parameters),
                partial(self._call, each),
                idempotent=each.read_only or each.idempotent,
                ordered=ordered,
                origin="mcp",
                parse=ArgumentReader(each.parameters).read_checked,
            )
        return tuple(tools.values())

    async def _call(
        self, tool: ListedTool, arguments: dict[str, Any], context: ToolContext
    ) -> ToolOutput:
        passed = ArgumentReader(tool.parameters).read_names(arguments)
        use = await self.use_by(attempt_of(context), context.tenant)
        return await use.call(tool.name, passed)


@attrs.define(eq=False)
class McpUse:
    """One attempt's use of one server.

    `own` is the instance that it has to itself, from its first call. `problem` says why the server
    was last found unavailable. `had_state` is whether the model has called an instance of its own.
    """

    source: McpSource
    _attempt: AttemptScope
    _until_end: ExitStack
    _tenant: str | None
    had_state: bool = False
    own: McpInstance | None = None
    problem: str | None = None
    _starts_seen: int = 0
    _tenant_instance: McpInstance | None = None

    @property
    def instance(self) -> McpInstance:
        return self.own or self._tenant_instance or self.source.standing

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolOutput:
        if self.own is None and self.source.settings.scope == "run":
            self.own = self.source.take_instance()
            # Leaving memory to wait would lose what the server holds.
            self._until_end.enter_context(self._attempt.keep_in_memory())
        elif self._tenant and not self._tenant_instance and self.source.settings.scope == "tenant":
            self._tenant_instance = self._until_end.enter_context(
                self.source.instance_of(self._tenant)
            )
        instance = self.instance
        try:
            output = await instance.call(name, arguments)
        except ToolError as error:
            self.problem = instance.problem
            raise ToolError(self._lost_state() + str(error)) from None
        return attrs.evolve(output, text=self._lost_state() + output.text)

    def _lost_state(self) -> str:
        """A line for the model, once, if its own server isn't the one that it called before."""
        if self.own is None or self.own.starts == self._starts_seen:
            return ""
        was_lost, self.had_state, self._starts_seen = self.had_state, True, self.own.starts
        return _RESTARTED if was_lost else ""


@asynccontextmanager
async def _open_use(
    source: McpSource, attempt: AttemptScope, tenant: str | None
) -> AsyncIterator[McpUse]:
    with ExitStack() as until_end:
        use = McpUse(source, attempt, until_end, tenant)
        try:
            yield use
        finally:
            if use.own:
                with trio.move_on_after(_STOP_SECONDS, shield=True):
                    await use.own.stop()


def may_serve(server: str, policy: ToolPolicy) -> bool:
    """False if `policy` rules out the server's tools whatever they are called."""
    prefix = server_prefix(server).lower()
    needed = [*policy.allowlists]
    needed += [policy.named] if policy.sandboxed else []
    needed += [] if policy.only is None else [policy.only]
    denied = matches(prefix, tuple(pattern for pattern in policy.deny if pattern.endswith("*")))
    return not denied and all(any(may_match(p, prefix) for p in listed) for listed in needed)


def sources_of(config: Config, nursery: trio.Nursery) -> list[McpSource]:
    """Servers run in `nursery`, and stop when it is cancelled. Raises `ConfigError`."""
    servers = config.document.mcp.servers
    sources = [McpSource(name, config, nursery) for name in servers if servers[name].enabled]
    owners: dict[str, str] = {}
    for source in sources:
        if (owner := owners.setdefault(source.prefix.lower(), source.name)) != source.name:
            raise ConfigError(f'mcp.servers: "{owner}" and "{source.name}" are too alike')
    return sources


def _as_tool_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)
