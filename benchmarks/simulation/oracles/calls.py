"""What must be true whenever a model, a tool, a function or the sink is called."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from benchmarks.simulation.history import REQUESTERS, RUNTIMES
from benchmarks.simulation.oracles import acp
from benchmarks.simulation.oracles.endings import was_killed
from benchmarks.simulation.oracles.scheduling import MODEL_TROUBLE
from benchmarks.simulation.record import GRACE, REWRITTEN, Record
from benchmarks.simulation.stored import Run

# Of one request in one life. A run waits ten minutes at most, and a rate limit may name no end.
_MOST_TRIES = 100
# Longer results are not quoted, but left in files for a child to read.
_MOST_QUOTED_CHARS = 30_000
_HOOK_SECONDS = 10
# What a suspension leaves a tool call that has started.
_DEFAULT_GRACE = 4


class Calls:
    def __init__(self, record: Record) -> None:
        self._record, self._stored, self._check = record, record.stored, record.check
        self._made: Counter[str] = Counter()
        self._allowed: set[tuple[int, str]] = set()
        self._life = 0
        self._calling: list[Run] = []
        # By credential and model.
        self._in_flight: Counter[tuple[str | None, str]] = Counter()
        # For each tenant that could start a run at the paced provider: its rivals' calls since.
        self._passed_over: dict[str | None, Counter[str | None]] = {}
        self._last_call_at = -math.inf
        # By credential and model: when a rate limit named its end, and that end.
        self._told_to_wait: dict[tuple[str | None, str], tuple[float, float]] = {}

    def may_act(self, run: Run | None) -> bool:
        """Whether it is a run that may call anything now."""
        check = self._check
        check(run and not run.status, "an ended run calls nothing", run)
        if run:
            check(run.state.phase == "running", "only a running run calls anything", run)
            check(run.state.crashes < 3, "three crashes end a run", run)
            check(not self._record.notes[run.id].must_be_silent, "a kill stops its run", run)
            paused_at = self._record.notes[run.id].paused_at
            is_held = paused_at is not None and self._record.has_been_heard(paused_at)
            # A hook that has been called is a part of a call in flight.
            check(not is_held or self._record.periods("hook", paused_at or 0), "a pause holds", run)
            self._keeps_stops(run)
        return not self._record.violation

    def model_called(self, run: Run, model: str, messages: Sequence[Any], is_turn: bool) -> None:
        record, check, now = self._record, self._check, self._record.now()
        if self._life != record.life:
            self._life, self._last_call_at = record.life, -math.inf
            self._in_flight.clear()
            self._calling.clear()
            self._passed_over.clear()
            self._told_to_wait.clear()
        check(model in run.models, "a run calls only its own models", run, model)
        if record.has_been_heard(updated_at := record.notes[run.id].updated_at):
            spec, own = run.spec, run.spec.get("own_budget", {})
            is_bound = (
                model in spec["models"]
                and run.turns < own.get("turns", math.inf)
                and run.cost < own.get("usd", math.inf)
            )
            check(
                is_bound or record.periods("hook", updated_at), "an update binds the next call", run
            )
        is_allowed = any(model in each.allowed_models for each in record.settings_since(now))
        check(is_allowed or run.kind == "lead", "a reload binds the next call", run, model)
        self._made[request := f"{record.life} {run.id} {run.failed_tries} {run.turns}"] += 1
        check(self._made[request] <= _MOST_TRIES, "a failing request backs off", run)
        self._calling.append(run)
        self._keeps_budgets(run)
        self._keeps_pace(run, model)
        check(_is_valid(messages), "a transcript is valid to send", run)
        if is_turn:
            self._hears_all(run, [m.text for m in messages if type(m).__name__ == "UserTurn"])

    def model_returned(self, life: int, run: Run, model: str) -> None:
        if life == self._life:
            self._in_flight[_credential(run), model] -= 1
            self._calling.remove(run)

    def has_company(self, run: Run, model: str) -> bool:
        """Whether another call to this model, with the same key, is in flight."""
        return self._in_flight[_credential(run), model] > 1

    def told_to_wait(self, run: Run, model: str, seconds: float) -> None:
        now = self._record.now()
        self._told_to_wait[_credential(run), model] = now, now + seconds

    def hook_allowed(self, mark: str) -> None:
        self._allowed.add((self._record.life, mark))

    def tool_called(self, run: Run, call_id: str, tool: str, mark: str) -> None:
        record, check = self._record, self._check
        steps = [step for step in run.steps if step.get("call_id") == call_id]
        check(call_id in record.notes[run.id].calls, "a call is stored before it runs", run)
        check(all(s["role"] != "tool" for s in steps), "a finished call isn't made again", run)
        self._made[mark] += 1
        record.notes[run.id].had_effect |= tool in ("effect", "queue")
        check(self._made[mark] == 1 or tool == "look", "a call has its effect once", run, tool)
        if tool == "guarded":
            is_approved = any(step.get("verdict") == "approved" for step in steps)
            check(is_approved, "only what was approved runs", run)
        is_rewritten = record.history.rewrites_calls and tool != "guarded"
        check(mark.endswith(REWRITTEN) == is_rewritten, "a hook changes no approved call", run)
        if tool == "effect":
            is_denied = all(each.denies_effects for each in record.settings_since(record.now()))
            check(not is_denied, "a reload binds the next call", run, tool)
        if record.history.has_hook:
            check((record.life, mark) in self._allowed, "the hook sees every call", run)

    def work_finished(self, run: Run, began: float) -> None:
        """A model call or a tool that could have been cancelled has run to its end."""
        record, notes = self._record, self._record.notes[run.id]
        self._check(not run.status, "an ending cancels what is in flight", run)
        interrupted_at = record.interrupted_at.get(run.id, -math.inf)
        is_late = began < interrupted_at < record.now() - record.slack
        # A remote caller hears of its interrupt later, when the next call may have begun.
        if is_late and record.is_prompt_since(began) and not record.history.is_remote:
            self._check(notes.misbehaved, "an interrupt cancels what is in flight", run)

    def cancelled(self, run: Run, began: float, is_tool: bool) -> None:
        """Only an ending, a stop or an interrupt cuts a call in flight short."""
        record, now = self._record, self._record.now()
        if run.kind == "lead" or ":lead:" in run.requester or not record.is_prompt_since(began):
            return
        causes = ("worker lost", "record refused", "hook", "stall", f"erasing {run.tenant}")
        has_cause = (
            record.periods(causes, began - record.slack)
            or record.stored.is_refusing(run)
            or record.periods(f"interrupting {run.id}", began - record.slack)
            or (run.id in record.interrupted_at and run.state.attempt > 1)
            or min(*run.limits("timeout"), record.least("max_timeout", 0)) < math.inf
            or was_killed(record, run)
            or (record.history.wraps_calls and now - began >= _HOOK_SECONDS)
        )
        if suspensions := record.periods("suspension", record.opened_at + 1e-9):
            grace = _DEFAULT_GRACE * is_tool if record.grace is None else record.grace
            has_cause = has_cause or now >= suspensions[0].start + grace - 0.01
        else:
            has_cause = has_cause or not record.is_serving
        self._check(has_cause, "a call in flight is cut short only for a cause", run)

    def posted(self, announce: Any) -> None:
        """The sink has taken it."""
        record = self._record
        if (since := record.posted_at.get(announce.id)) is not None:
            has_cause = record.periods(("crash", "stop", "failing commits"), since)
            self._check(has_cause, "only a restart repeats an announce", announce.id)
        record.posted_at[announce.id] = record.now()
        record.acknowledged.add(announce.id)

    def function_called(self, run: Run, saved: int | None, files: dict[str, str]) -> None:
        notes, check = self._record.notes[run.id], self._check
        if notes.rejections != run.rejections:  # it begins again, as for a later message
            notes.rejections, notes.function_calls, notes.saved = run.rejections, 0, None
        notes.function_calls += 1
        check(notes.function_calls == 1 or saved, "a function resumes only from a save", run)
        check((saved or 0) >= (notes.saved or 0), "a save is never lost", run, saved, notes.saved)
        self._has_its_inputs(run, "\n".join(files.values()))

    def verifier_called(self, run: Run, result: str) -> None:
        notes, check = self._record.notes[run.id], self._check
        notes.checks, notes.accepted = notes.checks + 1, None
        last = next((s for s in reversed(run.steps) if s["role"] in ("assistant", "checked")), {})
        check(last.get("role") == "assistant", "a verdict is never sought twice", run)
        check(last.get("text", result) == result, "a verifier sees the stored reply", run)
        check(run.rejections < run.spec["verify"]["attempts"], "a run keeps to its attempts", run)

    def command_called(self, run: Run, reply: str) -> None:
        record, check = self._record, self._check
        self.verifier_called(run, reply)
        call_id = next((s["call_id"] for s in reversed(run.steps) if s["role"] == "started"), "")
        self._made[key := f"{run.id} {run.failed_tries} {call_id}"] += 1
        is_new = call_id.startswith("verify-") and self._made[key] == 1
        check(is_new, "each start of a command is stored first", run, call_id)
        is_guarded = run.spec["verify"].get("is_guarded")
        if record.history.has_hook:
            was_seen = (record.life, run.id) in self._allowed
            check(was_seen == bool(is_guarded), "the hook sees only a guarded command", run)
        since = record.notes[run.id].accepted_at
        if is_guarded and all(each.asks_before_exec for each in record.settings_since(since)):
            verdicts = [s.get("verdict") for s in run.steps if s.get("call_id") == call_id]
            check("approved" in verdicts, "only what was approved runs", run)

    def agent_prompted(self, run: Run, session_id: str, prompts: list[str]) -> None:
        if self.may_act(run):
            self._keeps_budgets(run)
            acp.prompted(self._record, run, session_id, prompts)

    def agent_allowed(self, run: Run, kind: str, mark: str) -> None:
        record = self._record
        self._made[mark] += 1
        if self.may_act(run):
            acp.allowed(record, run, kind, mark, self._made[mark])
            was_seen = (record.life, mark) in self._allowed
            self._check(was_seen or not record.history.has_hook, "the hook sees every call", run)

    def announced(self, announce: Any, to: str | None) -> None:
        """`announce` reached the sink, or a requester that pulled it. `to` is its route's."""
        record, check = self._record, self._check
        check(record.heard.setdefault(announce.id, announce) == announce, "a repeat is the same")
        if announce.kind == "paused":
            paused = self._stored.runs.get(announce.run_id)
            check(not paused or announce.requester == paused.key, "it finds its owner")
            return
        question = record.questions.get(announce.id)
        run = question.run if question else self._stored.runs.get(announce.id)
        if run is None:
            was_erased = announce.id in record.notes or announce.kind == "question"
            check(was_erased, "only what is stored is announced", announce.id)
            return
        check((announce.tenant, announce.requester) == (run.tenant, run.key), "it finds its owner")
        route = json.loads(run.spec.get("route") or "{}").get("to")
        owners = [who for who in REQUESTERS if (who.tenant, who.key) == (run.tenant, run.key)]
        check(to == route == (owners[0].route or {}).get("to"), "it keeps its route", run, to)
        if announce.kind != "question":
            told = (announce.status, announce.result, list(announce.notes))
            stored = (run.status, run.outcome.get("result"), run.outcome.get("notes"))
            check(told == stored, "an announce tells the outcome", run, told, stored)

    def _keeps_stops(self, run: Run) -> None:
        """Nothing new starts in a suspension, or while another host may own the store."""
        record, now = self._record, self._record.now()
        kinds = ("suspension",) if run.kind == "lead" else ("suspension", "lease in doubt")
        for period in record.periods(kinds, record.opened_at + 1e-9):
            is_on = period.kind == "suspension" or now < period.end
            is_known = record.opened_at < period.start < now - record.slack
            is_excused = record.periods(("hook", "slow commits", "failing"), period.start - GRACE)
            self._check(
                not (is_on and is_known) or is_excused, f"nothing starts in a {period.kind}", run
            )

    def _keeps_budgets(self, run: Run) -> None:
        record, check, now = self._record, self._check, self._record.now()
        is_granted = any("max_turns" in spec.get("past_config", ()) for spec in run.specs)
        turns = min(
            max(run.limits("own turns")), math.inf if is_granted else record.most("max_turns", now)
        )
        check(run.turns < turns, "a run keeps to its turns", run)
        check(run.cost < max(run.limits("max_usd")), "a run keeps to its budget", run)
        # A charge that is stored after a midnight may be the day before's.
        is_day_clear = record.is_prompt_since(now - record.wall() % 86400)
        is_day_clear &= not record.periods("erasing", 0)
        for cap in record.caps_on(run, record.most, now):
            # What was stored in this instant may have come after the call's permit.
            charges = [c for c in record.charges if cap.covers(c.run) and c.at < now]
            if cap.is_daily:
                midnight = now - record.wall() % 86400 + record.slack
                charges = [charge for charge in charges if is_day_clear and charge.at > midnight]
            check(sum(charge.usd for charge in charges) < cap.usd, f"{cap.name} holds", run)
            if run.kind == "acp":
                continue  # it reserves nothing
            # Another runtime's cost isn't known before it is spent, and each call's is a dollar.
            spent = sum(charge.usd for charge in charges if charge.run.kind not in RUNTIMES)
            calls = sum(map(cap.covers, self._calling))
            has_room = calls == 1 or spent + calls <= cap.usd + 1e-6 or record.periods("reload", 0)
            check(has_room, f"calls in flight keep to {cap.name}", run, spent, calls)

    def _keeps_pace(self, run: Run, model: str) -> None:
        record, check, now = self._record, self._check, self._record.now()
        self._in_flight[_credential(run), model] += 1
        told_at, until = self._told_to_wait.get((_credential(run), model), (0, 0))
        if told_at < now < until - 0.01:
            excuses = ("reload", "erasing", "worker lost", "record refused", "lease in doubt")
            check(
                record.periods((*excuses, "clock jumps"), told_at),
                "Retry-After is obeyed",
                run,
                model,
            )
        if model.startswith("p/") and not record.periods("reload", record.opened_at):
            most = record.settings.provider_slots or math.inf
            calls = sum(n for (_, name), n in self._in_flight.items() if name.startswith("p/"))
            # A run whose record is refused loses its place as its call is cancelled, not after.
            calls -= sum(record.notes[r.id].was_refused for r in self._calling if r is not run)
            check(calls <= most, "a provider's maxConcurrent holds", run)
            gap = 60 / (record.settings.requests_per_minute or math.inf)
            check(now >= self._last_call_at + gap - 0.01, "requestsPerMinute holds", run)
            self._last_call_at = now
            self._takes_turns(run)

    def _takes_turns(self, caller: Run) -> None:
        """No tenant's calls keep another's first run from a paced provider while a slot is free."""
        record, runs = self._record, self._stored.unfinished.values()
        is_calm = record.is_prompt_since(record.now()) and not record.periods(MODEL_TROUBLE, 0)
        has_slot = sum(run.holds_slot for run in runs) < record.settings.slots
        waiting = [
            run.tenant
            for run in (runs if is_calm and has_slot and not record.settings.tenant_slots else ())
            if run.state.phase == "queued" and run.models and run.models[0].startswith("p/")
            if not (run.state.attempt or run.group or run.tenant == caller.tenant)
            if not self._stored.is_paused(run)
        ]
        self._passed_over = {each: self._passed_over.get(each, Counter()) for each in waiting}
        for tenant, rivals in self._passed_over.items():
            rivals[caller.tenant] += 1
            is_fair = rivals[caller.tenant] <= 1 + record.settings.slots
            self._check(is_fair, "tenants take turns at a pace", tenant, rivals)

    def _hears_all(self, run: Run, said: list[str]) -> None:
        notes, check = self._record.notes[run.id], self._check
        steers = [text for text in said if text.endswith("!")]
        check(len(set(steers)) == len(steers), "a steer is read once", run, steers)
        check(not self._record.refused.intersection(steers), "a refused steer is never read", run)
        places = [notes.stored_steers.index(text) for text in steers if text in notes.stored_steers]
        check(places == sorted(places), "steers keep their order", run, steers)
        notes.seen += [text for text in steers if text not in notes.seen]
        stored = [s["text"] for s in run.steps if s["role"] == "user" and "steer" in s]
        is_summarised = any(step["role"] == "summary" for step in run.steps)
        # A summary is used before it has committed.
        is_summarised |= any("turns are replaced by these notes" in text for text in said)
        check(is_summarised or set(stored) <= set(said), "a steer is never forgotten", run)
        tasks = [each.spec["summary"] for each in self._stored.session_of(run)]
        known = [task for task in tasks if any(f"\n\n{task}" in f"\n\n{text}" for text in said)]
        check(tasks[-1] in known, "a run knows its task", run)
        check(known == tasks or "p/small" in run.models, "a session keeps its history", run)
        if not run.turns and not is_summarised and "p/small" not in run.models:
            self._has_its_inputs(run, "\n".join(said))

    def _has_its_inputs(self, run: Run, shown: str) -> None:
        stored = self._stored
        earlier = filter(None, map(stored.runs.get, run.spec.get("after", ())))
        named = [r for e in earlier for r in (stored.members(e) if e.kind == "group" else [e])]
        is_long = sum(len(each.outcome["result"]) for each in named) > _MOST_QUOTED_CHARS
        for each in () if is_long and run.kind != "function" else named:
            lines = [line for line in shown.splitlines() if f'"runId":"{each.id}"' in line]
            is_shown = len(lines) == named.count(each) and f'"status":"{each.status}"' in lines[0]
            self._check(is_shown, "a run gets the results before it, once", run, each)
        attached = f"attached to {run.name.partition('.')[0]}"
        if attached in self._record.asked_for:
            self._check(attached in shown, "a run gets its attachments", run)


def _credential(run: Run) -> str | None:
    """Only one of the tenants has keys of its own."""
    return run.tenant if run.tenant == "acme" else None


def _is_valid(messages: Sequence[Any]) -> bool:
    """What a provider checks: each call is followed at once by its one result."""
    owed: list[str] = []
    for message in messages:
        if hasattr(message, "call_id"):
            if not owed or owed.pop(0) != message.call_id:
                return False
        elif owed:
            return False
        else:
            owed = [call.id for call in getattr(message, "calls", ())]
    return not owed and not hasattr(messages[0], "calls") and not hasattr(messages[-1], "calls")
