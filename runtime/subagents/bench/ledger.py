"""What became of each run, and how long after it was due."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import attrs
import trio

from subagents.bench.latencies import LATENCIES, Histogram
from subagents.bench.report import FAILED
from subagents.domain.announce import Announce
from subagents.domain.text import one_line

# The latencies that are timed for a group's member, a group, and any other run.
_OF_A_MEMBER = frozenset(("queue", "first_text", "run"))
_OF_A_GROUP = frozenset(("announce",))
_OF_A_RUN = _OF_A_MEMBER | _OF_A_GROUP
_STEPS_A_SECOND = 4
_MOST_REASONS = 10


@attrs.define(eq=False)
class _Entry:
    """A run or a group. `reached` has the time of each stage, by the name of its latency.

    Events may come before the spawn's reply, which is what sets `due` and `timed`.
    """

    reached: dict[str, float] = attrs.Factory(dict)
    due: float | None = None
    timed: frozenset[str] = frozenset()
    members: Sequence[str] = ()
    status: str = ""
    detail: str | None = None
    has_asked: bool = False
    announces: int = 0
    over: trio.Event | None = None

    @property
    def has_ended(self) -> bool:
        return "run" in self.reached or "announce" in self.reached


class Ledger:
    """A test's counts and latencies, in trio's time. A run is forgotten once it is announced."""

    def __init__(self) -> None:
        self.latencies = {name: Histogram() for name in LATENCIES}
        # For each latency, the longest in seconds, by when it was due in seconds from `began`.
        self.slowest: dict[str, dict[float, float]] = defaultdict(dict)
        self.began = self.timed_from = self.last_news = 0.0
        self.statuses: Counter[str] = Counter()
        self.refused: Counter[str] = Counter()
        self.problems: Counter[str] = Counter()
        self.accepted = self.announced = self.repeated = self.missed_events = 0
        self.spent = self.highest_cost = 0.0
        self._entries: dict[str, _Entry] = {}
        self._open: set[str] = set()
        self._ends_by_announce = False
        self._emptied = trio.Event()
        # Why the target can no longer be heard, and an event for when that happens.
        self.loss: str | None = None
        self.target_lost = trio.Event()

    @property
    def live(self) -> int:
        return self.accepted - self.statuses.total()

    def begin(self, warmup: float) -> None:
        self.began = self.last_news = trio.current_time()
        self.timed_from = self.began + warmup

    def record(self, name: str, due: float, at: float) -> None:
        if due >= self.timed_from:
            self.latencies[name].add(at - due)
        step = math.floor((due - self.began) * _STEPS_A_SECOND) / _STEPS_A_SECOND
        slowest = self.slowest[name]
        if at - due > slowest.get(step, -1):
            slowest[step] = at - due

    def expect_run(self, run_id: str, due: float) -> None:
        self.accepted += 1
        self._expect(run_id, due, _OF_A_RUN)

    def expect_group(self, group_id: str, due: float) -> None:
        self._expect(group_id, due, _OF_A_GROUP)

    def expect_members(self, group_id: str, members: Sequence[str], due: float) -> None:
        self.accepted += len(members)
        for member in members:
            self._expect(member, due, _OF_A_MEMBER)
        if group := self._entries.get(group_id):
            group.members = members
        elif self._ends_by_announce:
            self._end_unseen(members)

    def hear_status(self, run_id: str, status: str, detail: str | None = None) -> None:
        """Only for runs of the test's own sessions."""
        entry = self._entry(run_id)
        if status == "running":
            self._reach(run_id, entry, "queue")
        elif status not in ("queued", "waiting"):
            entry.status, entry.detail = status, detail
            self._reach(run_id, entry, "run")

    def hear_text(self, run_id: str) -> None:
        if entry := self._entries.get(run_id):
            self._reach(run_id, entry, "first_text")

    def hear_tool_error(self, run_id: str, text: str) -> None:
        if run_id in self._entries:
            self.note_problem(f"a tool call failed: {text}")

    def note_problem(self, what: str) -> None:
        _count_reason(self.problems, what, 1)

    def note_refusal(self, reason: str, runs: int) -> None:
        _count_reason(self.refused, reason, runs)

    def note_loss(self, reason: str) -> None:
        self.loss = self.loss or one_line(reason, 300)
        self.target_lost.set()

    def hear_announce(self, announce: Announce) -> None:
        run_id, status = announce.run_id or announce.id, announce.status.value
        if announce.kind == "question":
            self.note_problem("a run waited for an answer or an approval, which a test never gives")
            (entry := self._entry(run_id)).has_asked = True
            if entry.over is not None:
                entry.over.set()
        if announce.kind not in ("result", "group"):
            return
        if status in FAILED and announce.kind == "result":
            self.note_problem(f"a run failed: {'; '.join(announce.notes) or status}")
        entry, cost = self._entry(run_id), announce.stats.cost
        entry.status, entry.announces = status, entry.announces + 1
        if cost and entry.announces == 1:
            self.spent, self.highest_cost = self.spent + cost, max(self.highest_cost, cost)
        self._reach(run_id, entry, "announce")
        if self._ends_by_announce and run_id in self._entries:
            self._reach(run_id, entry, "run")

    def end_by_announces(self) -> None:
        """There are no events, or some were lost, so an announce has to stand for its run's end."""
        self._ends_by_announce = True
        for run_id, entry in list(self._entries.items()):
            if entry.announces:
                self._reach(run_id, entry, "run")

    async def wait_for_end(self, run_id: str) -> None:
        """Also returns if the run asks a question, as a test never answers one."""
        if (entry := self._entries.get(run_id)) and not (entry.has_ended or entry.has_asked):
            entry.over = trio.Event()
            await entry.over.wait()

    async def wait_for_all(self) -> None:
        while self._open:
            self._emptied = trio.Event()
            await self._emptied.wait()

    def unfinished(self) -> list[str]:
        """The runs and groups that were spawned and haven't ended."""
        entries = ((run_id, self._entries[run_id]) for run_id in self._open)
        return [id for id, entry in entries if "announce" in entry.timed and not entry.has_ended]

    def give_up(self) -> int:
        """Time what is still awaited as if it came now. Gives how many announces are missing."""
        now, missing = trio.current_time(), 0
        for run_id in self._open:
            entry = self._entries.pop(run_id)
            missing += "announce" in entry.timed and entry.has_ended and not entry.announces
            awaited = entry.timed - entry.reached.keys()
            for name in awaited & {"announce"} if entry.has_ended else awaited:
                # Skip a stage that no run was seen to reach, as happens with events off.
                if entry.due is not None and (name in ("run", "announce") or self.slowest[name]):
                    self.record(name, entry.due, now)
            self.last_news = now
        self._open.clear()
        return missing

    def stray_announces(self, but_for: Collection[str]) -> int:
        """Counts the announces that came again, or for a run that no spawn's reply named."""
        return sum(e.announces for run_id, e in self._entries.items() if run_id not in but_for)

    def _entry(self, run_id: str) -> _Entry:
        if (entry := self._entries.get(run_id)) is None:
            entry = self._entries[run_id] = _Entry()
        return entry

    def _expect(self, run_id: str, due: float, timed: frozenset[str]) -> None:
        entry = self._entry(run_id)
        entry.due, entry.timed = due, timed
        self._open.add(run_id)
        for name in entry.reached:
            self._count(entry, name)
        self._close_if_done(run_id, entry)

    def _reach(self, run_id: str, entry: _Entry, name: str) -> None:
        if name not in entry.reached:
            entry.reached[name] = trio.current_time()
            self._count(entry, name)
            if entry.over is not None and entry.has_ended:
                entry.over.set()
            self._close_if_done(run_id, entry)

    def _count(self, entry: _Entry, name: str) -> None:
        if name in entry.timed and entry.due is not None:
            self.record(name, entry.due, entry.reached[name])
            self.last_news = max(self.last_news, entry.reached[name])
            if name == "run":
                self.statuses[entry.status] += 1
                # A group's member has no announce of its own to say why.
                if entry.status in FAILED and entry.timed is _OF_A_MEMBER:
                    self.note_problem(f"a run failed: {entry.detail or entry.status}")
            elif name == "announce":
                self.announced += 1

    def _close_if_done(self, run_id: str, entry: _Entry) -> None:
        if not entry.timed or not entry.timed & {"run", "announce"} <= entry.reached.keys():
            return
        del self._entries[run_id]
        self._open.remove(run_id)
        self.repeated += max(0, entry.announces - 1)
        if self._ends_by_announce:
            self._end_unseen(entry.members)
        if not self._open:
            self._emptied.set()

    def _end_unseen(self, members: Sequence[str]) -> None:
        for member in members:
            if member in self._open:
                self.hear_status(member, "unseen")


def _count_reason(counts: Counter[str], reason: str, times: int) -> None:
    """Only the first few reasons are kept apart, as one with an id differs for every run."""
    reason = one_line(reason, 300)
    counts[reason if reason in counts or len(counts) < _MOST_REASONS else "other reasons"] += times
