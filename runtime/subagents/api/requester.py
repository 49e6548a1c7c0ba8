"""A handle for one of the host's sessions, through which it spawns and hears back."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, Literal, TypedDict, Unpack, get_args

import trio

from subagents.api.limits import checked_limit
from subagents.api.questions import QuestionMethods
from subagents.api.run import Run
from subagents.config.schema import Thinking
from subagents.domain.announce import Announce
from subagents.domain.handoff import Handoff
from subagents.domain.options import Attachment, Budget, SpawnOptions
from subagents.domain.runs import AnnouncePolicy, Cleanup, Mode, Outcome
from subagents.domain.schemas import SchemaStyle, schema_of
from subagents.domain.text import storable
from subagents.errors import InvalidRequest
from subagents.future import wait_for_count
from subagents.protocol import requests
from subagents.session_tools import arguments, dispatch
from subagents.session_tools import schemas as session_tools
from subagents.session_tools.targeting import resolve
from subagents.supervisor.ref import SupervisorRef


class SpawnKeywords(TypedDict, total=False):
    """The options of `Requester.spawn`. None is the same as leaving one out."""

    label: str | None
    agent_id: str | None
    model: str | None
    task_type: str | None
    thinking: Thinking | None
    run_timeout_seconds: float | None
    cleanup: Cleanup | None
    thread: bool | None
    mode: Mode | None
    sandbox: Literal["inherit", "require"] | None
    attachments: Sequence[Attachment | Mapping[str, Any]] | None
    announce: AnnouncePolicy | None
    tools: Sequence[str] | None
    output_schema: Any
    budget: Budget | Mapping[str, float] | None
    idempotency_key: str | None
    cwd: str | os.PathLike[str] | None
    runtime: str | None


class Requester(QuestionMethods):
    """One session's view: it spawns children, and sees and controls only its own.

    Its methods raise `SupervisorClosed` once the supervisor has stopped, and `StoreError` if the
    store fails; `call_tool` returns both as error replies.
    """

    def __init__(self, ref: SupervisorRef, caller: requests.Caller) -> None:
        super().__init__(ref, caller.key)
        self._caller = caller

    def __repr__(self) -> str:
        return f"<Requester {self.key}>"

    @property
    def key(self) -> str:
        """The session key, in full."""
        return self._caller.key

    async def spawn(self, task: str | Handoff, **options: Unpack[SpawnKeywords]) -> Run:
        """Start a child, and return as soon as that is stored.

        `output_schema` is a JSON Schema or a type. `tools=[]` means no tools. Raises `Forbidden`
        for policy and caps, and `InvalidRequest` for bad input; then nothing is left behind. If
        cancelled, nothing was spawned.
        """
        values: dict[str, Any] = {k: v for k, v in options.items() if v is not None}
        values["task"] = task.render() if isinstance(task, Handoff) else task
        if isinstance(values.get("cwd"), os.PathLike):
            values["cwd"] = os.fspath(values["cwd"])
        output_type = None
        if not isinstance(values.get("output_schema"), Mapping | None):
            output_type = values["output_schema"]
            values["output_schema"] = _schema_for(output_type)
        for name, kind in (("attachments", Attachment), ("budget", Budget)):
            if name in values:
                values[name] = _as_plain(values[name], kind)
        ticket = await self._ref.spawn(self._caller, arguments.convert(values, SpawnOptions))
        return Run(self._ref, ticket, output_type)

    async def find(self, target: str) -> Run:
        """One of this session's children, by label, run id or its start, session key or "last".

        Raises `InvalidRequest` if none matches, or several do. Cancelling changes nothing.
        """
        record = await resolve(self._ref, self._caller, storable(target), owned=True)
        return Run(self._ref, await self._ref.ticket(record.spec))

    async def wait(
        self, runs: Iterable[Run], count: int | None = None, timeout: float | None = None
    ) -> list[Outcome]:
        """Wait until `count` of the runs have ended (all, by default), or `timeout` seconds.

        Returns the outcomes that there are by then, in the order of `runs`, and acknowledges
        them as `Run.wait` does. Running out of time, or being cancelled, changes nothing.
        """
        runs = list(runs)
        futures = [run._ticket.outcome for run in runs]
        with trio.move_on_after(math.inf if timeout is None else max(0, timeout)):
            await wait_for_count(futures, len(runs) if count is None else min(count, len(runs)))
        ended = [run for run, future in zip(runs, futures, strict=True) if future.done]
        outcomes = [await run._read() for run in ended]
        for run in ended:
            run._acknowledge()
        return outcomes

    async def announcements(self, *, timeout: float = 0, limit: int = 100) -> list[Announce]:
        """The oldest announces that aren't acknowledged yet, for hosts that pull.

        If there are none, it waits up to `timeout` seconds for one. Each stays pending until you
        `acknowledge` it, so cancelling loses nothing.
        """
        deadline = trio.current_time() + timeout
        outbox = self._ref.outbox
        while True:
            arrival = outbox.next_arrival(self.key)
            held = outbox.held  # a wait may take these, and let go, during the read
            pending = await self._pending(checked_limit(limit) + len(held))
            held |= outbox.held
            pending = [announce for announce in pending if announce.id not in held]
            if pending or trio.current_time() >= deadline:
                return pending[:limit]
            with trio.move_on_at(deadline):
                await arrival.wait()

    async def acknowledge(self, *announces: Announce | str) -> None:
        """Settle announces, or their ids, for good. Unknown ids, and others', are ignored.

        Raises `InvalidRequest` for anything else. If cancelled, nothing was acknowledged.
        """
        ids = tuple(map(_id_of, announces))
        await self._ref.outbox.acknowledge(self.key, ids)

    def tool_schemas(self, style: SchemaStyle = "openai") -> list[dict[str, Any]]:
        """The session tools, in that API's form. Raises `InvalidRequest` for other styles."""
        if style not in get_args(SchemaStyle):
            raise InvalidRequest(f"style must be one of {', '.join(get_args(SchemaStyle))}")
        schemas = [deepcopy(session_tools.schema(name)) for name in session_tools.TOOLS]
        dispatch.add_choices(self._ref, self._caller, schemas[0].parameters["properties"])
        withheld = dispatch.withheld(self._ref, self._caller)
        return [schema.styled(style) for schema in schemas if schema.name not in withheld]

    async def call_tool(
        self, name: str, arguments: Mapping[str, Any] | str | None = None
    ) -> dict[str, Any]:
        """Run a session tool for the host's model, and return the reply as JSON data.

        It never raises on what a model sends: the reply's `status` is then "error" or
        "forbidden", and its `error` says how to fix the call. A cancelled wait takes no announce.
        """
        return await dispatch.call(self._ref, self._caller, name, arguments)

    async def _pending(self, limit: int) -> list[Announce]:
        return await self._ref.read(lambda reader: reader.pending_announces(self.key, limit))


def _id_of(announce: object) -> str:
    announce_id = announce if isinstance(announce, str) else getattr(announce, "id", None)
    if not isinstance(announce_id, str):
        raise InvalidRequest("acknowledge takes announces, or their ids as text")
    return storable(announce_id)


def _schema_for(kind: Any) -> dict[str, Any]:
    try:
        return kind.model_json_schema() if hasattr(kind, "model_json_schema") else schema_of(kind)
    except TypeError as error:
        raise InvalidRequest(f"output_schema must be a JSON Schema or a type: {error}") from None


def _as_plain(value: Any, kind: type[Attachment | Budget]) -> Any:
    """Our own structs as mappings, since a constructor checks nothing and conversion does."""
    if isinstance(value, list | tuple):
        return [_as_plain(item, kind) for item in value]
    if isinstance(value, kind):
        return {name: getattr(value, name) for name in value.__struct_fields__}
    if isinstance(value, Mapping):
        return {"mime_type" if key == "mimeType" else key: item for key, item in value.items()}
    return value
