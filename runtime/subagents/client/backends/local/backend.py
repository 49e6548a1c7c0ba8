"""The local backend: it checks who asks, and passes each request to the function for it."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import attrs

from subagents.child.hooks import INSIDE_CHILD
from subagents.client import introductions, queries, requests
from subagents.client.backend import (
    Asking,
    EventFilter,
    EventStream,
    Instant,
    Query,
    Request,
    check_authority,
    narrowed,
    not_found,
)
from subagents.client.backends.local import controls, erasure, greetings, groups, status, waits
from subagents.client.backends.local.owner import Owner, marked_if_child
from subagents.client.backends.local.run_events import follow
from subagents.client.requests import RunRef
from subagents.client.session_tools import dispatch
from subagents.client.session_tools.host import ToolHost
from subagents.client.session_tools.targets import resolve
from subagents.config.settings import Config
from subagents.domain.announce import message_from
from subagents.domain.output_types import OutputTypes
from subagents.domain.runs import SESSION_IDLE_SECONDS, route_data
from subagents.domain.tenants import checked_tenant
from subagents.domain.text import storable
from subagents.domain.views import WaitEnding
from subagents.protocol import requests as mail
from subagents.runloop import new_id, wall_time
from subagents.store.wait_endings import EndWait
from subagents.supervisor.outcomes import StillEnding

T = TypeVar("T")


@attrs.define(eq=False)
class LocalBackend:
    """A `Backend` whose supervisor is in this process."""

    owner: Owner
    scope: str | None = None
    has_config = True

    @property
    def config(self) -> Config:
        return self.owner.policy.config

    @property
    def state_dir(self) -> Path | None:
        return self.owner.state_dir

    @property
    def output_types(self) -> OutputTypes:
        return self.owner.services.host.output_types

    def now(self) -> float:
        return wall_time()

    def within(self, tenant: str | None) -> "LocalBackend":
        return LocalBackend(self.owner, narrowed(self.scope, tenant))

    def call(self, request: Request[T]) -> Awaitable[T]:
        check_authority(request, self.scope, INSIDE_CHILD.get())
        result: Awaitable[T] = HANDLERS[type(request)](self.owner, self.scope, request)
        return result

    def call_now(self, request: Instant[T]) -> T:
        check_authority(request, self.scope, INSIDE_CHILD.get())
        result: T = HANDLERS[type(request)](self.owner, self.scope, request)
        return result

    async def query(self, query: Query[T]) -> T:
        check_authority(query, self.scope, INSIDE_CHILD.get())
        handler = HANDLERS.get(type(query), status.from_store)
        return cast("T", await handler(self.owner, self.scope, query))

    def events(self, wanted: EventFilter) -> EventStream:
        if wanted.run_id is not None:
            return follow(self.owner.services, self.scope, storable(wanted.run_id), wanted)
        return self.owner.services.watchers.subscribe(wanted.buffer, wanted.text, self.scope)


Scope = str | None
Handler = Callable[[Owner, Scope, Any], T]
HANDLERS: dict[type, Handler[Any]] = {}


def _serve(kind: type[Asking[T]], handler: Handler[Awaitable[T]]) -> None:
    HANDLERS[kind] = handler


def _serve_now(kind: type[Instant[T]], handler: Handler[T]) -> None:
    HANDLERS[kind] = handler


async def _spawn(owner: Owner, scope: Scope, spawn: requests.Spawn) -> RunRef:
    return await owner.spawn(await owner.prepare(scope, spawn.caller, spawn.options))


async def _continue(owner: Owner, _: Scope, request: requests.Continue) -> RunRef:
    caller = marked_if_child(request.caller)
    message = mail.Continue(caller, request.session_key, request.text)
    while isinstance(answer := await owner.actor.ask(message), StillEnding):
        await answer.ticket.outcome.wait()  # Here the caller can cancel, as Git may take long.
    return owner.ref_to(answer)


async def _open_run(owner: Owner, scope: Scope, request: requests.OpenRun) -> RunRef:
    row = await owner.row(request.run_id, scope)  # one that is held may have been erased since
    return await owner.ref_to_stored(row.spec)


async def _find_run(owner: Owner, _: Scope, find: requests.FindRun) -> RunRef:
    spec = await resolve(_tool_host(owner, find.caller), find.caller, find.target, owned=True)
    return await owner.ref_to_stored(spec)


async def _open_in_thread(
    owner: Owner, scope: Scope, request: requests.OpenRunInThread
) -> RunRef | None:
    thread, now = storable(owner.switchboard.thread_key(request.route)), wall_time()
    row = await owner.read(lambda reader: reader.run_in_thread(thread), scope)
    if row is None or row.archived or row.erased:
        return None
    if row.ended_at is not None and now - row.ended_at >= SESSION_IDLE_SECONDS:
        return None
    return await owner.ref_to_stored(row.spec)


async def _steer(owner: Owner, scope: Scope, steer: requests.Steer) -> bool:
    spec = await owner.spec(steer.run_id, scope)
    return bool(await owner.actor.ask(mail.Steer(spec, steer.text, steer.interrupt)))


async def _kill(owner: Owner, scope: Scope, kill: requests.Kill) -> bool:
    return await owner.kill(await owner.spec(kill.run_id, scope))


async def _settle(owner: Owner, scope: Scope, settle: requests.Settle) -> bool:
    whose, question_id = settle.requester, storable(settle.question_id)
    if whose is None and not await owner.read(lambda r: r.has_question(question_id), scope):
        raise not_found("question", question_id)
    return bool(await owner.actor.ask(mail.Settle(whose, question_id, settle.verdict, settle.text)))


async def _end_wait(owner: Owner, _: Scope, end: requests.EndWait) -> WaitEnding:
    operation = EndWait(end.requester, end.wait_id, end.run_ids, end.ending)
    return await owner.services.store.write(operation)


def _mark_heard(owner: Owner, _: Scope, heard: requests.MarkHeard) -> None:
    if not owner.services.outbox.has_sink(route_data(heard.route)):
        owner.services.outbox.acknowledge_soon(heard.requester, heard.run_id)


async def _acknowledge(owner: Owner, scope: Scope, request: requests.Acknowledge) -> None:
    if request.requester is not None:
        await owner.services.outbox.acknowledge(request.requester, request.ids)
        return
    found = await owner.read(lambda reader: reader.recipients(map(storable, request.ids)), scope)
    for requester, ids in found.items():
        await owner.services.outbox.acknowledge(requester, tuple(ids))


async def _post_message(owner: Owner, _: Scope, post: requests.PostMessage) -> None:
    announce = message_from(post.caller.key, post.requester, post.route, post.text, new_id())
    await owner.services.outbox.post(announce)


async def _call_tool(owner: Owner, scope: Scope, call: requests.CallTool) -> requests.ToolAnswer:
    host = _tool_host(owner, call.caller, call.handover)
    if call.from_program:
        host = attrs.evolve(host, programs_backend=LocalBackend(owner, scope))
    reply = await dispatch.call(host, call.caller, call.name, call.arguments, call.from_program)
    return requests.ToolAnswer(reply, host.taken)


def _list_tools(owner: Owner, _: Scope, request: requests.ListTools) -> list[dict[str, Any]]:
    return dispatch.schemas(_tool_host(owner, request.caller), request.caller, request.style)


def _tool_host(
    owner: Owner, caller: mail.Caller, handover: requests.Handover | None = None
) -> ToolHost:
    backend = LocalBackend(owner, caller.tenant or "")
    return ToolHost(backend, owner.policy, owner.functions, owner.tool_memory, handover)


def _note_session(owner: Owner, _: Scope, note: requests.NoteSession) -> None:
    sessions, caller = owner.tool_memory.sessions, note.caller
    if caller.route or caller.key not in sessions:
        sessions[caller.key] = (caller, wall_time())


async def _erase(owner: Owner, _: Scope, request: requests.EraseTenant) -> None:
    await erasure.erase_tenant(owner, checked_tenant(request.tenant))


async def _await_rest(owner: Owner, *_: object) -> None:
    await owner.actor.ask(mail.Drain(), cancellable=True)


def _outlast_outages(owner: Owner, *_: object) -> None:
    owner.services.store.reads_outlast_outages = True


_serve(requests.Spawn, _spawn)
_serve(requests.SpawnGroup, groups.spawn_group)
_serve(requests.RetryGroup, groups.retry_group)
_serve(requests.Continue, _continue)
_serve(requests.OpenRun, _open_run)
_serve(requests.FindRun, _find_run)
_serve(requests.OpenRunInThread, _open_in_thread)
_serve(requests.Steer, _steer)
_serve(requests.Kill, _kill)
_serve(requests.Pause, controls.pause)
_serve(requests.PauseAll, controls.pause_all)
_serve(requests.UpdateRun, controls.update_run)
_serve(requests.UpdateGroup, controls.update_group)
_serve(requests.Fork, controls.fork)
_serve(requests.Settle, _settle)

_serve(requests.AwaitOutcome, waits.await_outcome)
_serve(requests.AwaitEnds, waits.await_ends)
_serve(requests.AwaitMembers, waits.await_members)
_serve(requests.AwaitAnnounces, waits.await_announces)
_serve(requests.Collect, waits.collect)
_serve(requests.EndWait, _end_wait)
_serve_now(requests.EndHandover, waits.end_handover)
_serve_now(requests.MarkHeard, _mark_heard)
_serve(requests.Acknowledge, _acknowledge)
_serve(requests.PostMessage, _post_message)

_serve(requests.CallTool, _call_tool)
_serve_now(requests.ListTools, _list_tools)
_serve_now(requests.ListHostTools, lambda owner, *_: owner.host_tools)
_serve_now(requests.NoteSession, _note_session)

_serve(requests.Reload, lambda owner, _, reload: owner.reloader.reload(reload.source))
_serve(requests.AwaitReload, lambda owner, _, wait: owner.reloader.count_above(wait.seen))
_serve(requests.EraseTenant, _erase)
_serve(requests.AwaitRest, _await_rest)
_serve_now(requests.OutlastOutages, _outlast_outages)
_serve(requests.Suspend, lambda owner, _, suspend: owner.suspend(suspend.grace))

_serve(queries.GetLoad, status.load)
_serve(queries.GetRequests, status.model_requests)
_serve(queries.GetGauges, status.gauges)
_serve(queries.ListUnheard, status.unheard)

_serve(introductions.Greet, greetings.greet)
_serve(introductions.GetGroupLimit, greetings.group_limit)
_serve(introductions.FindBearer, greetings.bearer)
_serve(introductions.Advertise, greetings.advertise)
