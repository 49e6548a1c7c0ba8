"""What the supervisor's parts share."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import attrs
import trio

from subagents.domain.announce import Announce
from subagents.domain.lifecycle import Status, check_transition
from subagents.domain.runs import RunSpec, route_data
from subagents.domain.transcript import Entry, ToolCall
from subagents.errors import SupervisorClosed
from subagents.events import Event, StateChanged
from subagents.policy.admission import Policy
from subagents.protocol.child_messages import ToChild
from subagents.runloop import wall_time
from subagents.store import moves, queries
from subagents.store.writer import Need, Store
from subagents.supervisor.broadcast import Broadcast
from subagents.supervisor.mailbox import Mailbox, Timers
from subagents.supervisor.registry import LiveRun, Registry

Sink = Callable[[Announce], Awaitable[object] | object]


class Placement(Protocol):
    """Where children run. `send` never waits, and keeps each child's messages in order."""

    @property
    def sandbox_problem(self) -> str | None:
        """Why a sandboxed child could not run there."""

    def send(self, message: ToChild) -> None: ...


@attrs.frozen
class ApprovalRequest:
    """A tool call that a child wants to make."""

    run_id: str
    session_key: str
    requester: str
    agent_id: str
    tool: str
    arguments: dict[str, Any]


@attrs.frozen
class Host:
    """The host's own code. It is always run in a task apart, and reports back by message.

    `sink_for` takes a route. `open_thread` takes a route and a name, and gives the new thread's
    route and its key. `listener` is ours, and gets every event in the supervisor's own task.
    """

    sink_for: Callable[[object], Sink | None]
    has_sinks: bool
    approve: Callable[[ApprovalRequest], Awaitable[object] | object] | None
    open_thread: Callable[[str | None, str], Awaitable[tuple[str, str]]]
    call_session_tool: Callable[[RunSpec, ToolCall], Awaitable[str]]
    listener: Callable[[Event], None] | None

    def has_sink(self, route: str | None) -> bool:
        return self.has_sinks and self.sink_for(route_data(route)) is not None


@attrs.define
class DailySpend:
    """What each requester's children have cost in the current UTC day."""

    day: int = 0
    usd: dict[str, float] = attrs.Factory(dict)

    def of(self, requester: str) -> float:
        return self.today().get(requester, 0) if self.usd else 0

    def today(self) -> dict[str, float]:
        if (day := queries.day_of(wall_time())) != self.day:
            self.day, self.usd = day, {}
        return self.usd


@attrs.define(eq=False)
class State:
    policy: Policy
    host: Host
    store: Store
    nursery: trio.Nursery
    mailbox: Mailbox
    timers: Timers
    placement: Placement
    events: Broadcast
    registry: Registry = attrs.Factory(Registry)
    spend: DailySpend = attrs.Factory(DailySpend)
    suspended: bool = False

    def check_open(self) -> None:
        if self.suspended:
            raise SupervisorClosed("the supervisor is suspended")

    def move(self, run: LiveRun, status: Status, waiting_for: str | None = None) -> None:
        if status is not run.status:
            check_transition(run.status, status)
        elif waiting_for == run.waiting_for:
            return
        run.status, run.waiting_for = status, waiting_for
        self.publish_state(run)

    def publish_state(self, run: LiveRun) -> None:
        if self.events.active:
            self.events.publish(StateChanged(run.spec.run_id, run.info()))

    def record(
        self, run: LiveRun, entry: Entry, then: Callable[[object], None] | None = None
    ) -> None:
        """Add a step to a run's transcript, its tally and its requester's spending."""
        run.tally.add(entry)
        if cost := getattr(entry, "cost", None):
            requester, today = run.spec.requester, self.spend.today()
            today[requester] = today.get(requester, 0) + cost
            self.store.submit(Need.INSIST, None, moves.add_spend, self.spend.day, requester, cost)
        elapsed = run.elapsed(trio.current_time())
        self.store.submit(Need.INSIST, then, moves.add_step, run.place, entry, elapsed)
