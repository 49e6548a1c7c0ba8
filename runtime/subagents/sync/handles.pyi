# Generated from client/handles/ by `python -m tests.handle_stubs`. Don't edit it.
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from pathlib import Path
from typing import Any, Self, Unpack

from subagents.aio.mirror import Handle
from subagents.client.handles.spawn_options import SpawnKeywords
from subagents.client.queries import Load
from subagents.config.loading import ConfigSource
from subagents.config.schema import Thinking
from subagents.config.settings import Config
from subagents.domain.announce import Announce
from subagents.domain.groups import GroupInfo
from subagents.domain.handoff import Handoff
from subagents.domain.options import Budget
from subagents.domain.questions import Question
from subagents.domain.runs import Outcome, RunInfo
from subagents.domain.schemas import SchemaStyle
from subagents.domain.transcript import Message
from subagents.domain.views import DailyUsage
from subagents.events import Event
from subagents.models.protocol import ModelRequest

class EventStream(Handle):
    """The events since it was made. Drop it, close it or leave its `with` block to unsubscribe."""
    def close(self) -> None:
        """Take no more events. Those already buffered can still be read."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Event: ...

class Run(Handle):
    """A reference to a run, from `Requester.spawn` or `Supervisor.get_run`.

    Dropping it changes nothing. Its methods raise `InvalidRequest` for a bad argument or a run that
    is no longer kept, `SupervisorClosed` once the supervisor has stopped, and `StoreError` if the
    store fails."""

    @property
    def run_id(self) -> str:
        """What `Supervisor.get_run` takes, and the `id` of the run's announce."""

    @property
    def session_key(self) -> str:
        """The child's session, which the runs that `send` starts share."""

    @property
    def label(self) -> str | None:
        """The name that the spawn gave it."""

    @property
    def warnings(self) -> tuple[str, ...]:
        """Advice on the spawn, such as a task that relies on context which the child can't see."""

    def info(self) -> RunInfo:
        """The run as it stands now. Cancelling changes nothing."""

    def events(self, *, buffer: int = 10000, text: bool = True) -> EventStream:
        """An `EventStream` of this run alone. `buffer` and `text` are as in `Supervisor.events`.

        It begins with the text so far of a reply in flight, as one `TextDelta`, and its last event
        is the run's end.
        """

    def steer(self, message: str, interrupt: bool = False) -> bool:
        """Give the child `message`, which it reads after its current tool calls.

        With `interrupt`, the model call or tools in flight are cancelled first. Returns True once
        the message is stored, or False if the run had ended. Raises `InvalidRequest` if the message
        is empty or too long, and `Forbidden` if too many are waiting. If cancelled, nothing was
        sent.
        """

    def kill(self) -> bool:
        """Stop the run, and return once its ending is stored, which is within five seconds.

        Returns True if this ended it, and False if something else did first. Cancelling doesn't
        undo the kill.
        """

    def pause(self) -> bool:
        """Let the calls in flight finish, and start no other until `resume`, after a restart too.

        The run is then `waiting`, and its timeout stands still. Steers and kills still work. A
        function stops at its next `save` or `ask`. Returns once the pause is stored, with whether
        that changed anything. If cancelled, nothing was paused.
        """

    def resume(self) -> bool:
        """Lift the run's own pause, and return whether that changed anything.

        A run that paused at a budget of its own needs an `update` instead. Raises `Forbidden`
        inside a child, and for a tenant's token if the operator paused it. If cancelled, nothing
        was resumed.
        """

    def update(
        self,
        *,
        model: str | None = None,
        thinking: Thinking | None = None,
        budget: Budget | Mapping[str, float] | None = None,
        run_timeout_seconds: float | None = None,
        priority: int | None = None,
    ) -> bool:
        """Change what is given, from the run's next call on.

        `model`, `thinking`, `budget`, `run_timeout_seconds` and `priority` are as in
        `Requester.spawn`, and limits count from the run's start. Raising a budget resumes a run
        that paused at it.

        Returns True once that is stored, or False if the run had ended. Raises as a spawn does,
        except that the operator may pass the config's budget. If cancelled, nothing has changed.
        """

    def requests(self) -> list[ModelRequest]:
        """Each request that the run has made of a model, in order, as it was before any hook.

        Those that failed, and those for summaries, are among them. It is empty once the session is
        erased. Raises `InvalidRequest` for a function or an ACP agent, and `Forbidden` for a
        tenant's token or inside a child. Cancelling changes nothing.
        """

    def fork(self, turn: int, message: str | None = None, **options: Unpack[SpawnKeywords]) -> Run:
        """Start a run in a new session, from a copy of the start of this one, and return it.

        No copied call runs again, and files aren't rewound. It is billed only for what it does.

        Args:
            turn: How many of the model's replies to copy, each with its tool results.
            message: What to tell the fork after those.
            options: Those of `Requester.spawn`, except `after`, `attachments`, `runtime` and
                `thread`. It inherits this run's settings otherwise, and can't have more tools.

        Raises as a spawn does, and `InvalidRequest` for a function, an ACP agent, or a `turn` that
        the session hasn't reached. If cancelled, nothing was spawned.
        """

    def send(self, message: str) -> Run:
        """Continue the session with `message`: steer its unfinished run, or else start its next.

        Returns the run that will answer. Raises `Forbidden` if the session is archived or erased,
        and otherwise as `Requester.spawn` does. If cancelled, nothing was sent.
        """

    def wait(self) -> Outcome:
        """Wait for the run to end, and return its `Outcome`. A run that fails doesn't raise.

        This acknowledges the run's announce, unless `on_announce` or a channel would get it.
        Cancelling changes nothing.
        """

class Group(Handle):
    """A reference to a group, from `Requester.spawn_many` or `Supervisor.get_group`.

    Dropping it changes nothing. Its methods raise `InvalidRequest` for a bad argument or a group
    that is past `retainDays`, `SupervisorClosed` once the supervisor has stopped, and `StoreError`
    if the store fails."""

    @property
    def group_id(self) -> str:
        """What `Supervisor.get_group` takes, and the `id` of the group's announce."""

    @property
    def warnings(self) -> tuple[str, ...]:
        """Advice on the spawn, as for a `Run`. Each names the first task that it applies to."""

    def info(self) -> GroupInfo:
        """The group's counts and its cost, as they stand now. Cancelling changes nothing."""

    def wait(self) -> list[Outcome]:
        """Wait for every member to end, and return their outcomes in task order.

        This acknowledges the group's announce, unless `on_announce` or a channel would get it.
        Cancelling changes nothing.
        """

    def as_completed(self) -> Iterator[Outcome]:
        """An iterator of every member's outcome, in the order of their ending, from the first.

        Reaching its end acknowledges the announce as `wait` does. Cancelling a read loses nothing.
        """

    def kill(self) -> bool:
        """Stop every unfinished member, and return once the group's end is stored.

        Returns True if this ended it, and False if it had ended or was already being killed.
        Cancelling doesn't undo the kill.
        """

    def pause(self) -> bool:
        """Pause every member, as `Run.pause` does.

        Returns whether that changed anything. If cancelled, nothing was paused.
        """

    def resume(self) -> bool:
        """Lift the group's pause, as `Run.resume` does. A member's own pause stays.

        Returns whether that changed anything. If cancelled, nothing was resumed.
        """

    def update(
        self,
        *,
        total_usd: float | None = None,
        max_concurrent: int | None = None,
        priority: int | None = None,
    ) -> bool:
        """Change what is given. It stops no member that is running.

        `total_usd`, `max_concurrent` and `priority` are as in `Requester.spawn_many`. Raising
        `total_usd` resumes a group that paused at it.

        Returns True once that is stored, or False if the group had ended or is being killed. Raises
        `Forbidden` if a tenant's token would lift the operator's cap. If cancelled, nothing has
        changed.
        """

    def results(self) -> list[Outcome]:
        """Wait for the group and its retries, and return each original member's best outcome.

        That is its success, or else its latest try. They are in task order. Unlike `wait`, this
        acknowledges no announce. Cancelling changes nothing.
        """

    def retry(self, *, total_usd: float | None = None) -> Group:
        """Start and return a new group of the members that have yet to succeed in any try.

        Each begins its task again. A group and its retries share one cap, which `total_usd`
        replaces if it is given.

        Raises `InvalidRequest` if this one or a retry hasn't ended, if all succeeded, if the cap is
        spent, if a task has been erased, or if what it comes after didn't succeed; and otherwise as
        `Requester.spawn_many` does. If cancelled, nothing was spawned.
        """

class Requester(Handle):
    """One of the host's sessions, from `Supervisor.requester`.

    It spawns children, and sees and controls only its own. Its methods raise `InvalidRequest` for a
    bad argument, `SupervisorClosed` once the supervisor has stopped, and `StoreError` if the store
    fails."""

    @property
    def key(self) -> str:
        """The session key, in full."""

    @property
    def tenant(self) -> str | None:
        """Whose session this is, or None for one of the host's own."""

    def spawn(self, task: str | Handoff, **options: Unpack[SpawnKeywords]) -> Run:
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

    def spawn_many(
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

    def find(self, target: str) -> Run:
        """The `Run` of one of this session's children.

        `target` is a label, a run id or its start, a session key, or "last". Raises
        `NotFound` if none matches, and `InvalidRequest` if several do. Cancelling changes nothing.
        """

    def wait(
        self, runs: Iterable[Run | Group], count: int | None = None, timeout: float | None = None
    ) -> list[Outcome]:
        """Wait until `count` of the `runs` have ended (all, by default), or for `timeout` seconds.

        Returns the outcomes that there are by then, in the order of `runs`, and acknowledges them
        as `Run.wait` does. A group counts as one run, whose outcome sums up its members'. Running
        out of time doesn't raise or stop any run. Cancelling changes nothing.
        """

    def announcements(self, *, timeout: float | None = 0, limit: int = 100) -> list[Announce]:
        """The oldest `limit` announces that aren't acknowledged, for a host with no `on_announce`.

        If there are none, it waits up to `timeout` seconds for one, or with None for as long as it
        takes. Each stays pending until you `acknowledge` it, so cancelling loses nothing.
        """

    def acknowledge(self, *announces: Announce | str) -> None:
        """Mark `announces`, or their ids, as handled, so that they aren't delivered again.

        Unknown ids, and those of other sessions, are ignored. If cancelled, nothing was
        acknowledged.
        """

    def tool_schemas(self, style: SchemaStyle = "openai") -> list[dict[str, Any]]:
        """The schemas of the session tools, with which your own model can delegate.

        `style` is the API that they are for: "openai", "openai-responses", "anthropic" or "mcp".
        Pass the model's calls to `call_tool`.
        """

    def call_tool(
        self, name: str, arguments: Mapping[str, Any] | str | None = None
    ) -> dict[str, Any]:
        """Run the session tool `name` for your own model, and return the reply as JSON data.

        `arguments` is a mapping or JSON text, as the model gave it. This never raises on what a
        model sends, or for a closed supervisor or a failed store: the reply's `status` is then
        "error" or "forbidden", and its `error` says why. A cancelled wait takes no announce.
        """

    def questions(self, *, limit: int = 100) -> list[Question]:
        """The oldest `limit` questions and approvals that are open. Cancelling changes nothing."""

    def approve(self, question_id: str) -> bool:
        """Let the tool call run that the approval with `question_id` is for.

        Returns True once that is stored, or False if it is no longer open. Raises `InvalidRequest`
        if there is no such approval, and `Forbidden` inside a child. If cancelled, nothing was
        settled.
        """

    def deny(self, question_id: str, reason: str = "") -> bool:
        """Refuse the tool call that the approval with `question_id` is for.

        The child is told the `reason`, and works on. It returns and raises as `approve` does. If
        cancelled, nothing was settled.
        """

    def answer(self, question_id: str, text: str) -> bool:
        """Answer a child's question, which has `question_id`, with `text`.

        Returns True once that is stored, or False if it is no longer open. Raises `InvalidRequest`
        if there is no such question (an approval can't be answered), or if the text is empty or too
        long; and `Forbidden` inside a child. If cancelled, nothing was settled.
        """

class Supervisor(Handle):
    """What `open_supervisor` and `connect` give. It sees every requester's runs.

    After `connect` with a tenant's token, it sees only that tenant's. `pause`, `resume`, `reload`,
    `suspend` and `erase` then raise `Forbidden`, as they do inside a child.

    Its methods raise `InvalidRequest` for a bad argument, `SupervisorClosed` once the block is
    left, and `StoreError` if the store fails."""

    @property
    def config(self) -> Config:
        """The config in force. It can be given to `open_supervisor`; its fields aren't public.

        Raises `ConfigError` after `connect`, as the owner's has secrets and stays with the owner.
        """

    @property
    def state_dir(self) -> Path | None:
        """The state directory, or None if this process was given none."""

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

    def get_run(self, run_id: str) -> Run:
        """The `Run` that has `run_id`, after a restart too.

        Raises `NotFound` if there is none. Cancelling changes nothing.
        """

    def get_group(self, group_id: str) -> Group:
        """The `Group` that has `group_id`, after a restart too.

        Raises `NotFound` if there is none. Cancelling changes nothing.
        """

    def runs(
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

    def history(self, session_key: str) -> list[Message]:
        """The transcript so far of the child that has `session_key`. It is empty once erased.

        Raises `InvalidRequest` if there is no such child. Cancelling changes nothing.
        """

    def events(self, *, buffer: int = 10000, text: bool = True) -> EventStream:
        """An `EventStream` of every run's events from now on; see `subagents.events`.

        A reader more than `buffer` events behind loses the oldest and gets a `Missed`, so it never
        slows a run. If `text` is False, there is no `TextDelta`.
        """

    def load(self) -> Load:
        """How busy the supervisor is. Cancelling changes nothing."""

    def usage(
        self, *, tenant: str | None = None, since: float | date | None = None
    ) -> list[DailyUsage]:
        """Tokens and cost by UTC day and model: those of one `tenant`, or by default everyone's.

        It begins with the day of `since`, which is a date, a datetime or seconds since the epoch. A
        call counts as soon as it is stored, and still does once its run is forgotten. Cancelling
        changes nothing.
        """

    def erase(self, *, tenant: str) -> None:
        """Kill the runs of `tenant`, and remove its rows, its usage and the folders made for it.

        Its spawns are refused meanwhile. If this is cancelled, call it again to finish. A SQLite
        file is rewritten to leave no trace, and other writes wait for that. Raises `StoreError` if
        it can't be, as when another program is reading it.
        """

    def reload(self, config: ConfigSource = None) -> None:
        """Put `config`, a path or a mapping, in force. By default, read the current one again.

        Runs go on, and a new restriction binds each one's next call. Raises `ConfigError` for a bad
        config, or one that needs a restart. Then, or if cancelled, nothing has changed.
        """

    def thread_message(self, route: Mapping[str, Any], text: str) -> Run | None:
        """Hand `text` from the chat thread at `route` to the child that is bound to that thread.

        It answers the child's oldest open question, but never settles an approval. Otherwise it is
        sent, and raises, as with `Run.send`. Returns the run that will answer in the thread, or
        None if no child is bound there, or its binding has lapsed. If cancelled, nothing was sent.
        """

    def pause(self, tenant: str | None = None) -> bool:
        """Pause every run, or those of one `tenant`, as `Run.pause` does.

        It also holds those that are spawned meanwhile. Returns once the pause is stored, with
        whether that changed anything. If cancelled, nothing was paused.
        """

    def resume(self, tenant: str | None = None) -> bool:
        """Undo the `pause` that had the same `tenant`. Any other pause stays.

        Returns whether that changed anything. If cancelled, nothing was resumed.
        """

    def suspend(self, grace: float | None = None) -> None:
        """Stop every run, and leave it to resume at the next open.

        Nothing new starts, and calls in flight get `grace` seconds to finish. By default only tool
        calls get any, and it all takes five seconds at most. Calling again can shorten that.

        Afterwards only reads work, and waits on unfinished runs raise `SupervisorClosed`. If
        cancelled, nothing was stopped. Raises `StoreError` if the runs' last steps can't be stored;
        they are kept and tried again until the block is left, and you can call this again.
        """

    def questions(self, *, limit: int = 100) -> list[Question]:
        """The oldest `limit` questions and approvals that are open. Cancelling changes nothing."""

    def approve(self, question_id: str) -> bool:
        """Let the tool call run that the approval with `question_id` is for.

        Returns True once that is stored, or False if it is no longer open. Raises `InvalidRequest`
        if there is no such approval, and `Forbidden` inside a child. If cancelled, nothing was
        settled.
        """

    def deny(self, question_id: str, reason: str = "") -> bool:
        """Refuse the tool call that the approval with `question_id` is for.

        The child is told the `reason`, and works on. It returns and raises as `approve` does. If
        cancelled, nothing was settled.
        """

    def answer(self, question_id: str, text: str) -> bool:
        """Answer a child's question, which has `question_id`, with `text`.

        Returns True once that is stored, or False if it is no longer open. Raises `InvalidRequest`
        if there is no such question (an approval can't be answered), or if the text is empty or too
        long; and `Forbidden` inside a child. If cancelled, nothing was settled.
        """
