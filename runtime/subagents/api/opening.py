"""`open_supervisor`: puts the parts together, and takes them apart in order."""

import logging
import os
import tempfile
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import trio

from subagents.api.engine import Engine
from subagents.api.supervisor import Supervisor
from subagents.channels.protocol import Channel
from subagents.channels.switchboard import Switchboard, open_switchboard
from subagents.child.attachments import SCRATCH_NAME
from subagents.child.resources import ResourceSpec
from subagents.child.worker import open_worker
from subagents.config.files import user_path
from subagents.config.loading import ConfigSource, load_config
from subagents.config.settings import Config
from subagents.domain.runs import RunSpec
from subagents.domain.text import one_line
from subagents.domain.transcript import ToolCall
from subagents.errors import ConfigError, SupervisorClosed
from subagents.events import Event
from subagents.models.backends import has_local_engine
from subagents.models.prices import Prices
from subagents.models.protocol import Model
from subagents.policy.admission import Policy
from subagents.policy.models import ModelCatalog
from subagents.policy.tools import BUILTIN_TOOLS, ToolOrigin, list_warnings
from subagents.protocol import requests
from subagents.runloop import open_plain_nursery, run_blocking
from subagents.session_tools import dispatch
from subagents.session_tools.schemas import TOOLS
from subagents.store.writer import open_store
from subagents.supervisor.actor import OpenPlacement, SupervisorActor
from subagents.supervisor.state import ApprovalRequest, Host, Sink
from subagents.tools.decorator import tool
from subagents.tools.tool import Tool

log = logging.getLogger("subagents.config")


@asynccontextmanager
async def open_supervisor(
    config: ConfigSource = None,
    *,
    state_dir: str | os.PathLike[str] | None = None,
    tools: Iterable[Tool | Callable[..., Any]] = (),
    models: Mapping[str, Model] | None = None,
    on_announce: Sink | None = None,
    approve: Callable[[ApprovalRequest], Awaitable[bool | str] | bool | str] | None = None,
    channels: Mapping[str, Channel] | None = None,
    tracer_provider: object = None,
) -> AsyncIterator[Supervisor]:
    """Run a supervisor for the length of an `async with` block.

    `config` is the path of a JSON5 file, or a mapping of the same shape. With no `state_dir`,
    state is in memory; with one, unfinished runs resume and pending announces are delivered.
    `tools` are offered to children, beside the built-in ones. `models` maps `provider/model` names
    to the host's own models. `on_announce` acknowledges an announce by returning, and is tried
    again if it raises. `approve` is asked before each tool call: True allows it, and False or a
    reason denies it. `channels` adds chat services by name. With an OpenTelemetry
    `tracer_provider`, runs, model calls and tool calls are recorded as spans.

    Leaving the block waits for live runs, and tries each pending announce once more. Cancellation
    or an exception instead stops the runs, within five seconds, to resume at the next open; the
    exception comes out as itself.

    Raises `ConfigError`, `StateDirInUse`, or `StoreError`.
    """
    loaded = await run_blocking(load_config, config)
    folder = None if state_dir is None else Path(os.path.realpath(user_path(state_dir)))
    kit = _kit_spec(loaded, folder, tools, models or {})
    for warning in (*loaded.warnings, *list_warnings(loaded, [own.name for own in kit.tools])):
        log.warning("%s", one_line(loaded.redact(warning), 1000))
    actor = SupervisorActor()
    async with (
        _open_listener(tracer_provider) as listener,
        open_switchboard(loaded, channels or {}) as switchboard,
        open_store(folder, actor.mailbox.post) as store,
        open_plain_nursery() as nursery,
    ):
        engine = Engine(loaded, folder, actor, Prices(loaded), switchboard)
        host = Host(
            sink_for=partial(_sink_for, switchboard, on_announce),
            has_sinks=bool(on_announce or switchboard.channels),
            approve=approve,
            open_thread=switchboard.open_thread,
            call_session_tool=partial(_call_for_child, engine),
            listener=listener,
        )
        policy = await _policy(kit, engine)
        await nursery.start(actor.serve, policy, host, store, _placement(kit))
        try:
            yield Supervisor(engine)
            await actor.ask(requests.Drain(), cancellable=True)
        except SupervisorClosed:
            if not actor.crashed:  # otherwise the nursery is about to raise the cause
                raise
        finally:
            try:
                with trio.CancelScope(shield=True), suppress(SupervisorClosed):
                    await actor.ask(requests.Suspend())
            finally:
                actor.close()


def _kit_spec(
    config: Config,
    state_dir: Path | None,
    tools: Iterable[Tool | Callable[..., Any]],
    models: Mapping[str, Model],
) -> ResourceSpec:
    own: dict[str, Tool] = {}
    for given in tools:
        made = given if isinstance(given, Tool) else tool(given)
        if made.name in TOOLS:
            raise ConfigError(f'tools: "{made.name}" is the name of a session tool')
        if own.setdefault(made.name, made) is not made:
            raise ConfigError(f'tools: two are named "{made.name}"')
    for name, model in models.items():
        if "/" not in name.strip("/") or not name.isprintable():
            raise ConfigError(f'models: "{name}" must have the form provider/model')
        if not hasattr(model, "complete"):
            raise ConfigError(f'models: "{name}" is not a Model, as it has no `complete` method')
    if state_dir:
        scratch, protected = state_dir / SCRATCH_NAME, [*config.files, str(state_dir)]
    else:
        temporary = Path(os.path.realpath(tempfile.gettempdir()))
        scratch, protected = temporary / f"subagents-{uuid.uuid4().hex}", [*config.files]
    return ResourceSpec(config, list(own.values()), dict(models), scratch, protected)


async def _policy(kit: ResourceSpec, engine: Engine) -> Policy:
    config, prices = kit.config, engine.prices
    agents = (config.defaults, *config.agents.values())
    if any(
        (a.subagents.budget.usd, a.subagents.budget.usd_per_day) != (None, None) for a in agents
    ):
        await prices.load()
    origins: dict[str, ToolOrigin] = dict.fromkeys(BUILTIN_TOOLS, "builtin")
    origins |= dict.fromkeys(TOOLS, "session")
    origins |= {own.name: own.origin for own in kit.tools}
    return Policy(
        config=config,
        models=ModelCatalog(config, tuple(kit.models), has_local_engine()),
        tools=origins,
        sandbox_problem=lambda: engine.actor.state.placement.sandbox_problem,
        has_price=prices.knows,
        thread_problem=engine.switchboard.thread_problem,
    )


def _placement(kit: ResourceSpec) -> OpenPlacement:
    if kit.config.document.cluster.ray is None:
        return partial(open_worker, kit)
    from subagents.cluster.placement import open_cluster

    return partial(open_cluster, kit)


@asynccontextmanager
async def _open_listener(tracer_provider: object) -> AsyncIterator[Callable[[Event], None] | None]:
    if tracer_provider is None:
        yield None
        return
    from subagents.telemetry import span_recorder

    with closing(span_recorder(tracer_provider)) as recorder:
        yield recorder


def _sink_for(switchboard: Switchboard, on_announce: Sink | None, route: object) -> Sink | None:
    return switchboard.sink_for(route) or on_announce


async def _call_for_child(engine: Engine, spec: RunSpec, call: ToolCall) -> str:
    caller = requests.Caller(spec.session_key, spec.agent_id, inside_child=True)
    reply = await dispatch.call(engine, caller, call.name, call.arguments)
    return msgspec.json.encode(reply).decode()
