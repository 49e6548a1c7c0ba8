"""What must be true of the store after every commit."""

import json
import math
from typing import Any

from benchmarks.simulation.history import REQUESTERS
from benchmarks.simulation.oracles import endings
from benchmarks.simulation.oracles.scheduling import Scheduling
from benchmarks.simulation.record import PRIVATE, Charge, Record
from benchmarks.simulation.stored import AT_LIMIT, BY_OPERATOR, Question, Run, ends_a_try

_DAY = 86400
# A sink's attempt may hang for a minute, and the next comes within another.
_LONGEST_RETRY = 122
_LONGEST_TURN = 120
_MOST_IDLE_STARTS = 60


class Rows:
    def __init__(self, record: Record) -> None:
        self._record, self._stored, self._check = record, record.stored, record.check
        self.scheduling = Scheduling(record)
        self._recovered_life = 0

    def after_commit(self, is_recovery: bool = False) -> None:
        record, stored = self._record, self._stored
        outbox, questions = stored.outbox, stored.open_questions
        if (touched := stored.refresh()) is None:
            return
        is_recovery |= self._recovered_life < record.life and not record.is_during("offline")
        for run in touched:
            record.trace(" ", run.name, *run.state[:4], run.status, _roles(run.new_steps))
            if run.before.phase == "new":
                self._accepted(run)
            for step in run.new_steps:
                self._stepped(run, step)
                if ends_a_try(step):
                    endings.check_retry(record, run, step["text"])
        self._note_controls(touched)
        for run in touched:
            self._moved(run, is_recovery, outbox)
        for announce_id in stored.outbox:
            record.announced_at.setdefault(announce_id, record.now())
        for run, text in stored.steers:
            if text not in (steers := record.notes[run.id].stored_steers):
                steers.append(text)
        self._questions_changed(questions)
        self._announces_left(outbox, questions)
        self._waits_have_reasons()
        self.scheduling.after_commit(touched)
        for problem in stored.miscounts():
            self._check(False, "the store's counts are right", problem)
        if any(run.state.erased or run.state.phase == "forgotten" for run in touched):
            self.check_leftovers()

    def when_still(self) -> None:
        """Nothing is in flight, so what is due must have been done."""
        record, now = self._record, self._record.now()
        sinks = {who.stored_key for who in REQUESTERS if who.has_sink}
        for announce_id, requester in self._stored.outbox.items():
            since = max(record.announced_at[announce_id], record.opened_at)
            troubles = record.periods("sink", since)
            due_at = (
                max((p.end + _LONGEST_RETRY for p in troubles), default=since) + 1 + record.slack
            )
            is_late = requester in sinks and now > due_at and record.is_prompt_since(since)
            self._check(not is_late, "a sink that works gets each announce", announce_id)
        for run in self._stored.unfinished.values():
            paused_at = record.notes[run.id].paused_at
            # A hook that waits to ask its model again is a live function.
            may_leave = run.kind == "agent" and not record.notes[run.id].hooks_asking_again
            if paused_at is not None and run.holds_slot and may_leave:
                since = max(paused_at, record.notes[run.id].moved_at)
                is_late = now > since + _LONGEST_TURN and record.is_prompt_since(since)
                self._check(not is_late, "a paused run gives up its slot", run)

    def recovered(self) -> None:
        """A life's first commit is done."""
        record = self._record
        self._recovered_life = record.life
        for run in self._stored.unfinished.values():
            self._check(run.state.phase != "running", "nothing runs before the open", run)

    def check_leftovers(self) -> None:
        tables = list(self._stored.leftovers())
        self._check(not tables, "what is erased leaves no rows", tables)

    def _note_controls(self, touched: list[Run]) -> None:
        record, stored, check = self._record, self._stored, self._check
        for run in stored.unfinished.values():
            notes = record.notes[run.id]
            if record.is_leaving_for_good and (
                stored.is_paused(run) or notes.paused_at is not None
            ):
                notes.was_paused_on_leaving = True
            if stored.is_paused(run) != (notes.paused_at is not None):
                notes.paused_at = record.now() if notes.paused_at is None else None
                record.begin("pause", 0)
            if notes.paused_at is not None:
                check(run.state.reason != "model", "a pause stops a wait for a model", run)
            check(run.state.phase != "queued" or not run.state.paused, "the paused aren't queued")
        for run in touched:
            notes = record.notes[run.id]
            if len(run.specs) > notes.revisions:
                notes.revisions, notes.updated_at = len(run.specs), record.now()
                record.faults["update"] += 1
                record.begin("update", 0)
                if run.state.paused & run.before.paused & AT_LIMIT and not run.status:
                    check(self._is_at_a_limit(run), "lifting a limit resumes its run", run)
            lifted = run.before.paused & ~run.state.paused
            if lifted & BY_OPERATOR and not run.status:
                was_asked = record.periods((f"resuming {run.id}", "offline"), record.now() - 1e-9)
                check(was_asked, "only the operator lifts the operator's pause", run)
            told = [each for each in stored.outbox if each.startswith(f"{run.id}-paused")]
            is_at_limit = bool(run.state.paused & AT_LIMIT and not run.status)
            check(len(told) <= is_at_limit, "a lifted limit isn't announced", run)
            if is_at_limit and not run.before.paused & AT_LIMIT:
                record.faults["limit pauses"] += 1
                check(told and run.spec.get("on_limit") == "pause", "a limit's pause is announced")

    def _is_at_a_limit(self, run: Run) -> bool:
        if run.kind != "group":
            return run.cost >= run.limits("max_usd")[-1] or run.turns >= run.limits("max_turns")[-1]
        return self._record.spent_with_retried(run) >= run.limits("total_usd")[-1]

    def _accepted(self, run: Run) -> None:
        record, stored, check = self._record, self._stored, self._check
        notes = record.notes[run.id]
        notes.accepted_at = notes.moved_at = record.now()
        record.asked_for[run.name] -= 1
        check(record.asked_for[run.name] >= 0, "a request makes one run", run)
        check(run.name not in record.refused, "a refusal leaves nothing", run)
        earlier = [other for other in stored.session_of(run) if other.number < run.number]
        are_over = all(other.status and other.state.superseded for other in earlier)
        check(are_over, "a session has one run at a time", run, earlier)
        check(not run.state.erased or run.status, "an erased session stays so", run)
        if run.kind == "group":
            self._shares_its_cap(run)
        if not run.group and run.kind != "lead":
            live = sum(
                other.requester == run.requester and not other.group and other.number <= run.number
                for other in stored.unfinished.values()
            )
            limit = record.most("max_children", record.now() - 31)  # a thread may take that long
            check(live <= limit, "a requester keeps to maxChildrenPerAgent", run, live)
            self._has_money_left(run)

    def _shares_its_cap(self, group: Run) -> None:
        """A retry has the cap of the group that it retries, and starts from what that has spent."""
        record, terms = self._record, group.terms[0]
        earlier = self._stored.runs.get(terms["retry_of"])
        chain = record.notes[earlier.id].retry_chain if earlier else ()
        record.notes[group.id].retry_chain = (*chain, group.id)
        if earlier:
            record.faults["group retried"] += 1
            cap, spent = group.limits("total_usd")[0], record.spent_with_retried(earlier)
            caps = [usd or earlier.limits("total_usd")[-1] for usd in record.retry_caps[earlier.id]]
            is_shared = cap in caps and math.isclose(terms["earlier_usd"], spent) and spent < cap
            self._check(is_shared, "a retry shares its group's total_usd", group, terms, spent)

    def _has_money_left(self, run: Run) -> None:
        record, admitted_at = self._record, self._record.now() - 31
        if record.is_prompt_since(0) and not record.periods("erasing", 0):
            midnight = record.now() - record.wall() % _DAY + record.slack
            charges = [c for c in record.charges if midnight < c.at < admitted_at]
            for cap in record.caps_on(run, record.most, admitted_at):
                spent = sum(charge.usd for charge in charges if cap.covers(charge.run))
                self._check(
                    spent < cap.usd or not cap.is_daily, f"a spawn keeps to {cap.name}", run
                )

    def _stepped(self, run: Run, step: dict[str, Any]) -> None:
        record, notes, role = self._record, self._record.notes[run.id], step["role"]
        self._check(not run.before.ended_at, "an ended run has no more steps", run, step)
        self._check(PRIVATE not in step.get("text", ""), "what a hook removes isn't stored", run)
        if usd := step.get("cost"):
            record.billed[run.tenant or ""] += usd
            record.charges.append(Charge(run, usd, record.now(), record.today))
        if role == "assistant":
            notes.waited_for_outages = 0
            for call in step.get("calls", ()):
                notes.calls[call["id"]] = json.loads(call["arguments"]) | {"tool": call["name"]}
        if role in ("assistant", "tool", "answer", "started") or "steer" in step:
            # A function begins again after each rejection.
            most = 1 + run.rejections * (step.get("call_id") == run.id)
            # So does a call whose start was taken back.
            most += sum(
                step.get("call_id") in s.get("call_ids", ()) for s in run.steps if role == "started"
            )
            is_once = run.steps.count(step) <= most or not step.get("text", "-") or role == "saved"
            self._check(is_once, "a step is stored once", run, step)
        if role == "tool" and not any(map(ends_a_try, run.new_steps)):
            results = sum(
                s["role"] == "tool" and s["call_id"] == step["call_id"] for s in run.steps
            )
            self._check(results == 1, "a call has one result", run, step)
            self._has_result(run, step)

    def _has_result(self, run: Run, result: dict[str, Any]) -> None:
        call_id, check = result["call_id"], self._check
        call = self._record.notes[run.id].calls.get(call_id, {})
        answers = [s for s in run.steps if s["role"] == "answer" and s["call_id"] == call_id]
        verdict, text = (answers[0]["verdict"], answers[0].get("text")) if answers else (None, None)
        if call.get("tool") == "ask_parent" and not result.get("is_error"):
            check((verdict, text) == ("answered", result["text"]), "an answer arrives whole", run)
        if call.get("tool") == "guarded" and not result.get("is_error"):
            check(verdict == "approved", "only what was approved runs", run, result)
        if verdict in ("approved", "answered") and result.get("is_error"):
            has_excuse = result.get("unfinished") or self._record.history.has_hook
            has_excuse = has_excuse or "around_tool hook failed" in result["text"]
            if (
                run.kind == "acp"
            ):  # an interrupt or a reload may come between the answer and its use
                is_interrupted = run.id in self._record.interrupted_at
                has_excuse = has_excuse or (is_interrupted and "came first" in result["text"])
                has_excuse = has_excuse or "denies every permission" in result["text"]
            check(has_excuse, "an accepted answer is acted on", run, result)

    def _moved(self, run: Run, is_recovery: bool, outbox: dict[str, str]) -> None:
        record, check = self._record, self._check
        notes, before, state = record.notes[run.id], run.before, run.state
        check(state.phase != "ended again", "a run has one outcome", run)
        check(state.attempt >= before.attempt, "attempts only count up", run)
        if run.new_steps:
            notes.idle_starts.clear()
        notes.idle_starts[record.life] += state.attempt - before.attempt
        check(notes.idle_starts[record.life] <= _MOST_IDLE_STARTS, "a run doesn't spin", run)
        if (before.phase, before.reason) != (state.phase, state.reason):
            if before.phase in ("running", "closing") or before.reason == "model":
                notes.clocked += record.now() - notes.moved_at
            if before.reason == "model":
                self.scheduling.count_wait(run)
            notes.moved_at = record.now()
        if state.phase == "running" and before.phase != "running":
            check(state.attempt > before.attempt, "each start is a new attempt", run)
            group = self._stored.runs.get(run.group or "", run)
            is_due = record.wall() >= group.spec.get("start_at", 0) or record.periods(
                "clock jumps", 0
            )
            check(is_due, "nothing starts before its time", run)
        if not state.ended_at:
            self._counts_crashes(run, is_recovery)
        if state.ended_at and not before.ended_at:
            endings.check_ending(record, run)
        check(state.ended_at or not before.ended_at, "an ended run stays so", run)
        if state.phase == "forgotten":
            self._forgotten(run)
        elif state.erased and not before.erased:
            self._erased(run)

    def _counts_crashes(self, run: Run, is_recovery: bool) -> None:
        record, before, state, check = self._record, run.before, run.state, self._check
        if is_recovery and before.phase == "running":
            check(state.crashes == before.crashes + 1, "a crash counts against what ran", run)
            causes = ("failing commits", "record refused", "crash")
            may_be_unstored = record.periods(causes, record.opened_at - 1e6)
            check(may_be_unstored, "a clean stop leaves nothing running", run)
        elif state.crashes > before.crashes:
            is_explained = record.notes[run.id].losses or before.phase == "closing"
            check(is_explained, "only a crash counts as one", run)
        made_progress = any(
            step.get("is_progress")
            or step["role"] == "checked"
            or ends_a_try(step)
            or (step["role"] == "tool" and not step.get("unfinished"))
            for step in run.new_steps
        )
        if state.crashes < before.crashes:
            check(made_progress, "only progress clears crashes", run)
        elif made_progress and state.crashes and not record.notes[run.id].losses:
            check(not _has_whole_batch(run), "progress clears crashes", run)

    def _forgotten(self, run: Run) -> None:
        record, stored, check = self._record, self._stored, self._check
        check(run.before.ended_at, "only an ended run is forgotten", run)
        if record.is_during(f"erasing {run.tenant}"):
            return
        age = record.wall() - (run.before.ended_at or 0)
        is_due = age >= record.least("retain_days", record.now()) * _DAY - 0.01
        check(is_due or record.periods("clock jumps", 0), "a run is kept for retainDays", run, age)
        check(run.id not in stored.outbox, "a run outlasts its announce", run)
        check(run.group not in stored.runs, "a member outlasts its group", run)
        needs = [r for r in stored.unfinished.values() if run.id in r.spec.get("after", ())]
        check(not needs, "a run outlasts what comes after it", run, needs)

    def _erased(self, run: Run) -> None:
        record, session, check = self._record, self._stored.session_of(run), self._check
        check(run.spec.get("cleanup") == "delete", "only cleanup erases a transcript", run)
        is_over = all(each.status and each.id not in self._stored.outbox for each in session)
        check(is_over, "a session is erased only once it is announced", run)
        last = session[-1]
        if is_over and last.spec.get("mode") == "session" and last.status != "killed":
            is_idle = record.wall() - (last.state.ended_at or 0) >= _DAY - 0.01
            check(is_idle or record.periods("clock jumps", 0), "a session lasts a day", run)

    def _questions_changed(self, before: dict[str, Question]) -> None:
        record, stored, check = self._record, self._stored, self._check
        for question in stored.open_questions.values():
            check(not question.run.status, "an ending closes its questions", question.run)
            if question.id not in before:
                asked = [q for q in record.questions.values() if q[1:3] == question[1:3]]
                run = question.run
                may_ask_anew = run.kind == "function" or question.call_id.startswith("verify-")
                may_ask_anew &= run.id in record.interrupted_at
                check(len(asked) <= run.failed_tries or may_ask_anew, "a call asks once", run)
                record.questions[question.id] = question
                check(stored.outbox.get(question.id) == question.run.requester, "it is announced")
                hours = (question.expires_at - record.wall()) / 3600
                most = record.most("ask_timeout_hours", record.now()) + 1e-6
                check(hours <= most or record.periods("clock jumps", 0), "it expires on time")
        for question in before.values():
            if question.id not in stored.open_questions:
                self._closed(question)

    def _closed(self, question: Question) -> None:
        record, run, check = self._record, question.run, self._check
        check(question.id not in self._stored.outbox, "a closed question isn't announced", run)
        steps = [step for step in run.steps if step.get("call_id") == question.call_id]
        answer = next((step for step in steps if step["role"] == "answer"), None)
        if answer is None:
            has_result = any(step["role"] == "tool" for step in steps)
            is_over = run.status or run.is_closing or run.id in record.interrupted_at
            is_over = is_over or any(map(ends_a_try, run.new_steps))
            check(has_result or is_over, "a question closes for a reason", run)
        elif answer["verdict"] == "expired":
            is_due = record.wall() >= question.expires_at - 0.01
            check(is_due or record.periods("clock jumps", 0), "a question expires on time", run)
        else:
            given = (answer["verdict"], answer.get("text", ""))
            is_denied_for_good = record.is_leaving_for_good and given[0] == "denied"
            is_given = given in record.offered[question.id] or is_denied_for_good
            check(is_given, "an answer is one that was given", run)

    def _announces_left(self, outbox: dict[str, str], questions: dict[str, Question]) -> None:
        record, stored = self._record, self._stored
        for announce_id, requester in outbox.items():
            if announce_id in stored.outbox or announce_id in record.acknowledged:
                continue
            tenant = requester.partition("\x1f")[0]
            is_settled = announce_id in questions and announce_id not in stored.open_questions
            paused = stored.runs.get(announce_id.partition("-paused")[0])
            if "-paused" in announce_id and paused:
                is_settled = bool(
                    paused.status or paused.specs[1:] or paused.before.paused & ~paused.state.paused
                )
            is_leads = ":lead:" in requester
            may_go = is_settled or is_leads or record.is_during(f"erasing {tenant}")
            self._check(may_go, "an announce stays until it is acknowledged", announce_id)

    def _waits_have_reasons(self) -> None:
        stored, check = self._stored, self._check
        asking = {question.run for question in stored.open_questions.values()}
        for run in stored.unfinished.values():
            reason = run.state.reason
            if reason == "answer":
                check(run in asking, "a run waits only for an open question", run)
            if reason == "paused":
                check(run.state.paused, "a run is paused only by a pause", run)
            if reason == "members":
                has_work = any(r.group == run.id for r in stored.unfinished.values())
                check(has_work, "a group ends with its last member", run)
            if run.kind != "group" and (after := run.spec.get("after")):
                is_early = any(run_id in stored.unfinished for run_id in after)
                check(is_early or reason != "runs", "a run is released by the last before it", run)
                check(not (is_early and run.state.attempt), "a run comes after others", run)
        for run, _ in stored.steers:
            check(not run.status, "an ended run has no unread steers", run)


def _has_whole_batch(run: Run) -> bool:
    """Whether its latest save is new, or each call of its latest turn ran to its end."""
    last = run.steps[-1]
    turn = next((step for step in reversed(run.steps) if step["role"] == "assistant"), {})
    done = {s["call_id"] for s in run.steps if s["role"] == "tool" and not s.get("unfinished")}
    is_whole = turn.get("calls") and all(call["id"] in done for call in turn["calls"])
    return bool(last.get("is_progress") or (last["role"] == "tool" and is_whole))


def _roles(steps: list[dict[str, Any]]) -> str:
    return ",".join(step["role"] for step in steps)
