"""The live runs, and the queue in which they wait. Ended runs are only in the store."""

from collections import OrderedDict

import attrs
import trio

from subagents.domain.lifecycle import Status
from subagents.domain.runs import Ending, Outcome, RunInfo, RunSpec, detail_of, info_of
from subagents.domain.tally import Tally
from subagents.domain.transcript import UserTurn
from subagents.future import Slot
from subagents.runloop import wall_time
from subagents.store.moves import Place
from subagents.supervisor.mailbox import Timer


@attrs.define
class PendingSteer:
    text: str
    interrupt: bool = False
    committed: bool = True


@attrs.define(eq=False)
class LiveRun:
    """A run from its acceptance until its outcome has committed. Times are on trio's clock."""

    spec: RunSpec
    place: Place
    # The whole history of a run that has never started, which saves reading it back.
    opening: UserTurn | None = None
    tally: Tally = attrs.Factory(Tally)
    steers: dict[int, PendingSteer] = attrs.Factory(dict)
    status: Status = Status.QUEUED
    waiting_for: str | None = None
    model: str | None = None
    attempt: int = 0
    crashes: int = 0
    # Whether this attempt's child has been started and hasn't exited.
    attached: bool = False
    started_at: float | None = None
    earlier_seconds: float = 0
    active_at: float = attrs.Factory(trio.current_time)
    watchdog: Timer | None = None
    # Set once, by whatever ends the run first.
    ending: Ending | None = None
    killers: tuple[tuple[Slot[bool], bool], ...] = ()
    outcome: Slot[Outcome] = attrs.Factory(Slot)

    def elapsed(self, now: float) -> float:
        return self.earlier_seconds + (0 if self.started_at is None else now - self.started_at)

    def info(self) -> RunInfo:
        now, tally = trio.current_time(), self.tally
        detail = detail_of(self.ending) if self.ending and self.status.ended else self.waiting_for
        return info_of(
            self.spec,
            self.status,
            detail=detail,
            model=self.model or tally.model,
            tool=tally.open_calls[0].name if tally.open_calls and self.attached else None,
            usage=tally.usage,
            cost=tally.cost,
            runtime=self.elapsed(now),
            last_activity=wall_time() - (now - self.active_at),
        )


class Registry:
    """Who is live. A requester's count also covers its spawns that are still being committed."""

    def __init__(self) -> None:
        self.runs: dict[str, LiveRun] = {}
        self.counts: dict[str, int] = {}
        self.last_number = 0

    def next_number(self) -> int:
        self.last_number += 1
        return self.last_number

    def count_in(self, requester: str) -> None:
        self.counts[requester] = self.counts.get(requester, 0) + 1

    def count_out(self, requester: str) -> None:
        if left := self.counts.pop(requester) - 1:
            self.counts[requester] = left


class FairQueue:
    """First come, first served within a requester, and in turn between requesters."""

    def __init__(self) -> None:
        self._lanes: OrderedDict[str, OrderedDict[LiveRun, None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def push(self, run: LiveRun, *, first: bool = False) -> None:
        if (lane := self._lanes.get(run.spec.requester)) is None:
            lane = self._lanes[run.spec.requester] = OrderedDict()
        lane[run] = None
        if first:
            lane.move_to_end(run, last=False)

    def pop(self) -> LiveRun:
        requester, lane = self._lanes.popitem(last=False)
        run, _ = lane.popitem(last=False)
        if lane:
            self._lanes[requester] = lane
        return run

    def discard(self, run: LiveRun) -> None:
        if lane := self._lanes.get(run.spec.requester):
            lane.pop(run, None)
            if not lane:
                del self._lanes[run.spec.requester]
