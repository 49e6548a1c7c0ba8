"""The host's handle on the supervisor."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Any

import msgspec

from subagents.client import queries, requests
from subagents.client.backend import Backend, EventFilter, EventStream, not_found, requester_named
from subagents.client.handles.checks import (
    check_finite,
    checked_count,
    checked_duration,
    checked_flag,
    checked_id,
    checked_limit,
)
from subagents.client.handles.group import Group
from subagents.client.handles.questions import QuestionMethods
from subagents.client.handles.requester import Requester
from subagents.client.handles.run import Run
from subagents.client.queries import Load
from subagents.config.loading import ConfigSource
from subagents.config.settings import Config
from subagents.domain import session_keys
from subagents.domain.metadata import checked_metadata
from subagents.domain.output import is_too_deep
from subagents.domain.runs import GROUP_RUNTIME, RunInfo, route_data
from subagents.domain.tenants import checked_tenant, scoped_key
from subagents.domain.transcript import Message
from subagents.domain.views import DailyUsage, RunSearch
from subagents.errors import ConfigError, InvalidRequest, NotFound
from subagents.policy.admission import checked_name
from subagents.protocol.requests import Caller

_LONGEST_GRACE = 1e9  # JSON has no infinity


class Supervisor(QuestionMethods):
    """What `open_supervisor` and `connect` give. It sees every requester's runs.

    After `connect` with a tenant's token, it sees only that tenant's. `pause`, `resume`, `reload`,
    `suspend` and `erase` then raise `Forbidden`, as they do inside a child.

    Its methods raise `InvalidRequest` for a bad argument, `SupervisorClosed` once the block is
    left, and `StoreError` if the store fails.
    """

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend, None)

    def _within(self, tenant: str | None) -> Backend:
        return self._backend if tenant is None else self._backend.within(checked_tenant(tenant))

    @property
    def config(self) -> Config:
        """The config in force. It can be given to `open_supervisor`; its fields aren't public.

        Raises `ConfigError` after `connect`, as the owner's has secrets and stays with the owner.
        """
        if not self._backend.has_config:
            raise ConfigError("a client doesn't have the owner's config; read it in the owner")
        return self._backend.config

    @property
    def state_dir(self) -> Path | None:
        """The state directory, or None if this process was given none."""
        return self._backend.state_dir

    def requester(
        self,
        key: str = "main",
        *,
        route: Any = None,
        model: str | None = None,
        tenant: str | None = None,
    ) -> Requester:
        """The `Requester` for one of the host's sessions, such as a chat or a job.

        Args:
            key: The session's name. In full it is `agent:<agent id>:<name>`, and a short one such
                as "main" belongs to the default agent.
            route: Any JSON data. It comes back on the announce of each child spawned through this
                handle.
            model: What the session itself runs on, for its children to inherit.
            tenant: Whose session it is. Nothing crosses from one tenant to another.

        Raises `InvalidRequest` for a malformed key or tenant, or a route that isn't JSON.
        """
        if not (isinstance(key, str) and isinstance(model, str | None)):
            raise InvalidRequest("the key and the model are names, as text")
        if route is not None:
            check_finite("the route", route)
        try:
            encoded = None if route is None else msgspec.json.encode(route).decode()
            if is_too_deep(route_data(encoded)):
                raise ValueError("it is nested too deeply")
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"the route must be JSON data: {error}") from None
        backend = self._within(tenant)
        key, agent_id = session_keys.parse(backend.config, key)
        caller = Caller(
            scoped_key(backend.scope, key), agent_id, encoded, checked_name("model", model)
        )
        backend.call_now(requests.NoteSession(caller))
        return Requester(self._backend, caller)

    async def get_run(self, run_id: str) -> Run:
        """The `Run` that has `run_id`, after a restart too.

        Raises `NotFound` if there is none. Cancelling changes nothing.
        """
        ref = await self._backend.call(requests.OpenRun(checked_id("run's id", run_id)))
        return Run(self._backend, ref)

    async def get_group(self, group_id: str) -> Group:
        """The `Group` that has `group_id`, after a restart too.

        Raises `NotFound` if there is none. Cancelling changes nothing.
        """
        group_id = checked_id("group's id", group_id)
        with suppress(NotFound):
            ref = await self._backend.call(requests.OpenRun(group_id))
            if ref.spec.runtime == GROUP_RUNTIME:
                return Group(self._backend, ref)
        raise not_found("group", group_id)

    async def runs(
        self,
        requester: str | None = None,
        *,
        recent_minutes: float = 30,
        limit: int = 1000,
        tenant: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> list[RunInfo]:
        """The unfinished runs, and then those that ended recently and aren't archived.

        Args:
            requester: Only this session's. It is one of the host's own, unless `tenant` is given.
            recent_minutes: How far back to look for runs that have ended.
            limit: The most unfinished runs, and the most ended ones, to return.
            tenant: Only this tenant's.
            metadata: Return instead the newest `limit` runs, of any age, that have all these pairs.

        Cancelling changes nothing.
        """
        backend = self._within(tenant)
        if not isinstance(requester, str | None):
            raise InvalidRequest("requester is a session's key, as text")
        whose = requester and requester_named(backend, requester)
        since = max(0, backend.now() - checked_duration("recent_minutes", recent_minutes) * 60)
        if pairs := checked_metadata(metadata):
            search = RunSearch(requester=whose or None, metadata=pairs, with_groups=False)
            records = await backend.query(queries.SearchRuns(search, checked_limit(limit)))
        else:
            records = await backend.query(queries.ListRuns(whose, checked_limit(limit), since))
        return [record.info for record in records]

    async def history(self, session_key: str) -> list[Message]:
        """The transcript so far of the child that has `session_key`. It is empty once erased.

        Raises `InvalidRequest` if there is no such child. Cancelling changes nothing.
        """
        return await self._backend.query(queries.GetHistory(checked_id("session key", session_key)))

    def events(self, *, buffer: int = 10_000, text: bool = True) -> EventStream:
        """An `EventStream` of every run's events from now on; see `subagents.events`.

        A reader more than `buffer` events behind loses the oldest and gets a `Missed`, so it never
        slows a run. If `text` is False, there is no `TextDelta`.
        """
        buffer, text = checked_count("buffer", buffer, least=0), checked_flag("text", text)
        return self._backend.events(EventFilter(buffer, text))

    async def load(self) -> Load:
        """How busy the supervisor is. Cancelling changes nothing."""
        return await self._backend.query(queries.GetLoad())

    async def usage(
        self, *, tenant: str | None = None, since: float | date | None = None
    ) -> list[DailyUsage]:
        """Tokens and cost by UTC day and model: those of one `tenant`, or by default everyone's.

        It begins with the day of `since`, which is a date, a datetime or seconds since the epoch. A
        call counts as soon as it is stored, and still does once its run is forgotten. Cancelling
        changes nothing.
        """
        return await self._within(tenant).query(queries.GetUsage(_seconds_of(since)))

    async def erase(self, *, tenant: str) -> None:
        """Kill the runs of `tenant`, and remove its rows, its usage and the folders made for it.

        Its spawns are refused meanwhile. If this is cancelled, call it again to finish. A SQLite
        file is rewritten to leave no trace, and other writes wait for that. Raises `StoreError` if
        it can't be, as when another program is reading it.
        """
        await self._backend.call(requests.EraseTenant(checked_tenant(tenant)))

    async def reload(self, config: ConfigSource = None) -> None:
        """Put `config`, a path or a mapping, in force. By default, read the current one again.

        Runs go on, and a new restriction binds each one's next call. Raises `ConfigError` for a bad
        config, or one that needs a restart. Then, or if cancelled, nothing has changed.
        """
        await self._backend.call(requests.Reload(config))

    async def thread_message(self, route: Mapping[str, Any], text: str) -> Run | None:
        """Hand `text` from the chat thread at `route` to the child that is bound to that thread.

        It answers the child's oldest open question, but never settles an approval. Otherwise it is
        sent, and raises, as with `Run.send`. Returns the run that will answer in the thread, or
        None if no child is bound there, or its binding has lapsed. If cancelled, nothing was sent.
        """
        backend = self._backend
        if (ref := await backend.call(requests.OpenRunInThread(route))) is None:
            return None
        run = Run(backend, ref)
        for question in await backend.query(queries.ListRunsQuestions(run.run_id)):
            if question.kind == "question" and await self.answer(question.id, text):
                return run
        return await run.send(text)

    async def pause(self, tenant: str | None = None) -> bool:
        """Pause every run, or those of one `tenant`, as `Run.pause` does.

        It also holds those that are spawned meanwhile. Returns once the pause is stored, with
        whether that changed anything. If cancelled, nothing was paused.
        """
        return await self._backend.call(requests.PauseAll(_tenant_if_any(tenant)))

    async def resume(self, tenant: str | None = None) -> bool:
        """Undo the `pause` that had the same `tenant`. Any other pause stays.

        Returns whether that changed anything. If cancelled, nothing was resumed.
        """
        return await self._backend.call(requests.PauseAll(_tenant_if_any(tenant), on=False))

    async def suspend(self, grace: float | None = None) -> None:
        """Stop every run, and leave it to resume at the next open.

        Nothing new starts, and calls in flight get `grace` seconds to finish. By default only tool
        calls get any, and it all takes five seconds at most. Calling again can shorten that.

        Afterwards only reads work, and waits on unfinished runs raise `SupervisorClosed`. If
        cancelled, nothing was stopped. Raises `StoreError` if the runs' last steps can't be stored;
        they are kept and tried again until the block is left, and you can call this again.
        """
        seconds = None if grace is None else min(checked_duration("grace", grace), _LONGEST_GRACE)
        await self._backend.call(requests.Suspend(seconds))


def _tenant_if_any(tenant: object) -> str | None:
    return None if tenant is None else checked_tenant(tenant)


def _seconds_of(since: object) -> float:
    if isinstance(since, date):
        moment = since if isinstance(since, datetime) else datetime.combine(since, time(), UTC)
        return moment.timestamp()
    if since is None:
        return 0
    if isinstance(since, bool) or not (isinstance(since, int | float) and 0 <= since < 2**62):
        raise InvalidRequest("since is a date, a datetime or seconds since the epoch")
    return since
