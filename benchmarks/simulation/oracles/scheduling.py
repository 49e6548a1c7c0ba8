"""Who gets a slot and when: the limits, the order, the turns, and the deadlines."""

import math
from collections import Counter

from benchmarks.simulation.record import BUSY_SECONDS, GRACE, Record
from benchmarks.simulation.stored import Run

MODEL_TROUBLE = ("outage", "rate limit", "bad key", "stall", "poison", "busy")
_TRIAL_SECONDS = 30
_SUSPECT_CRASHES = 2
# A busy model is found to be down only by the next probe.
_LONGEST_BUSY_SILENCE = BUSY_SECONDS + 62

Queue = tuple[str, ...]


class Scheduling:
    def __init__(self, record: Record) -> None:
        self._record, self._stored, self._check = record, record.stored, record.check
        # For a queue that could start a run: how often each rival has started one instead.
        self._passed_over: dict[Queue, Counter[Queue]] = {}
        self._full_until = 0.0
        self._life = 0

    def after_commit(self, touched: list[Run]) -> None:
        started = [r for r in touched if r.holds_slot and r.state.attempt > r.before.attempt]
        for run in started:
            self._keeps_limits(run)
            self._keeps_order(run, touched)
            self._keeps_priorities(run)
        if started or self._passed_over:
            self._takes_turns(started)
        running = sum(run.holds_slot for run in self._stored.unfinished.values())
        if running >= self._record.least("slots", 0):
            self._full_until = math.inf
        elif self._full_until == math.inf:
            self._full_until = self._record.now()

    def count_wait(self, run: Run) -> None:
        """Its wait for a model is over. Count that if nothing else can have held it back."""
        record, notes = self._record, self._record.notes[run.id]
        since = notes.moved_at
        is_calm = record.is_prompt_since(since) and not record.periods(("crash", "stop"), since)
        had_room = self._full_until <= since and self._has_no_limit(run)
        is_held = self._is_capped(run) or self._is_paced(run) or run.state.crashes
        if is_held or not (is_calm and had_room and run.holds_slot):
            return
        notes.waited += record.now() - since
        if self._is_down(run, since):
            notes.waited_for_outages += record.now() - since - record.slack
            most = record.most("max_wait_minutes", 0) * 60
            self._check(notes.waited_for_outages <= most, "waits for a model add up", run)

    def _is_down(self, run: Run, since: float) -> bool:
        """Whether each of its models has been down for all that time.

        One that finished a call soon after it refused another seems only busy, for a while.
        """
        record, now = self._record, self._record.now()
        return all(
            any(p.start <= since and p.end > now for p in record.periods(f"outage {model}", now))
            and not record.periods(f"answer under load {model}", since - _LONGEST_BUSY_SILENCE)
            for model in run.models
        )

    def when_still(self) -> None:
        """Nothing is in flight, so whatever is due must have been done."""
        record, check, now = self._record, self._check, self._record.now()
        if not record.is_prompt_since(now):
            return
        running = [run for run in self._stored.unfinished.values() if run.holds_slot]
        has_room = len(running) < record.least("slots", now)
        for run in self._stored.unfinished.values():
            if has_room and self._could_start(run):
                check(not self._has_room_for(run, running), "a free slot is used", run)
            if run.state.reason == "time" and not record.periods("clock jumps", 0):
                check(
                    record.wall() <= run.spec["start_at"] + record.slack,
                    "its time releases it",
                    run,
                )
            if run.state.phase == "running" or run.state.reason == "model":
                self._keeps_deadlines(run)
            elif run.group and not run.is_closing:
                self._follows_its_group(run)
        for question in self._stored.open_questions.values():
            is_late = record.wall() > question.expires_at + record.slack
            is_excused = record.periods(("clock jumps", "record refused"), now - GRACE)
            check(not is_late or is_excused, "a question expires", question)

    def _keeps_limits(self, run: Run) -> None:
        record, check, now = self._record, self._check, self._record.now()
        # A child whose ending was refused has gone, and its row ends in the next commit.
        running = [
            other
            for other in self._stored.unfinished.values()
            if other.holds_slot
            and not (self._stored.is_refusing(other) or record.notes[other.id].was_refused)
        ]
        check(len(running) <= record.most("slots", now), "maxConcurrent holds", running)
        if run.tenant:
            own = [other for other in running if other.tenant == run.tenant]
            check(len(own) <= record.most("tenant_slots", now), "a tenant's slots hold", own)
        if run.group and (terms := record.terms_of(run, max)) and terms.max_concurrent:
            own = [other for other in running if other.group == run.group]
            check(len(own) <= terms.max_concurrent, "a group's slots hold", own)
        crashes = min(run.before.crashes, run.state.crashes)  # a new try has met none
        if _is_suspect(crashes, run.before.reason) and record.is_prompt_since(now - 31):
            for other in running:
                began = record.notes[other.id].moved_at
                is_on_trial = now - began < _TRIAL_SECONDS - record.slack and other is not run
                is_suspect = other.state.crashes >= _SUSPECT_CRASHES
                is_calm = not record.periods(MODEL_TROUBLE, 0) and not self._is_paced(other)
                check(not (is_on_trial and is_suspect and is_calm), "suspects start alone", run)

    def _keeps_order(self, run: Run, touched: list[Run]) -> None:
        for other in self._stored.unfinished.values():
            if other.number >= run.number:
                return
            is_alike = _queue_of(other) == _queue_of(run) and other.models == run.models
            is_fresh = other.state.phase == "queued" and not other.state.attempt
            if is_alike and is_fresh and not run.before.attempt:
                could_be_first = not {"after", "start_at", "revision"} & other.spec.keys()
                could_be_first &= self._stored.priority_of(other) >= self._stored.priority_of(run)
                could_be_first &= not self._has_just_changed()
                self._check(not could_be_first, "a queue keeps its order", run, "passed", other)

    def _has_just_changed(self) -> bool:
        """Whether a claim may have been made before a pause, a resume or an update was heard of."""
        record, now = self._record, self._record.now()
        has_changed = record.periods(("pause", "update"), now - record.slack)
        return bool(
            has_changed
            or (record.periods(("pause", "update"), 0) and not record.is_prompt_since(now))
        )

    def _keeps_priorities(self, run: Run) -> None:
        record, stored = self._record, self._stored
        if self._has_just_changed():
            return
        for other in stored.unfinished.values():
            is_ahead = other.tenant == run.tenant and stored.priority_of(
                other
            ) > stored.priority_of(run)
            is_known = record.has_been_heard(max(record.notes[other.id].moved_at, record.opened_at))
            if is_ahead and is_known and not (other.group or self._is_paced(run)):
                is_calm = not record.periods(MODEL_TROUBLE, 0)
                self._check(
                    not (is_calm and self._could_start(other)), "priority goes first", other
                )

    def _takes_turns(self, started: list[Run]) -> None:
        record, now = self._record, self._record.now()
        if self._life != record.life or not record.is_prompt_since(now):
            self._life, self._passed_over = record.life, {}
        if any(map(self._stored.priority_of, (*started, *self._stored.unfinished.values()))):
            self._passed_over = {}  # only at one priority do queues take turns
            return
        waiting = [
            _queue_of(run)
            for run in self._stored.unfinished.values()
            if self._could_start(run) and self._has_no_limit(run)
        ]
        levels = {queue[:depth] for queue in waiting for depth in (1, 2, 3)}
        served = [_queue_of(run) for run in started]
        counts = {level: self._passed_over.get(level, Counter()) for level in sorted(levels)}
        for level, rivals in counts.items():
            rivals.update(q[: len(level)] for q in served if q[: len(level) - 1] == level[:-1])
            if rivals.pop(level, 0):
                rivals.clear()
            most = max(rivals.values(), default=0)
            self._check(most <= 1 + record.most("slots", 0), "queues take turns", level, rivals)
        self._passed_over = counts

    def _could_start(self, run: Run) -> bool:
        """Whether nothing but a lack of slots can be keeping it in the queue."""
        if run.state.phase != "queued" or _is_suspect(run.state.crashes, None):
            return False
        if any(run_id in self._stored.unfinished for run_id in run.spec.get("after", ())):
            return False
        record = self._record
        group = self._stored.runs.get(run.group or "")
        start_at = group.spec.get("start_at", 0) if group else 0
        is_early = start_at and (
            start_at > record.wall() - record.slack or record.periods("clock jumps", 0)
        )
        if is_early or self._stored.is_paused(run):
            return False
        troubles = tuple(f"{kind} {m[0]}" for kind in MODEL_TROUBLE for m in run.models)
        return not (record.periods(troubles, 0) or self._is_paced(run) or self._is_capped(run))

    def _is_capped(self, run: Run) -> bool:
        """A run may wait for the calls in flight to show whether there is money for its own."""
        record, terms = self._record, self._record.terms_of(run)
        caps = ("usd_per_day", "tenant_usd_per_day")
        return bool(terms and terms.total_usd) or any(record.least(c, 0) < math.inf for c in caps)

    def _is_paced(self, run: Run) -> bool:
        paces = ("provider_slots", "requests_per_minute")
        is_paced = any(self._record.least(pace, 0) < math.inf for pace in paces)
        return is_paced and any(model.startswith("p/") for model in run.models)

    def _has_no_limit(self, run: Run) -> bool:
        terms = self._record.terms_of(run)
        is_limited = run.tenant and self._record.least("tenant_slots", 0) < math.inf
        return not (is_limited or (terms and terms.max_concurrent))

    def _has_room_for(self, run: Run, running: list[Run]) -> bool:
        record, terms = self._record, self._record.terms_of(run)
        of_tenant = sum(other.tenant == run.tenant for other in running)
        if run.tenant and of_tenant >= record.least("tenant_slots", record.now()):
            return False
        of_group = sum(other.group == run.group for other in running)
        return not (terms and terms.max_concurrent and of_group >= terms.max_concurrent)

    def _keeps_deadlines(self, run: Run) -> None:
        record, notes, now = self._record, self._record.notes[run.id], self._record.now()
        since = max(notes.moved_at, record.opened_at)
        if not record.is_prompt_since(since):
            return
        seconds, timeout = now - since - record.slack, max(run.limits("timeout"))
        if run.specs[1:] and record.has_been_heard(notes.updated_at):
            seconds = min(seconds, now - notes.updated_at - record.slack)
            timeout = run.limits("timeout")[-1]
        if run.state.phase == "running":
            may_idle = run.kind == "lead" or any(q.run is run for q in record.questions.values())
            may_idle |= bool(record.periods("pause", since) or notes.paused_at is not None)
            self._check(may_idle or seconds <= timeout + GRACE, "a timeout ends its run", run)
            return
        has_room = sum(r.holds_slot for r in self._stored.unfinished.values()) == 0
        if self._is_down(run, since) and has_room and not self._is_paced(run):
            patience = record.most("max_wait_minutes", since) * 60 - notes.waited_for_outages
            most = min(timeout, max(0, patience))
            self._check(seconds <= most + GRACE, "a wait for a model ends", run, seconds)

    def _follows_its_group(self, run: Run) -> None:
        assert run.group
        members = self._stored.members(self._stored.runs[run.group])
        terms = self._record.terms_of(run)
        has_failed = any(member.status in ("failure", "timeout") for member in members)
        must_end = self._record.notes[run.group].was_killed or (
            terms and terms.fail_fast and has_failed
        )
        self._check(not must_end, "a stopped group's members end", run)


def _is_suspect(crashes: int, reason: str | None) -> bool:
    return crashes >= _SUSPECT_CRASHES and reason != "model"


def _queue_of(run: Run) -> Queue:
    return run.tenant or "", run.requester, run.group or ""
