"""A blocking client for the runs on one server, or in one state directory."""

import queue
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TypeVar

import attrs
import trio

from subagents.aio.trio_thread import TrioThread
from subagents.cli.flags import DatabaseFlags
from subagents.cli.output.transcript import Story
from subagents.cli.state_dirs import StateDir
from subagents.client import queries
from subagents.client.backend import Backend, EventFilter, NoOwner, Query, Request, requester_named
from subagents.client.backends.remote.backend import ClientState, RemoteBackend
from subagents.client.backends.remote.connection import open_connection, within
from subagents.client.backends.remote.links import HttpLink, Link, OnEvents, Unreached
from subagents.client.backends.remote.whereabouts import Place
from subagents.client.handles.supervisor import Supervisor
from subagents.client.introductions import Greet
from subagents.config.loading import load_config
from subagents.domain.groups import GroupInfo
from subagents.domain.runs import RunInfo
from subagents.domain.views import RunSearch
from subagents.errors import Forbidden, StateDirInUse, SubagentsError, SupervisorClosed
from subagents.events import Event
from subagents.server.address import MAX_ROWS, Address, find

T = TypeVar("T")

# How long to wait for an answer. It is longer than a killed run may take to stop.
_SILENCE_SECONDS = 60
# A command that was suspended with Ctrl-Z answers nothing, but its store can still be read.
_READ_SECONDS = 5
# A command holds its directory a little before its socket opens, and after it closes.
_HANDOVER_SECONDS = 3
_BUFFERED_EVENTS = 100_000


class Client:
    """`is_live` is true if a supervisor was listening at the last check, even a suspended one."""

    def __init__(self, where: StateDir | Address, loop: "_ConnectionThread") -> None:
        self._where, self._loop = where, loop
        self._remote = RemoteBackend(loop.connection, ClientState(load_config()))
        self.directory = where if isinstance(where, StateDir) else None
        self.is_live = self._is_answering = False

    def __str__(self) -> str:
        return str(self._where.url if isinstance(self._where, Address) else self._where)

    @property
    def _backend(self) -> Backend:
        greeting = self._remote.connection.greeting
        return attrs.evolve(self._remote, scope=greeting.scope) if greeting else self._remote

    @property
    def has_server(self) -> bool:
        if (directory := self.directory) is None:
            return True
        holder = directory.store.lease_holder()
        return self.is_live and bool(_server_in(directory) or (holder and holder.server))

    def is_owned(self) -> bool:
        """Whether its runs go on, perhaps under a supervisor on another machine."""
        if self._is_answering:
            with suppress(SupervisorClosed, TimeoutError):  # this waits through a handover
                return bool(self._loop.run(partial(self._backend.query, Greet()), _READ_SECONDS))
        self.check_for_supervisor()
        return self.is_live or bool(self.directory and self.directory.store.lease_holder())

    def check_for_supervisor(self) -> None:
        """Sets `is_live`. If no supervisor answers, a directory is read from its store."""
        try:
            self._greet(_READ_SECONDS if self.directory else _SILENCE_SECONDS)
        except SubagentsError as error:
            if self.directory is None or isinstance(error, Forbidden):
                raise
            self.is_live, self._is_answering = not isinstance(error, NoOwner), False

    def not_running(self) -> SubagentsError:
        return not_running(self.directory) if self.directory else self.stopped()

    def stopped(self) -> SubagentsError:
        return SubagentsError(f"the supervisor at {self} stopped")

    def query(self, query: Query[T], tenant: str | None = None) -> T:
        ask = partial(within(self._backend, tenant).query, query)
        if self.directory is None:
            return self.run(lambda _: ask())
        if self._is_answering:
            try:
                return self._loop.run(ask, _READ_SECONDS)
            except TimeoutError:
                self._is_answering = False
        store = self.directory.store
        return (store.within(tenant) if tenant else store).query_now(query)

    def call(self, request: Request[T]) -> T:
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while not self.is_live and (directory := self.directory):
            try:
                if not directory.store.exists():
                    raise NoOwner
                return self._loop.run(partial(directory.store.call, request), None)
            except NoOwner:
                raise self.not_running() from None
            except StateDirInUse:
                if time.monotonic() > deadline:
                    raise _in_use(directory) from None
                directory.outlast_dead_owner()
                time.sleep(0.05)
                self.check_for_supervisor()
        return self.run(lambda _: self._backend.call(request))

    def run(
        self, work: Callable[[Supervisor], Awaitable[T]], seconds: float | None = _SILENCE_SECONDS
    ) -> T:
        """Do something with the handles of the supervisor that is at work there."""
        if not self.is_live:
            raise self.not_running()
        if not self._is_answering:
            self._greet(_SILENCE_SECONDS)
        try:
            return self._loop.run(partial(work, Supervisor(self._backend)), seconds)
        except TimeoutError:
            raise self._no_answer_error() from None

    def events_of(self, run_id: str) -> queue.SimpleQueue[Event]:
        """A queue that gets the run's events until it ends, or this client is closed."""
        heard = queue.SimpleQueue[Event]()

        async def listen() -> None:
            with self._backend.events(EventFilter(_BUFFERED_EVENTS, True, run_id)) as stream:
                async for event in stream:
                    heard.put(event)

        if self.is_live:
            self._loop.start(listen)
        return heard

    def requester(self, session: str) -> str | None:
        """The requester that a session key names. An empty key gives None: every requester."""
        return requester_named(self._backend, session) if session else None

    def story(self, run_id: str) -> Story:
        story = self.query(queries.GetStory(run_id))
        if story.run.info.status.ended and not story.outcome:  # it ended just after the read
            story = self.query(queries.GetStory(run_id))
        steers, questions = tuple(story.steers), tuple(story.questions)
        return Story(story.run.info, story.outcome, steers, questions, story.run.erased)

    def info(self, run_id: str) -> RunInfo:
        return self.query(queries.GetRun(run_id)).info

    def runs(self, query: Query[list[queries.RunRecord]]) -> list[RunInfo]:
        return [record.info for record in self.query(query)]

    def latest_in_session(self, run: RunInfo) -> RunInfo:
        search = RunSearch(session_key=run.session_key, with_groups=False)
        return next(iter(self.runs(queries.SearchRuns(search, 1))), run)

    def groups(self, session: str = "") -> list[GroupInfo]:
        listed = self.query(queries.ListGroups(self.requester(session), MAX_ROWS))
        return [group.info for group in listed]

    def unfinished(self, session: str = "") -> list[RunInfo]:
        runs = self.runs(queries.ListRuns(self.requester(session), MAX_ROWS, time.time()))
        return [run for run in runs if not run.status.ended]

    def _greet(self, seconds: float) -> None:
        try:
            self._loop.run(self._remote.connection.greet, seconds)
        except TimeoutError:
            raise self._no_answer_error() from None
        self.is_live = self._is_answering = True

    def _no_answer_error(self) -> SubagentsError:
        return SubagentsError(f"the supervisor at {self} doesn't answer")


@contextmanager
def open_client(where: StateDir | Address) -> Iterator[Client]:
    link: Link
    if isinstance(where, Address):
        place = Place(where.url, where.token)
        link = place.link()
    else:
        place = Place(state_dir=where.path, database=where.database, namespace=where.namespace)
        # The link runs on another thread, so it needs its own connection to a database.
        flags = DatabaseFlags(database=where.database, namespace=where.namespace)
        link = _DirectoryLink(StateDir(where.path, flags), place.link())
    try:
        with closing(_ConnectionThread(place, link)) as loop:
            client = Client(where, loop)
            client.check_for_supervisor()
            yield client
    finally:
        if isinstance(where, StateDir):
            where.store.close()


def not_running(directory: StateDir) -> SubagentsError:
    if directory.store.lease_holder():
        return directory.owned_elsewhere()
    return SubagentsError(
        f"no server is running on {directory}, and no command; start one with `subagents serve`, "
        "or finish its work with `subagents resume`"
    )


def _in_use(directory: StateDir) -> StateDirInUse:
    if directory.database:
        return directory.owned_elsewhere()
    return StateDirInUse(
        f"{directory} is in use by a program that runs no server, so only that program can "
        "change it"
    )


def _server_in(directory: StateDir) -> Address | None:
    found = find(directory.path)
    return found if found and directory.lease_holder_is_local else None


class _DirectoryLink:
    """Also reaches a Python host that runs a server but isn't shared, and so has no socket."""

    def __init__(self, directory: StateDir, direct: Link) -> None:
        self._directory, self._direct = directory, direct
        self._servers: dict[Address, HttpLink] = {}

    async def exchange(self, line: bytes, on_events: OnEvents | None) -> bytes:
        try:
            return await self._direct.exchange(line, on_events)
        except Unreached:
            if (address := _server_in(self._directory)) is None:
                raise
        link = self._servers.setdefault(address, HttpLink(address.url, address.token))
        return await link.exchange(line, on_events)

    async def aclose(self) -> None:
        self._directory.store.close()
        for link in (*self._servers.values(), self._direct):
            await link.aclose()


class _ConnectionThread:
    """A connection on a thread of its own, so that a signal stops a command in any call."""

    def __init__(self, place: Place, link: Link) -> None:
        opened, self._closing = threading.Event(), trio.Event()

        async def hold() -> None:
            async with (
                TrioThread.of_running_loop() as self._bridge,
                open_connection(place, _HANDOVER_SECONDS, link=link) as self.connection,
            ):
                opened.set()
                await self._closing.wait()

        self._thread = threading.Thread(target=trio.run, args=[hold], daemon=True)
        self._thread.start()
        opened.wait()

    def start(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        return self._bridge._start(work).future

    def run(self, work: Callable[[], Awaitable[T]], seconds: float | None) -> T:
        """Raises `TimeoutError`, and then leaves the work to go on until `close`."""
        return self.start(work).result(seconds)

    def close(self) -> None:
        self._bridge.call_blocking(self._closing.set)
        self._thread.join()
