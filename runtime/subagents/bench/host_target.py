"""A supervisor in this process, on a store that is made for the test and removed after it."""

import os
import secrets
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import attrs
import psutil
import trio

from subagents import Announce, Requester, Supervisor, events, open_supervisor, tool
from subagents.bench import host_config
from subagents.bench.ledger import Ledger
from subagents.bench.provider import running_provider
from subagents.bench.provider_replies import Api
from subagents.bench.script import MODEL, Player, Script
from subagents.bench.target import Resources, Spawned
from subagents.bench.workload import Workload
from subagents.client import queries, requests
from subagents.client.backends.storage import require_driver
from subagents.config.schema import Provider
from subagents.config.settings import Config
from subagents.errors import StoreError
from subagents.runloop import open_plain_nursery, run_blocking

_EVENT_BUFFER = 1_000_000
# Which of an app's arguments are used. Its sink and channels never are: the results aren't real.
_ALWAYS = ("around_tool", "around_model", "tracer_provider")
_WITH_REAL_MODELS = ("models", "credentials")
_WITH_REAL_TOOLS = ("tools", "approve")


@attrs.frozen(kw_only=True)
class HostSetup:
    """`code` is an app's arguments for `open_supervisor`.

    With `total_usd` the models are real. Otherwise they are played in this process or, with an
    `api`, by a provider on loopback. The store goes in `database`, or a new folder in `directory`.

    The last three are for the repository's benchmarks: a store that outlives the test, a played
    provider that is already running, and a sink in place of the ledger.
    """

    config: Config
    code: Mapping[str, Any] = attrs.Factory(dict)
    durable: bool = True
    directory: Path | None = None
    database: str | None = attrs.field(default=None, repr=False)
    namespace: str | None = None
    api: Api | None = None
    total_usd: float | None = None
    real_tools: bool = False
    tenants: int = 0
    state_dir: Path | None = None
    base_url: str | None = None
    sink: Callable[[Announce], Awaitable[None]] | None = None


class HostTarget:
    cost_margin = 1.0  # `usdPerDay` already keeps all the runs together within the total

    def __init__(
        self, supervisor: Supervisor, ledger: Ledger, player: Player, setup: HostSetup
    ) -> None:
        self.supervisor, self.ledger, self.player = supervisor, ledger, player
        store = "PostgreSQL" if setup.database else "durable" if setup.durable else "memory"
        self.description, self.folder = f"{store} store", setup.state_dir or setup.directory
        self._tenants, self._backend = setup.tenants, supervisor._backend
        self._requesters: dict[int, Requester] = {}
        self._process = psutil.Process()

    def requester(self, session: int) -> Requester:
        if session not in self._requesters:
            tenant = f"bench-{session % self._tenants}" if self._tenants else None
            self._requesters[session] = self.supervisor.requester(f"bench-{session}", tenant=tenant)
        return self._requesters[session]

    async def spawn(self, session: int, task: str, usd: float | None) -> Spawned:
        run = await self.requester(session).spawn(task)
        return Spawned(run.run_id, run)

    async def spawn_group(self, session: int, tasks: Sequence[str], usd: float | None) -> Spawned:
        return Spawned((await self.requester(session).spawn_many(tasks)).group_id)

    async def members(self, group: Spawned, count: int) -> list[str]:
        members = await self._backend.query(queries.ListMembers(group.id, count))
        return [member.spec.run_id for member in members]

    async def steer(self, run_id: str, message: str) -> bool:
        return await self._backend.call(requests.Steer(run_id, message, False))

    async def kill(self, run_id: str) -> bool:
        return await self._backend.call(requests.Kill(run_id))

    async def watch(self, run: Spawned) -> None:
        self.ledger.hear_status(run.id, (await run.handle.wait()).status.value)

    async def finish(self, unfinished: Sequence[str]) -> None:
        if unfinished:  # suspending is quicker than killing each, and the store is then deleted
            await self.supervisor.suspend(0)
            return
        while (await self.supervisor.load()).pending_announces:  # noqa: ASYNC110
            await trio.sleep(0.005)

    async def resources(self) -> Resources:
        return Resources(time.process_time(), self._process.memory_info().rss)


@asynccontextmanager
async def open_host_target(
    setup: HostSetup, workload: Workload, script: Script
) -> AsyncIterator[HostTarget]:
    """Raises as `open_supervisor` does."""
    ledger, player = Ledger(), Player(script)

    async def hear(announce: Announce) -> None:
        ledger.hear_announce(announce)

    async with AsyncExitStack() as stack:
        folder = stack.enter_context(_scratch(setup.directory))
        config, code = host_config.kept_local(setup.config), _allowed_code(setup)
        if not setup.real_tools:
            config = host_config.without_tools(config, folder / "workspace")
            (folder / "workspace").mkdir()
        if script.arguments is None and not (setup.real_tools and setup.total_usd is not None):
            code["tools"] = [*code.get("tools", ()), tool(player.add, name=script.tool)]
        if setup.total_usd is not None:
            config = host_config.with_daily_budget(config, setup.total_usd / workload.sessions)
        else:
            provider = Provider()
            if setup.api:
                playing = _provider_over_tls(script, folder)
                url = setup.base_url or await stack.enter_async_context(playing)
                provider = Provider(base_url=url, api=setup.api, api_key="unused")
            else:
                code["models"] = {MODEL: player}
            own_models = tuple(setup.code.get("models") or ())
            config = host_config.with_played_model(config, own_models, MODEL, provider)
        if setup.database:
            made = _new_namespace(setup.database, setup.namespace)
            code |= {"database": setup.database, "namespace": await stack.enter_async_context(made)}
        state_dir = (setup.state_dir or folder / "state") if setup.durable else None
        sink = setup.sink or hear
        opening = open_supervisor(config, state_dir=state_dir, on_announce=sink, **code)
        supervisor = await stack.enter_async_context(opening)
        async with open_plain_nursery() as nursery:
            if workload.events:
                stream = stack.enter_context(supervisor.events(buffer=_EVENT_BUFFER))
                nursery.start_soon(_relay, stream, ledger)
            yield HostTarget(supervisor, ledger, player, setup)
            nursery.cancel_scope.cancel()
        await supervisor.suspend(0)


def _allowed_code(setup: HostSetup) -> dict[str, Any]:
    names = _ALWAYS + _WITH_REAL_TOOLS * setup.real_tools
    names += _WITH_REAL_MODELS * (setup.total_usd is not None)
    return {name: setup.code[name] for name in names if setup.code.get(name) is not None}


async def _relay(stream: AsyncIterator[events.Event], ledger: Ledger) -> None:
    async for event in stream:
        if isinstance(event, events.TextDelta):
            ledger.hear_text(event.run_id)
        elif isinstance(event, events.StateChanged):
            ledger.hear_status(event.run_id, event.run.status.value, event.run.detail)
        elif isinstance(event, events.ToolEnded) and event.is_error:
            ledger.hear_tool_error(event.run_id, event.text)
        elif isinstance(event, events.Missed):
            ledger.missed_events += event.count
            ledger.end_by_announces()


@contextmanager
def _scratch(parent: Path | None) -> Iterator[Path]:
    """Always a new folder, so that naming a real state directory neither resumes nor fills it."""
    try:
        made = tempfile.TemporaryDirectory(prefix="subagents-bench-", dir=parent)
    except OSError as error:
        place = parent or "the temporary folder"
        raise StoreError(f"{place} can't be used: {error.strerror}") from None
    with made as folder:
        yield Path(folder).resolve()


@asynccontextmanager
async def _provider_over_tls(script: Script, folder: Path) -> AsyncIterator[str]:
    """Gives its base URL. Meanwhile this process trusts its certificate, beside the usual ones."""
    variable, authority = "CURL_CA_BUNDLE", folder / "authority.pem"
    async with running_provider(script, authority=authority) as url:
        usual, os.environ[variable] = os.environ.get(variable), str(authority)
        try:
            yield url
        finally:
            del os.environ[variable]
            os.environ.update({variable: usual} if usual else {})


@asynccontextmanager
async def _new_namespace(url: str, name: str | None) -> AsyncIterator[str]:
    require_driver()
    from subagents.store.postgres.address import Address
    from subagents.store.postgres.scratch import create_namespace, drop_namespace

    name = name or f"bench-{secrets.token_hex(4)}"
    address = Address(url, name)
    with trio.CancelScope(shield=True):
        await run_blocking(create_namespace, address)
    try:
        yield name
    finally:
        with trio.CancelScope(shield=True):
            await run_blocking(drop_namespace, address)
