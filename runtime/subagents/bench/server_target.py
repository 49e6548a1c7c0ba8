"""A running server, over HTTP. A test touches only the runs that it spawns there."""

import re
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

import attrs
import msgspec
import trio

from subagents.bench.http_client import HttpClient, Unreachable
from subagents.bench.ledger import Ledger
from subagents.bench.provider import running_provider
from subagents.bench.script import MODEL, PROVIDER, TOOL_BESIDE_OTHERS, Script
from subagents.bench.target import Resources, Spawned
from subagents.bench.workload import Workload
from subagents.domain.announce import Announce
from subagents.errors import Forbidden, InvalidRequest, SubagentsError
from subagents.models.wire.sse import EventDecoder
from subagents.runloop import open_plain_nursery
from subagents.server.address import Address

PROVIDER_PORT = 7734

_MOST_CONNECTIONS = 200
_PAGE = 1000
_ANSWER_SECONDS = 10
_REFUSALS = {400: InvalidRequest, 403: Forbidden}
_RESOURCES = [
    re.compile(rb"(?m)^subagents_%s (\S+)$" % name)
    for name in (b"cpu_seconds_total", b"memory_bytes")
]


@attrs.frozen(kw_only=True)
class ServerSetup:
    """Unless models are real, the server must have a provider `bench` at `provider_port`."""

    address: Address
    provider_port: int = PROVIDER_PORT
    real_models: bool = False
    real_tools: bool = False


class ServerTarget:
    folder: Path | None = None
    cost_margin = 3.0  # a spawn's allowance becomes its budget, so leave room for a costlier task

    def __init__(self, http: HttpClient, setup: ServerSetup) -> None:
        self.ledger, self.description = Ledger(), f"the server at {http.host}"
        self._http, self._setup = http, setup
        self._connections = trio.Semaphore(_MOST_CONNECTIONS)
        self._prefix = f"bench-{secrets.token_hex(4)}-"
        self._options: dict[str, Any] = {} if setup.real_models else {"model": MODEL}
        if not setup.real_tools:
            self._options["tools"] = []
        self._sessions: set[int] = set()
        self._tells_resources = True

    async def spawn(self, session: int, task: str, usd: float | None) -> Spawned:
        given = self._options | {"task": task}
        if self._setup.real_models:
            # A server of 0.2.0 refuses this route. On the other, it would give the run all tools.
            reply = await self._spawn("/runs", session, budget={"usd": usd}, **given)
            return Spawned(reply["run"]["run_id"])
        reply = await self._spawn("/tools/invoke", session, tool="sessions_spawn", args=given)
        return Spawned(reply["result"]["details"]["runId"])

    async def spawn_group(self, session: int, tasks: Sequence[str], usd: float | None) -> Spawned:
        asked = {"tasks": tasks, "options": self._options, "totalUsd": usd}
        return Spawned((await self._spawn("/groups", session, **asked))["group"]["group_id"])

    async def members(self, group: Spawned, count: int) -> list[str]:
        path = f"/groups/{group.id}/members?limit={_PAGE}&start="
        pages = []
        with self._noting_loss():
            pages = [await self._call("GET", f"{path}{at}") for at in range(0, count, _PAGE)]
        return [run["run_id"] for page in pages for run in page["runs"]]

    async def steer(self, run_id: str, message: str) -> bool:
        return bool((await self._call("POST", f"/runs/{run_id}/steer", message=message))["steered"])

    async def kill(self, run_id: str) -> bool:
        return bool((await self._call("POST", f"/runs/{run_id}/kill"))["killed"])

    async def watch(self, run: Spawned) -> None:
        """There is nothing to do: the ledger takes the run's announce for its end."""

    async def finish(self, unfinished: Sequence[str]) -> None:
        """Also kills the other live runs of the test's sessions, whose spawns got no reply."""

        async def kill(run_id: str) -> None:
            with suppress(SubagentsError):
                await self.kill(run_id)

        with suppress(SubagentsError):
            for session in self._sessions:
                listing = f"/runs?recentMinutes=0&sessionKey={self._prefix}{session}"
                while live := [*unfinished, *_live_ids(await self._call("GET", listing))]:
                    unfinished = ()
                    async with trio.open_nursery() as nursery:
                        for run_id in dict.fromkeys(live):
                            nursery.start_soon(kill, run_id)
                while await self._acknowledge(session, await self._announces(session, 0)):
                    pass

    async def resources(self) -> Resources | None:
        """None if the server's metrics lack them, or are refused, as to a tenant's token."""
        with suppress(Unreachable), trio.move_on_after(_ANSWER_SECONDS):
            if self._tells_resources:
                text = (await self._http.request("GET", "/metrics"))[1]
                found = [float(m[1]) for pattern in _RESOURCES if (m := pattern.search(text))]
                self._tells_resources = len(found) == len(_RESOURCES)
                return Resources(*found) if self._tells_resources else None
        return None

    async def check(self) -> None:
        with trio.move_on_after(_ANSWER_SECONDS):
            await self._announces(0, 0)
            return
        raise Unreachable(f"no answer from {self._http.host} in {_ANSWER_SECONDS} seconds")

    async def pull_announces(self, session: int) -> None:
        with self._noting_loss():
            while True:
                announces = await self._announces(session, 30)
                for announce in announces:
                    self.ledger.hear_announce(msgspec.convert(announce, Announce))
                await self._acknowledge(session, announces)

    async def follow_events(self, task_status: trio.TaskStatus[None]) -> None:
        decoder, ledger = EventDecoder(), self.ledger

        def take(data: bytes) -> None:
            if not data:
                task_status.started()
            for name, text in decoder.feed(data):
                if name == b"TextDelta":
                    ledger.hear_text(msgspec.json.decode(text)["run_id"])
                elif name == b"StateChanged":
                    if self._prefix in (run := msgspec.json.decode(text)["run"])["requester"]:
                        ledger.hear_status(run["run_id"], run["status"], run.get("detail"))
                elif name == b"ToolEnded" and self._setup.real_tools:
                    call = msgspec.json.decode(text)
                    if call["is_error"] and call["name"] != TOOL_BESIDE_OTHERS:
                        ledger.hear_tool_error(call["run_id"], call.get("text", call["name"]))
                elif name == b"Missed":
                    ledger.missed_events += msgspec.json.decode(text)["count"]
                    ledger.end_by_announces()

        with self._noting_loss():
            await self._http.request("GET", "/events", on_data=take)
            raise Unreachable(f"{self._http.host} ended its stream of events")

    @contextmanager
    def _noting_loss(self) -> Iterator[None]:
        """Once the test has begun, an error goes in the report, so that its figures are kept."""
        try:
            yield
        except SubagentsError as error:
            if not self._sessions:
                raise
            self.ledger.note_loss(str(error))

    async def _announces(self, session: int, seconds: int) -> Any:
        query = f"sessionKey={self._prefix}{session}&timeoutSeconds={seconds}&limit={_PAGE}"
        return (await self._request("GET", f"/announces?{query}"))["announces"]

    async def _acknowledge(self, session: int, announces: list[Any]) -> bool:
        if ids := [announce["id"] for announce in announces]:
            key = f"{self._prefix}{session}"
            await self._request("POST", "/announces/ack", ids=ids, sessionKey=key)
        return bool(ids)

    async def _spawn(self, path: str, session: int, **body: object) -> Any:
        self._sessions.add(session)
        try:
            return await self._call("POST", path, sessionKey=f"{self._prefix}{session}", **body)
        except (InvalidRequest, Forbidden) as error:
            if MODEL not in str(error):  # a refusal of a model names it
                raise
            url = f"http://127.0.0.1:{self._setup.provider_port}/v1"
            raise InvalidRequest(
                f"the server can't use the played model, {MODEL}. Add this to its config, and to "
                f'any allowModels, and reload it: models: {{providers: {{{PROVIDER}: {{baseUrl: "'
                f'{url}"}}}}}}. Or use its own models, with --real-models and --total-usd'
            ) from None

    async def _call(self, method: str, path: str, **body: object) -> Any:
        """A wait for a connection counts toward the latency, like any other."""
        async with self._connections:
            return await self._request(method, path, **body)

    async def _request(self, method: str, path: str, **body: object) -> Any:
        encoded = msgspec.json.encode(body) if method == "POST" else b""
        status, text = await self._http.request(method, path, encoded)
        try:
            if (reply := msgspec.json.decode(text))["ok"]:
                return reply
            reason = reply["error"]["message"]
        except (msgspec.DecodeError, KeyError, TypeError):
            reason = f"{self._http.host} doesn't answer as `subagents serve` does (HTTP {status})"
        raise _REFUSALS.get(status, SubagentsError)(reason)


def _live_ids(listing: Any) -> list[str]:
    live = ("queued", "running", "waiting")
    return [run["run_id"] for run in listing["runs"] if run["status"] in live]


@asynccontextmanager
async def open_server_target(
    setup: ServerSetup, workload: Workload, script: Script
) -> AsyncIterator[ServerTarget]:
    """Raises `SubagentsError`. If the server goes away during the test, the ledger is told."""
    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(aclosing(HttpClient(setup.address)))
        await (target := ServerTarget(http, setup)).check()
        if not setup.real_models:
            await stack.enter_async_context(running_provider(script, port=setup.provider_port))
        async with open_plain_nursery(first_only=True) as nursery:
            for session in range(workload.sessions):
                nursery.start_soon(target.pull_announces, session)
            if workload.events:
                await nursery.start(target.follow_events)
            else:
                target.ledger.end_by_announces()
            yield target
            nursery.cancel_scope.cancel()
