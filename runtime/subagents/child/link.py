"""A child's end of its link to the supervisor."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, cast

import trio
from msgspec.structs import replace

from subagents.child.paused_scopes import PausedScopes
from subagents.domain.lifecycle import ALL_TENANTS, Reason
from subagents.domain.questions import QuestionKind
from subagents.domain.runs import Ending, File, RunSpec
from subagents.domain.text import storable
from subagents.domain.transcript import Answer, Entry, FilesChanged, ToolCall
from subagents.future import Future
from subagents.protocol import child_messages as messages
from subagents.protocol.child_messages import Denied, FromChild, LeavesFor, Permit, Response
from subagents.tools.attempt import AttemptScope

_Notice = (
    messages.Steered
    | messages.Answered
    | messages.NearsLimit
    | messages.RevokePermit
    | messages.Pause
    | messages.Updated
    | messages.RepeatText
    | messages.Stop
)


class RunFailed(Exception):
    """Ends a run as a failure."""

    def __init__(self, reason: Reason, text: str) -> None:
        super().__init__(text)
        self.reason = reason


class MustWait(BaseException):
    """Ends an attempt so that its run can wait in the store. `except Exception` lets it pass."""

    def __init__(self, waits_for: LeavesFor) -> None:
        self.waits_for: LeavesFor = waits_for


class Link:
    """A driver's messages to and from the supervisor. None is queued, so a stop is prompt."""

    __slots__ = (
        "_answer_arrived",
        "_has_permit",
        "_idle_tasks",
        "_is_paused",
        "_models",
        "_paused_scopes",
        "_paused_tasks",
        "_post",
        "_reasons_to_stay",
        "_responses",
        "_resumed",
        "_seconds_left",
        "_steer_arrived",
        "_tenant",
        "_tickets",
        "_unsent_entries",
        "answers",
        "attempt",
        "attempt_scope",
        "has_credentials_hook",
        "is_streaming",
        "nears_limit",
        "run_id",
        "scope",
        "steers",
        "streamed",
        "turn",
        "update",
    )

    def __init__(
        self, start: messages.Start, post: Callable[[FromChild], None], paused_scopes: PausedScopes
    ) -> None:
        self.run_id, self.attempt, self._post = start.run_id, start.attempt, post
        self.has_credentials_hook = start.has_credentials_hook
        # The steers that the driver has yet to take.
        self.steers = start.steers
        # The session's answers, by the id of the call that asked.
        self.answers = {e.call_id: e for e in start.history if type(e) is Answer}
        # The scope of the whole attempt. Its deadline is the timeout, and a kill cancels it.
        self.scope = trio.CancelScope()
        if start.seconds_left is not None:
            self.scope.deadline = trio.current_time() + start.seconds_left
        # The scope of the work that a steer may interrupt.
        self.turn: trio.CancelScope | None = None
        # What its tools share. The worker sets it, so a lead has none.
        self.attempt_scope: AttemptScope | None = None
        # The text so far of an unfinished reply. It is the result if the run stops now.
        self.streamed: list[str] = []
        # Whether `streamed` is the reply in flight, and not what is left of one that failed.
        self.is_streaming = True
        # The limit that the driver has yet to tell its model of.
        self.nears_limit: messages.NearsLimit | None = None
        self._tickets = 0
        # How many `keep_in_memory` blocks are open.
        self._reasons_to_stay = 0
        # The run's new spec after an update, until the driver applies it.
        self.update: RunSpec | None = None
        self._is_paused, self._paused_scopes = False, paused_scopes
        self._tenant = start.spec.tenant
        self._resumed: trio.Event | None = None
        # Its idle tasks, and how many of those are paused. The timeout stops while any is idle.
        self._idle_tasks = self._paused_tasks = 0
        self._seconds_left = math.inf
        # Whether a permit was sent ahead. It covers the next call, if that is to `_models`.
        self._has_permit, self._models = start.has_permit, start.spec.models
        self._responses: dict[int, Future[Response]] = {}
        self._unsent_entries: tuple[Entry, ...] = ()
        self._answer_arrived: trio.Event | None = None
        self._steer_arrived: trio.Event | None = None

    @property
    def is_paused(self) -> bool:
        """Whether the run, its tenant or the supervisor is paused. Then no call may start."""
        scopes = self._paused_scopes.scopes
        return self._is_paused or ALL_TENANTS in scopes or self._tenant in scopes

    async def wait_while_paused(self) -> None:
        """Raises `MustWait` instead of waiting, unless the attempt is kept in memory."""
        while self.is_paused:
            if not self._reasons_to_stay:
                raise MustWait("end of pause")
            if self._resumed is None or self._resumed.is_set():
                self._resumed = trio.Event()
            with self._paused_scopes.waking(self._resumed), self.idle(for_pause=True):
                await self._resumed.wait()

    def send(self, message: FromChild) -> None:
        if self._unsent_entries:
            held, self._unsent_entries = self._unsent_entries, ()
            self._post(messages.Step(self.run_id, self.attempt, held))
        self._post(message)

    def record(self, *entries: Entry) -> None:
        """Store entries, without waiting for their commit."""
        self.send(messages.Step(self.run_id, self.attempt, (*self._take_changed_files(), *entries)))

    def record_last(self, entry: Entry) -> None:
        """Hold an entry until the next message. That is usually the exit, which saves a commit."""
        self._unsent_entries += (entry,)

    async def commit(self, *entries: Entry) -> None:
        """Store entries together, and return once they and all before them have committed."""
        await self._ask(messages.Step(self.run_id, self.attempt, entries, self._ticket()))

    async def ask_model(
        self, chain: tuple[str, ...], input_tokens: Callable[[], int]
    ) -> Permit | Denied:
        """Wait for a permit to call one of these models. Raises `MustWait` if that will take long.

        After an update it cancels the `turn` instead, so that the driver asks anew.
        """
        while True:
            if self.is_paused:
                await self.wait_while_paused()
            if self.update and self.turn:
                self.turn.cancel()
                await trio.lowlevel.checkpoint()
            has_permit, self._has_permit = self._has_permit, False
            if has_permit and chain == self._models:
                await trio.lowlevel.checkpoint_if_cancelled()
                self.send(messages.PermitUsed(self.run_id, self.attempt, chain[0]))
                return Permit(self.run_id, self.attempt, 0, chain[0])
            address = (self.run_id, self.attempt, self._ticket())
            can_leave = not self._reasons_to_stay
            response = await self._ask(
                messages.AskModel(*address, chain, can_leave, input_tokens())
            )
            if isinstance(response, messages.Leave):
                raise MustWait("model")
            if not (isinstance(response, messages.AskAgain) or (self.update and self.turn)):
                return cast("Permit | Denied", response)

    async def check_budgets(self, can_pause: bool = True) -> None:
        """Raises `RunFailed` if a budget is spent. It is for drivers that never `ask_model`.

        With `can_pause`, it also waits while the run is paused, or raises `MustWait`.
        """
        while True:
            if can_pause:
                await self.wait_while_paused()
            address = (self.run_id, self.attempt, self._ticket())
            verdict = await self._ask(messages.CheckBudgets(*address, can_pause))
            if isinstance(verdict, Denied):
                raise RunFailed(verdict.reason, verdict.text)
            if not (can_pause and (self.is_paused or isinstance(verdict, messages.AskAgain))):
                return

    async def ask_whose_failure(self, failure: messages.ModelFailed) -> messages.TryAgain | Denied:
        response = await self._ask(replace(failure, ticket=self._ticket()))
        return cast("messages.TryAgain | Denied", response)

    async def ask_hook(self, call: ToolCall) -> messages.Allowed | Denied:
        ask = messages.AskHook(self.run_id, self.attempt, self._ticket(), call)
        return cast("messages.Allowed | Denied", await self._ask(ask))

    async def ask_key(self, provider: str) -> messages.Key | Denied:
        ask = messages.AskKey(self.run_id, self.attempt, self._ticket(), provider)
        return cast("messages.Key | Denied", await self._ask(ask))

    async def ask_verifier(self, workspace: str, folder: str | None) -> messages.Allowed | Denied:
        ask = messages.AskVerifier(self.run_id, self.attempt, self._ticket(), workspace, folder)
        return cast("messages.Allowed | Denied", await self._ask(ask))

    async def call_session_tool(self, call: ToolCall) -> messages.ToolReply | Denied:
        ask = messages.CallSessionTool(self.run_id, self.attempt, self._ticket(), call)
        return cast("messages.ToolReply | Denied", await self._ask(ask))

    async def check_output(self, reply: str) -> messages.OutputFits | Denied:
        ask = messages.CheckOutput(self.run_id, self.attempt, self._ticket(), reply)
        return cast("messages.OutputFits | Denied", await self._ask(ask))

    async def fetch_kept_results(self, names: tuple[str, ...], most_bytes: int) -> tuple[File, ...]:
        address = (self.run_id, self.attempt, self._ticket())
        response = await self._ask(messages.FetchKeptResults(*address, names, most_bytes))
        return cast("messages.KeptResults", response).files

    async def fetch_part(self, shared: str, part: int) -> messages.SharedPart | Denied:
        ask = messages.FetchPart(self.run_id, self.attempt, self._ticket(), shared, part)
        return cast("messages.SharedPart | Denied", await self._ask(ask))

    @contextmanager
    def keep_in_memory(self) -> Iterator[None]:
        """Wait in place, and don't exit, in this block. It protects a live process or hook."""
        self._reasons_to_stay += 1
        try:
            yield
        finally:
            self._reasons_to_stay -= 1

    def open_question(self, call_id: str, kind: QuestionKind, text: str, **details: Any) -> None:
        """Have a question stored and announced. Its answer will be in `answers`."""
        self.send(messages.OpenQuestion(self.run_id, self.attempt, call_id, kind, text, **details))

    async def wait_for_answer(self, call_ids: Collection[str]) -> None:
        """Return once one of these questions is settled. The timeout's clock stops meanwhile.

        Raises `MustWait` instead of waiting, unless the attempt is kept in memory.
        """
        await trio.lowlevel.checkpoint()
        while not any(call_id in self.answers for call_id in call_ids):
            if not self._reasons_to_stay:
                raise MustWait("answer")
            self._answer_arrived = trio.Event()
            with self.idle():
                await self._answer_arrived.wait()

    @contextmanager
    def idle(self, for_pause: bool = False) -> Iterator[None]:
        """Mark a wait for a person. The timeout's clock stops, and the host may shut down."""
        self._count_idle_task(1, for_pause)
        try:
            yield
        finally:
            self._count_idle_task(-1, for_pause)

    async def catch_up(self) -> None:
        await trio.lowlevel.checkpoint()  # a task that an earlier message woke runs first
        self._post(messages.CaughtUp(self.run_id, self.attempt))

    def _count_idle_task(self, change: int, for_pause: bool) -> None:
        left = self._seconds_left if self._idle_tasks else self.scope.deadline - trio.current_time()
        self._idle_tasks += change
        self._paused_tasks += change if for_pause else 0
        self._set_seconds_left(left)
        self.send(
            messages.Idle(self.run_id, self.attempt, self._idle_tasks > 0, self._paused_tasks > 0)
        )

    def _set_seconds_left(self, seconds: float) -> None:
        self._seconds_left = seconds
        self.scope.deadline = math.inf if self._idle_tasks else trio.current_time() + seconds

    async def wait_for_steer(self) -> None:
        """Return when the next steer is added to `steers`."""
        if self._steer_arrived is None:
            self._steer_arrived = trio.Event()
        await self._steer_arrived.wait()

    def exit(self, ending: Ending | None, partial: str, waits_for: LeavesFor | None) -> None:
        held, self._unsent_entries = (*self._take_changed_files(), *self._unsent_entries), ()
        self.attempt_scope = None  # It refers to this link, which would leave a cycle.
        self._post(messages.Exited(self.run_id, self.attempt, ending, partial, waits_for, held))

    def receive(self, message: Response | _Notice) -> None:
        if isinstance(message, Response):
            if response := self._responses.get(message.ticket):
                response.succeed(message)
                if type(message) is messages.Stored:
                    self._has_permit = message.has_permit
        elif isinstance(message, messages.RepeatText):
            text = storable("".join(self.streamed)) if self.is_streaming else ""
            self._post(messages.Delta(self.run_id, self.attempt, text, is_repeat=True))
        elif isinstance(message, messages.RevokePermit):
            self._has_permit = False
        elif isinstance(message, messages.Pause):
            self._is_paused = message.on
            if self._resumed is not None and not message.on:
                self._resumed.set()
        elif isinstance(message, messages.Updated):
            self.update, self._models, self.nears_limit = message.spec, message.spec.models, None
            left = message.seconds_left
            if not self.scope.cancel_called:  # else its deadline must stay, to show a timeout
                self._set_seconds_left(math.inf if left is None else left)
        elif isinstance(message, messages.Steered):
            self.steers += (message,)
            if self._steer_arrived is not None:
                self._steer_arrived.set()
                self._steer_arrived = None
            if message.interrupt and self.turn:
                self.turn.cancel()
        elif isinstance(message, messages.Answered):
            self.answers[message.answer.call_id] = message.answer
            if self._answer_arrived is not None:
                self._answer_arrived.set()
        elif isinstance(message, messages.NearsLimit):
            self.nears_limit = message
        else:  # `Stop`
            self.scope.cancel()
            if self.attempt_scope:
                self.attempt_scope.cancel()

    def _take_changed_files(self) -> tuple[Entry, ...]:
        """What file tools have changed since the last step. Their threads may be adding more."""
        if not (self.attempt_scope and (changed := self.attempt_scope.changed_files)):
            return ()
        return (FilesChanged(tuple(changed.pop() for _ in range(len(changed)))),)

    def _ticket(self) -> int:
        self._tickets += 1
        return self._tickets

    async def _ask(self, message: FromChild) -> Response:
        """Send the message that has the latest ticket, even if the task is already cancelled."""
        ticket = self._tickets
        future = self._responses[ticket] = Future()
        self.send(message)
        try:
            return await future.wait()
        finally:
            del self._responses[ticket]
            if not self._responses:
                self._responses.clear()  # frees the dict's memory, as a long wait may follow
