"""A handle on one run."""

from collections.abc import Mapping
from typing import Unpack

from subagents.client import requests
from subagents.client.backend import Backend, EventFilter, EventStream
from subagents.client.handles.checks import checked_count, checked_flag
from subagents.client.handles.spans import in_current_span
from subagents.client.handles.spawn_options import SpawnKeywords, run_update, spawn_options
from subagents.client.model_requests import rebuilt
from subagents.client.queries import GetRequests, GetRun
from subagents.client.requests import RunRef
from subagents.config.schema import Thinking
from subagents.domain import session_keys
from subagents.domain.options import Budget
from subagents.domain.output_types import OutputType
from subagents.domain.runs import Outcome, RunInfo
from subagents.errors import InvalidRequest
from subagents.models.protocol import ModelRequest
from subagents.protocol.requests import Caller


class Run:
    """A reference to a run, from `Requester.spawn` or `Supervisor.get_run`.

    Dropping it changes nothing. Its methods raise `InvalidRequest` for a bad argument or a run that
    is no longer kept, `SupervisorClosed` once the supervisor has stopped, and `StoreError` if the
    store fails.
    """

    __slots__ = ("_backend", "_output_type", "_ref")

    def __init__(
        self, backend: Backend, ref: RunRef, output_type: OutputType | None = None
    ) -> None:
        self._backend = backend
        self._ref = ref
        self._output_type = output_type

    def __repr__(self) -> str:
        return f"<Run {self.run_id}{f' {self.label!r}' if self.label else ''}>"

    @property
    def run_id(self) -> str:
        """What `Supervisor.get_run` takes, and the `id` of the run's announce."""
        return self._ref.spec.run_id

    @property
    def session_key(self) -> str:
        """The child's session, which the runs that `send` starts share."""
        return self._ref.spec.session_key

    @property
    def label(self) -> str | None:
        """The name that the spawn gave it."""
        return self._ref.spec.label

    @property
    def warnings(self) -> tuple[str, ...]:
        """Advice on the spawn, such as a task that relies on context which the child can't see."""
        return self._ref.warnings

    async def info(self) -> RunInfo:
        """The run as it stands now. Cancelling changes nothing."""
        return (await self._backend.query(GetRun(self.run_id))).info

    def events(self, *, buffer: int = 10_000, text: bool = True) -> EventStream:
        """An `EventStream` of this run alone. `buffer` and `text` are as in `Supervisor.events`.

        It begins with the text so far of a reply in flight, as one `TextDelta`, and its last event
        is the run's end.
        """
        buffer, text = checked_count("buffer", buffer, least=0), checked_flag("text", text)
        return self._backend.events(EventFilter(buffer, text, self.run_id))

    async def steer(self, message: str, interrupt: bool = False) -> bool:
        """Give the child `message`, which it reads after its current tool calls.

        With `interrupt`, the model call or tools in flight are cancelled first. Returns True once
        the message is stored, or False if the run had ended. Raises `InvalidRequest` if the message
        is empty or too long, and `Forbidden` if too many are waiting. If cancelled, nothing was
        sent.
        """
        text, interrupt = _text(message), checked_flag("interrupt", interrupt)
        return await self._backend.call(requests.Steer(self.run_id, text, interrupt))

    async def kill(self) -> bool:
        """Stop the run, and return once its ending is stored, which is within five seconds.

        Returns True if this ended it, and False if something else did first. Cancelling doesn't
        undo the kill.
        """
        return await self._backend.call(requests.Kill(self.run_id))

    async def pause(self) -> bool:
        """Let the calls in flight finish, and start no other until `resume`, after a restart too.

        The run is then `waiting`, and its timeout stands still. Steers and kills still work. A
        function stops at its next `save` or `ask`. Returns once the pause is stored, with whether
        that changed anything. If cancelled, nothing was paused.
        """
        return await self._backend.call(requests.Pause(self.run_id))

    async def resume(self) -> bool:
        """Lift the run's own pause, and return whether that changed anything.

        A run that paused at a budget of its own needs an `update` instead. Raises `Forbidden`
        inside a child, and for a tenant's token if the operator paused it. If cancelled, nothing
        was resumed.
        """
        return await self._backend.call(requests.Pause(self.run_id, on=False))

    async def update(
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
        update = run_update(
            model=model,
            thinking=thinking,
            budget=budget,
            run_timeout_seconds=run_timeout_seconds,
            priority=priority,
        )
        return await self._backend.call(requests.UpdateRun(self.run_id, update))

    async def requests(self) -> list[ModelRequest]:
        """Each request that the run has made of a model, in order, as it was before any hook.

        Those that failed, and those for summaries, are among them. It is empty once the session is
        erased. Raises `InvalidRequest` for a function or an ACP agent, and `Forbidden` for a
        tenant's token or inside a child. Cancelling changes nothing.
        """
        return list(rebuilt(await self._backend.query(GetRequests(self.run_id))))

    async def fork(
        self, turn: int, message: str | None = None, **options: Unpack[SpawnKeywords]
    ) -> "Run":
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
        checked, output_type = spawn_options("", options, self._backend.output_types)
        given = tuple(name for name, value in options.items() if value is not None)
        text = None if message is None else _text(message)
        fork = requests.Fork(
            self.run_id, checked_count("turn", turn, least=0), text, checked, given
        )
        output_type = output_type if "output_schema" in given else self._output_type
        return Run(self._backend, await self._backend.call(fork), output_type)

    async def send(self, message: str) -> "Run":
        """Continue the session with `message`: steer its unfinished run, or else start its next.

        Returns the run that will answer. Raises `Forbidden` if the session is archived or erased,
        and otherwise as `Requester.spawn` does. If cancelled, nothing was sent.
        """
        spec = self._ref.spec
        agent_id = session_keys.agent_of(self._backend.config, spec.requester)
        caller = in_current_span(Caller(spec.requester, agent_id, payer=spec.payer))
        ref = await self._backend.call(requests.Continue(caller, spec.session_key, _text(message)))
        return Run(self._backend, ref, self._output_type)

    async def wait(self) -> Outcome:
        """Wait for the run to end, and return its `Outcome`. A run that fails doesn't raise.

        This acknowledges the run's announce, unless `on_announce` or a channel would get it.
        Cancelling changes nothing.
        """
        outcome = await self._backend.call(requests.AwaitOutcome(self._ref.spec.run_id))
        self._acknowledge()
        return self._typed(outcome)

    async def _read(self) -> Outcome:
        return self._typed(await self._backend.call(requests.AwaitOutcome(self.run_id)))

    def _typed(self, outcome: Outcome) -> Outcome:
        return self._output_type.applied_to(outcome) if self._output_type else outcome

    def _acknowledge(self) -> None:
        spec = self._ref.spec
        self._backend.call_now(requests.MarkHeard(spec.requester, spec.run_id, spec.route))


def _text(message: object) -> str:
    if not isinstance(message, str):
        raise InvalidRequest(f"the message must be text, not {type(message).__name__}")
    return message
