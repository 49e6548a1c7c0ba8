"""A handle for one of the host's sessions, through which it spawns and hears back."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, Unpack, get_args

from subagents.client import requests
from subagents.client.backend import Backend
from subagents.client.handles.checks import (
    checked_count,
    checked_id,
    checked_limit,
    checked_timeout,
)
from subagents.client.handles.group import Group
from subagents.client.handles.questions import QuestionMethods
from subagents.client.handles.run import Run
from subagents.client.handles.spans import in_current_span
from subagents.client.handles.spawn_options import SpawnKeywords, spawn_options
from subagents.client.introductions import GetGroupLimit
from subagents.client.session_tools import arguments
from subagents.client.spawn_arguments import members_of
from subagents.domain.announce import Announce
from subagents.domain.groups import GroupTerms
from subagents.domain.handoff import Handoff
from subagents.domain.metadata import checked_metadata
from subagents.domain.output_types import OutputType
from subagents.domain.runs import Outcome
from subagents.domain.schemas import SchemaStyle
from subagents.domain.tenants import key_of
from subagents.domain.text import storable
from subagents.errors import InvalidRequest
from subagents.protocol.requests import Caller

_GROUPS_OWN = ("label", "idempotency_key", "announce", "after", "priority", "start_at")


class Requester(QuestionMethods):
    """One of the host's sessions, from `Supervisor.requester`.

    It spawns children, and sees and controls only its own. Its methods raise `InvalidRequest` for a
    bad argument, `SupervisorClosed` once the supervisor has stopped, and `StoreError` if the store
    fails.
    """

    def __init__(self, backend: Backend, caller: Caller) -> None:
        super().__init__(backend.within(caller.tenant), caller.key)
        # A spawn through a backend that reaches every tenant is the operator's.
        self._caller, self._spawner = caller, backend

    def __repr__(self) -> str:
        return f"<Requester {self.key}>"

    @property
    def key(self) -> str:
        """The session key, in full."""
        return key_of(self._caller.key)

    @property
    def tenant(self) -> str | None:
        """Whose session this is, or None for one of the host's own."""
        return self._caller.tenant

    async def spawn(self, task: str | Handoff, **options: Unpack[SpawnKeywords]) -> Run:
        """Start a child, and return its `Run` as soon as that is stored.

        An option that is left out, or None, has its default, which is mostly the config's.

        Args:
            task: All that the child is told.
            label: A short name, for lists and for `find`.
            agent_id: The configured agent that it runs as. By default, the requester's.
            model: An alias, or `provider/model`.
            task_type: One of the config's `routes`, which picks the model.
            thinking: "off", "minimal", "low", "medium", "high" or "xhigh".
            run_timeout_seconds: A limit on its running time, without the queue. 0 is no limit.
            budget: A `Budget` or a mapping like one. It can only lower the config's.
            on_limit: "fail" (the default), or "pause" to pause and announce at a spent budget.
            retries: How often a run that failed or timed out starts again, under the same id. It
                doesn't once it has called a tool that isn't idempotent.
            tools: The names of the only tools that it may use. An empty list means none.
            attachments: `Attachment`s, or mappings like them, which it gets as read-only files.
            output_schema: A JSON Schema or a type, which the result must satisfy. The outcome's
                `output` is then the result as data, or as that type.
            verify: The name of one of the host's `verifiers`; or a mapping with a `name` or a shell
                `command`, and `attempts` (3). The child works on until that accepts its result.
            runtime: One of the host's `runtimes`, or "acp", to run in place of the agent loop.
            cwd: The folder to work in. By default, the agent's workspace.
            worktree: Work on a new Git branch, in a copy of the repository.
            worktree_base_ref: Where that branch starts. By default, HEAD.
            sandbox: "require" refuses the spawn unless the child will be sandboxed.
            after: Runs or groups, or their ids. It starts when they have ended, with their results
                attached, and fails if one didn't succeed.
            allow_failures: Start even if one of those didn't succeed.
            start_at: The earliest start: seconds since the epoch, or a `datetime` with a time zone.
            priority: Within its tenant, a higher one starts sooner. By default, 0.
            announce: Which endings are announced: "always" (the default), "errors" or "never".
            mode: "run", or "session" for a child that stays available for `Run.send` longer.
            thread: Bind the child to a new chat thread, on the requester's `route`.
            cleanup: "delete" erases its transcript once its announce is acknowledged.
            idempotency_key: The same spawn with the same key returns the first run. Other work with
                that key is refused.
            metadata: Up to 16 pairs of text, which `Supervisor.runs` finds it by. No model sees it.
            row: For a group's member, its input's columns in the table of results.

        Raises `Forbidden` if policy or a cap refuses it, and `InvalidRequest` for bad input; then
        nothing is stored. If cancelled, nothing was spawned.
        """
        checked, output_type = spawn_options(task, options, self._backend.output_types)
        ref = await self._spawner.call(requests.Spawn(in_current_span(self._caller), checked))
        return Run(self._spawner, ref, output_type)

    async def spawn_many(
        self,
        tasks: Iterable[str | Handoff | Mapping[str, Any]],
        *,
        max_concurrent: int | None = None,
        total_usd: float | None = None,
        fail_fast: bool = False,
        **options: Unpack[SpawnKeywords],
    ) -> Group:
        """Start a child for each task, as one group with one announce.

        Returns the `Group` once all its members are stored.

        Args:
            tasks: Each is a task, or a mapping with a `task` and that member's own options.
            max_concurrent: The most members that run at once.
            total_usd: The most that the members may spend together.
            fail_fast: Kill the rest at the first failure.
            options: Those of `spawn`. `label`, `idempotency_key`, `announce`, `after`, `priority`
                and `start_at` are the group's, and the others are each member's.

        Raises as `spawn` does, naming the task. Then, or if cancelled, nothing was spawned.
        """
        if isinstance(tasks, str | Mapping) or not isinstance(tasks, Iterable):
            raise InvalidRequest("tasks must be a list of tasks")
        shared, shared_type = spawn_options("", options, self._backend.output_types)
        inherited = {name: value for name, value in options.items() if name not in _GROUPS_OWN}
        types: dict[int, OutputType | None] = {}

        def own_options(index: int, given: Any) -> requests.Member:
            if isinstance(given, str):
                return given
            own: dict[str, Any] = dict(given) if isinstance(given, Mapping) else {"task": given}
            if "task" not in own:
                raise InvalidRequest('it has no "task"')
            if shared.metadata:
                own["metadata"] = shared.metadata | dict(checked_metadata(own.get("metadata")))
            checked, output_type = spawn_options(
                own.pop("task"), inherited | own, self._backend.output_types
            )
            if output_type is not shared_type:
                types[index] = output_type
            return checked

        most = await self._backend.query(GetGroupLimit(self._caller.agent_id))
        members = await members_of(islice(tasks, most + 1), own_options)
        asked = {"max_concurrent": max_concurrent, "total_usd": total_usd, "fail_fast": fail_fast}
        terms = arguments.convert({"size": len(members), **asked}, GroupTerms)
        ref = await self._spawner.call(
            requests.SpawnGroup(in_current_span(self._caller), members, shared, terms)
        )
        return Group(self._spawner, ref, lambda index: types.get(index, shared_type))

    async def find(self, target: str) -> Run:
        """The `Run` of one of this session's children.

        `target` is a label, a run id or its start, a session key, or "last". Raises
        `NotFound` if none matches, and `InvalidRequest` if several do. Cancelling changes nothing.
        """
        find = requests.FindRun(self._caller, checked_id("target", target))
        return Run(self._spawner, await self._backend.call(find))

    async def wait(
        self, runs: Iterable[Run | Group], count: int | None = None, timeout: float | None = None
    ) -> list[Outcome]:
        """Wait until `count` of the `runs` have ended (all, by default), or for `timeout` seconds.

        Returns the outcomes that there are by then, in the order of `runs`, and acknowledges them
        as `Run.wait` does. A group counts as one run, whose outcome sums up its members'. Running
        out of time doesn't raise or stop any run. Cancelling changes nothing.
        """
        if not isinstance(runs, Iterable):
            raise InvalidRequest(f"wait takes a list of runs and groups, not {type(runs).__name__}")
        handles = list(map(_as_run, runs))
        wanted = len(handles) if count is None else checked_count("count", count, least=0)
        wait = requests.AwaitEnds([run.run_id for run in handles], wanted, checked_timeout(timeout))
        ended_ids = await self._backend.call(wait)
        ended = [run for run in handles if run.run_id in ended_ids]
        outcomes = [await run._read() for run in ended]
        for run in ended:
            run._acknowledge()
        return outcomes

    async def announcements(self, *, timeout: float | None = 0, limit: int = 100) -> list[Announce]:
        """The oldest `limit` announces that aren't acknowledged, for a host with no `on_announce`.

        If there are none, it waits up to `timeout` seconds for one, or with None for as long as it
        takes. Each stays pending until you `acknowledge` it, so cancelling loses nothing.
        """
        limit, seconds = checked_limit(limit), checked_timeout(timeout)
        wait = requests.AwaitAnnounces(self._caller.key, limit, seconds)
        return await self._backend.call(wait)

    async def acknowledge(self, *announces: Announce | str) -> None:
        """Mark `announces`, or their ids, as handled, so that they aren't delivered again.

        Unknown ids, and those of other sessions, are ignored. If cancelled, nothing was
        acknowledged.
        """
        ids = tuple(map(_id_of, announces))
        await self._backend.call(requests.Acknowledge(self._caller.key, ids))

    def tool_schemas(self, style: SchemaStyle = "openai") -> list[dict[str, Any]]:
        """The schemas of the session tools, with which your own model can delegate.

        `style` is the API that they are for: "openai", "openai-responses", "anthropic" or "mcp".
        Pass the model's calls to `call_tool`.
        """
        if style not in get_args(SchemaStyle):
            raise InvalidRequest(f"style must be one of {', '.join(get_args(SchemaStyle))}")
        return self._backend.call_now(requests.ListTools(self._caller, style))

    async def call_tool(
        self, name: str, arguments: Mapping[str, Any] | str | None = None
    ) -> dict[str, Any]:
        """Run the session tool `name` for your own model, and return the reply as JSON data.

        `arguments` is a mapping or JSON text, as the model gave it. This never raises on what a
        model sends, or for a closed supervisor or a failed store: the reply's `status` is then
        "error" or "forbidden", and its `error` says why. A cancelled wait takes no announce.
        """
        request = requests.CallTool(in_current_span(self._caller), str(name), arguments)
        return (await self._backend.call(request)).reply


def _as_run(handle: object) -> Run:
    handle = getattr(handle, "_inner", handle)  # an asyncio or a sync handle holds trio's
    if isinstance(handle, Group):
        return handle._as_run()
    if not isinstance(handle, Run):
        raise InvalidRequest(f"wait takes runs and groups, not {type(handle).__name__}")
    return handle


def _id_of(announce: object) -> str:
    announce_id = announce if isinstance(announce, str) else getattr(announce, "id", None)
    if not isinstance(announce_id, str):
        raise InvalidRequest("acknowledge takes announces, or their ids as text")
    return storable(announce_id)
