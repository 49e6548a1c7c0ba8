"""`open_supervisor`: puts the parts together, and takes them apart in order."""

import logging
import os
import tempfile
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import attrs
import msgspec
import trio

from subagents.channels.protocol import Channel
from subagents.channels.switchboard import Switchboard, open_switchboard
from subagents.child.attachments import SCRATCH_NAME
from subagents.child.function import JobFunction, checked_functions, summary_of
from subagents.child.hooks import ApprovalRequest, AroundModel, AroundTool, Hooks
from subagents.child.resources import GrantedTool, ResourceSpec
from subagents.child.worker import open_worker
from subagents.client.backends.local.backend import LocalBackend
from subagents.client.backends.local.owner import Owner
from subagents.client.backends.local.reloader import Reloader, load_prices_if_needed, log_warnings
from subagents.client.backends.remote.backend import ClientState
from subagents.client.backends.remote.whereabouts import Place
from subagents.client.backends.storage import DEFAULT_NAMESPACE, open_chosen_store
from subagents.client.handles.supervisor import Supervisor
from subagents.client.host_code import check_host_code
from subagents.client.remote_supervisor import real_folder
from subagents.client.requests import CallTool, ListTools
from subagents.client.session_tools import dispatch
from subagents.client.session_tools.host import ToolHost, ToolMemory
from subagents.client.session_tools.schemas import TOOLS, schema
from subagents.client.shared_supervisor import open_shared
from subagents.config.loading import ConfigSource, load_config
from subagents.config.settings import Config
from subagents.domain.runs import RunSpec
from subagents.domain.tenants import scoped_key
from subagents.domain.transcript import ToolCall
from subagents.env import current_env
from subagents.errors import ConfigError, StoreError, SupervisorClosed, missing_extra
from subagents.models.backends import has_local_engine
from subagents.models.prices import Prices
from subagents.models.protocol import Model
from subagents.policy.in_force import Policy
from subagents.policy.tool_names import (
    ASK_PARENT,
    BUILTIN_TOOLS,
    GRANTABLE_SESSION_TOOLS,
    ToolOrigin,
)
from subagents.protocol import requests
from subagents.protocol.child_messages import FromChild, WatchText
from subagents.runloop import open_plain_nursery, run_blocking
from subagents.store.store import Store
from subagents.supervisor.actor import SupervisorActor
from subagents.supervisor.broadcast import Broadcast, Listener
from subagents.supervisor.host import Credentials, HostCode, VerifierFunction
from subagents.supervisor.leads import Leads
from subagents.supervisor.lease import watch_lease
from subagents.supervisor.outbox import Outbox, Sink
from subagents.supervisor.outcomes import Outcomes
from subagents.supervisor.services import Placement, Services
from subagents.tools.decorator import tool
from subagents.tools.shell.sandbox.support import unenforceable
from subagents.tools.tool import Tool
from subagents.tools.toolbox import check_settings
from subagents.workplaces.worktrees import Worktrees, open_worktrees

# A shared process that finds the store free calls `open_supervisor` again, with this as `shared`.
_AS_OWNER: Any = object()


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
    runtimes: Mapping[str, JobFunction] | None = None,
    credentials: Credentials | None = None,
    database: str | None = None,
    namespace: str = DEFAULT_NAMESPACE,
    standby: bool = False,
    shared: bool = False,
    around_tool: AroundTool | None = None,
    around_model: AroundModel | None = None,
    verifiers: Mapping[str, VerifierFunction] | None = None,
) -> AsyncIterator[Supervisor]:
    """Run a supervisor for the length of an `async with` block, and give its `Supervisor`.

    Leaving the block waits for unfinished runs, except those that wait for an answer, a `resume` or
    their `start_at`, and tries each pending announce once more. With state only in memory, it first
    denies the questions, kills the paused runs and waits for the delayed ones.

    Cancellation or an exception instead stops the runs within five seconds, and they resume at the
    next open. The exception comes out as itself, not in a group.

    Args:
        config: The path of a JSON5 file, or a mapping of the same shape.
        state_dir: The folder that keeps the state, from which unfinished runs resume and pending
            announces are delivered. With neither this nor `database`, state is in memory.
        tools: Your `Tool`s or functions, which children get beside the built-in tools.
        models: Your own `Model`s, by `provider/model` name. The first is the default if the config
            names none.
        on_announce: Is given each `Announce`. Returning acknowledges it, and if it raises it is
            tried again. It may be async, and otherwise must not block.
        approve: Is given an `ApprovalRequest` before each tool call. True allows the call, and
            False or a reason denies it. It may be async, and otherwise must not block.
        channels: Your own `Channel`s, by name.
        tracer_provider: An OpenTelemetry one, to record runs, model calls and tool calls as spans.
        runtimes: Async functions that take a `Job`, by name. A spawn's `runtime` chooses one as its
            child, and what that returns is the result.
        credentials: Is given the tenant and the provider's name before each model call, and returns
            the key to use, or None for the config's. A tenant gets that only with `sharedKeys`.
        database: A PostgreSQL URL, to keep the state in. `state_dir` then holds only local files.
        namespace: Which of that database's stores to use.
        standby: Wait here until that namespace has no owner, and then take it over.
        shared: Let any number of processes open this store. The first owns it, and runs the
            children, tools, hooks and `on_announce`. The others are its clients, as with `connect`,
            and one takes over when it stops. Leaving a shared block doesn't wait for runs: it
            suspends them for the next owner.
        around_tool: An async function of each call's `ApprovalRequest` and `proceed`, which returns
            the text or `ToolOutput` to use. `await proceed()` runs the tool, at most once, and
            gives its `ToolOutput`. `proceed(arguments)` runs it with others. If the hook raises,
            the call gets an error result.
        around_model: An async function of each `ModelRequest` and `proceed`, which returns the
            `AssistantTurn` to use. `await proceed(request)` sends one, and streams its text only
            with `stream=True`. If the hook raises an error of its own, the run fails.
        verifiers: Functions of an `Outcome` and a `ToolContext`, by name, for a spawn's `verify`.
            True accepts the result, and text tells the child what is wrong.

    Raises `ConfigError` for a bad config or argument, `StateDirInUse` if another supervisor has the
    store, and `StoreError` if that can't be opened.
    """
    arguments = dict(locals())
    check_host_code(arguments)
    loaded = await run_blocking(load_config, config)
    if credentials is not None:
        loaded = attrs.evolve(loaded, expects_tenants=True)
    if shared:  # so that an older worker can't fail a newer one's runs
        loaded = attrs.evolve(loaded, leaves_runs_waiting=True)
    folder = real_folder(state_dir)
    resources = _resource_spec(loaded, folder, tools, models or {}, checked_functions(runtimes))
    resources = attrs.evolve(resources, hooks=Hooks(around_tool, around_model))
    if shared and shared is not _AS_OWNER:
        place = Place(state_dir=folder, database=database, namespace=namespace)
        as_owner: Any = arguments | {
            "shared": _AS_OWNER,
            "standby": False,
            "tools": resources.tools,
        }
        # This also imports the built-in tools now, which would otherwise slow a takeover.
        await run_blocking(check_settings, loaded)
        state = ClientState(loaded, await _stand_in(resources, verifiers or {}))
        async with open_shared(place, state, partial(open_supervisor, **as_owner)) as supervisor:
            yield supervisor
        return
    log_warnings(loaded, [own.name for own in resources.tools])
    _warn_of_hidden_workspace(loaded, folder)
    actor, prices = current_env().part(SupervisorActor)(), Prices(loaded)

    async def call_session_tool(spec: RunSpec, call: ToolCall) -> str:
        caller = requests.Caller(
            scoped_key(spec.tenant, spec.session_key), spec.agent_id, inside_child=True
        )
        await has_opened.wait()  # a resumed child may be quicker than the open
        answer = await backend.within(spec.tenant).call(CallTool(caller, call.name, call.arguments))
        return msgspec.json.encode(answer.reply).decode()

    has_opened = trio.Event()
    async with (
        _open_listener(tracer_provider) as listener,
        open_switchboard(loaded, channels or {}) as switchboard,
        open_chosen_store(
            loaded, folder, database, namespace, standby, bool(shared), actor.mailbox
        ) as store,
        open_plain_nursery() as nursery,
    ):
        host = HostCode(
            approve,
            switchboard.open_thread,
            call_session_tool,
            credentials,
            verifiers=dict(verifiers or {}),
        )
        has_sinks = bool(on_announce or switchboard.channels)
        sink_for = partial(_sink_for, switchboard, on_announce) if has_sinks else None
        policy = await _policy(resources, prices, switchboard.thread_problem, host)
        open_services = partial(
            _open_services,
            resources,
            actor,
            store,
            host,
            sink_for,
            listener,
            folder is not None,
        )
        services: Services = await nursery.start(actor.serve, policy, open_services)
        functions = {name: summary_of(own) for name, own in resources.functions.items()}
        host_tools = tuple(own.name for own in resources.tools)
        reloader = Reloader(actor, store, policy, prices, host_tools, config)
        owner = Owner(
            actor,
            services,
            policy,
            prices,
            folder,
            switchboard,
            reloader,
            functions,
            host_tools,
            resources.hooks,
        )
        backend = LocalBackend(owner)
        has_opened.set()
        try:
            try:
                if has_sinks:
                    services.outbox.restore(await store.read(lambda reader: reader.pending_ids()))
                yield Supervisor(backend)
                await owner.drain()
            finally:
                await _close(owner)
        except BaseException as error:
            # After a crash the nursery is about to raise the cause, which should come out alone.
            if not (actor.crashed and _follows_from_a_crash(error)):
                raise


async def _stand_in(
    resources: ResourceSpec, verifiers: Mapping[str, VerifierFunction]
) -> Callable[[Any], Any]:
    """Answers `ListTools` and `ListHostTools` from our own config, while there is no owner."""
    unused: Any = None
    host = HostCode(None, unused, unused, None, verifiers=dict(verifiers))
    policy = await _policy(resources, Prices(resources.config), unused, host)
    functions = {name: summary_of(own) for name, own in resources.functions.items()}

    def answer(request: Any) -> Any:
        if not isinstance(request, ListTools):
            return tuple(own.name for own in resources.tools)
        tools = ToolHost(unused, policy, functions, ToolMemory())
        return dispatch.schemas(tools, request.caller, request.style)

    return answer


def _follows_from_a_crash(error: BaseException) -> bool:
    """Whether this is only what the host's calls raise after a crash, perhaps in a group."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_follows_from_a_crash, error.exceptions))
    return isinstance(error, SupervisorClosed | StoreError | trio.Cancelled)


async def _close(owner: Owner) -> None:
    if lease := owner.services.store.lease:
        lease.hurry()
    try:
        with trio.CancelScope(shield=True), suppress(SupervisorClosed):
            await owner.suspend(None if owner.is_durable else 0)
    except StoreError as error:  # raising it would hide why the block was left
        logging.getLogger("subagents.store").error(
            "%s; they resume from their last stored step", error
        )
    finally:
        owner.actor.close()


@asynccontextmanager
async def _open_services(
    resources: ResourceSpec,
    actor: SupervisorActor,
    store: Store,
    host: HostCode,
    sink_for: Callable[[object], Sink | None] | None,
    listener: Listener | None,
    is_durable: bool,
    nursery: trio.Nursery,
) -> AsyncIterator[Services]:
    post = actor.mailbox.post
    if store.lease:
        nursery.start_soon(watch_lease, store.lease, actor.mailbox)
    async with (
        open_worktrees(resources.config, resources.scratch, is_durable) as worktrees,
        _open_placement(resources, nursery, post, worktrees) as placement,
    ):
        watchers = Broadcast(lambda on: placement.send(WatchText(on)), listener)
        outbox = Outbox(store, nursery, sink_for, resources.config.redact)
        yield Services(store, placement, Leads(post), outbox, Outcomes(), watchers, host, worktrees)


def _warn_of_hidden_workspace(config: Config, state_dir: Path | None) -> None:
    workspaces = {agent.workspace or config.current_dir for agent in config.agents.values()}
    if state_dir and str(state_dir) in workspaces:
        logging.getLogger("subagents.config").warning(
            "%s is both the state directory and a workspace, so file tools can't reach "
            "anything in it; keep the state in a folder of its own",
            state_dir,
        )


def _resource_spec(
    config: Config,
    state_dir: Path | None,
    tools: Iterable[Tool | Callable[..., Any]],
    models: Mapping[str, Model],
    functions: Mapping[str, JobFunction],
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
    granted = [GrantedTool(schema(name), TOOLS[name].as_passed) for name in GRANTABLE_SESSION_TOOLS]
    return ResourceSpec(
        config, list(own.values()), dict(models), scratch, protected, granted, functions
    )


async def _policy(
    resources: ResourceSpec,
    prices: Prices,
    thread_problem: Callable[[str | None], str | None],
    host: HostCode,
) -> Policy:
    config = resources.config
    await load_prices_if_needed(config, prices)
    origins: dict[str, ToolOrigin] = dict.fromkeys(BUILTIN_TOOLS, "builtin")
    origins |= dict.fromkeys((*TOOLS, ASK_PARENT), "session")
    origins |= {own.name: own.origin for own in resources.tools}
    return Policy(
        config=config,
        host_models=tuple(resources.models),
        has_local_engine=has_local_engine(),
        tools=origins,
        has_price=prices.knows,
        price=prices.cost,
        load_prices=prices.load,
        thread_problem=thread_problem,
        has_approve_hook=host.approve is not None,
        has_credentials_hook=host.credentials is not None,
        # On a cluster it is each worker that knows what its machine can do.
        unenforceable=(lambda _: None) if config.document.cluster.ray else unenforceable,
        functions=tuple(resources.functions),
        verifiers=tuple(host.verifiers),
        hooks=resources.hooks.names,
        leaves_runs_waiting=config.leaves_runs_waiting,
        host_tools=tuple(own.name for own in resources.tools),
    )


def _open_placement(
    resources: ResourceSpec,
    nursery: trio.Nursery,
    post: Callable[[FromChild], None],
    worktrees: Worktrees,
) -> AbstractAsyncContextManager[Placement]:
    if resources.config.document.cluster.ray is None:
        return current_env().part(open_worker)(resources, nursery, post, worktrees)
    from subagents.cluster.placement import open_cluster

    return open_cluster(resources, nursery, post)


@asynccontextmanager
async def _open_listener(tracer_provider: object) -> AsyncIterator[Listener | None]:
    if tracer_provider is None:
        yield None
        return
    if not find_spec("opentelemetry"):
        raise ConfigError(missing_extra("tracer_provider", "otel"))
    from subagents.telemetry import span_recorder

    with closing(span_recorder(tracer_provider)) as recorder:
        yield recorder


def _sink_for(switchboard: Switchboard, on_announce: Sink | None, route: object) -> Sink | None:
    return (switchboard.sink_for(route) if route else None) or on_announce
