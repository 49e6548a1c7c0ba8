"""What each caller was promised by its reply. `began` is when it asked."""

import math
from typing import Any

from benchmarks.simulation.oracles import endings
from benchmarks.simulation.record import GRACE, Record
from benchmarks.simulation.stored import Question, Run
from subagents import SubagentsError

_DAY = 86400


def accepted(record: Record, run_id: str, name: str) -> None:
    run = record.stored.runs.get(run_id)
    is_right = run.name == name if run else run_id in record.notes
    record.check(is_right, "accepted means committed", name)


def retry_of(record: Record, group: Run) -> Run | None:
    runs = record.stored.runs.values()
    return next((run for run in runs if run.terms and run.terms[0]["retry_of"] == group.id), None)


def refused(
    record: Record, error: Exception, began: float, requester: str, run: Run | None
) -> None:
    """A refusal has a cause. `run` is what the request was about, if that existed."""
    text, tenant = str(error), requester.partition("\x1f")[0]
    rows = [each for each in record.stored.runs.values() if each.requester == requester]
    if type(error).__name__ in ("StoreError", "Unavailable"):
        is_right = bool(record.periods(("failing commits", "record refused"), began - GRACE))
    elif type(error).__name__ == "SupervisorClosed":
        # A client stops repeating a request whose receipt may have expired.
        gave_up = "no owner answered" in text
        causes = ("stop", "failing commits", "clock jumps") if gave_up else "stop"
        is_right = bool(record.periods(causes, began))
    elif "maxChildrenPerAgent" in text:
        live = [r for r in rows if not r.group and (not r.status or _ended_since(record, r, began))]
        in_flight = len(record.periods(f"spawning {requester}", began)) - 1
        is_right = len(live) + in_flight >= record.least("max_children", began)
    elif "usdPerDay" in text:
        is_right = _has_spent_the_day(record, requester, began)
    elif "maxPendingSteers" in text:
        sent = len(record.periods(f"steering {run and run.session}", 0)) - 1
        is_right = sent >= record.least("max_pending_steers", began)
    elif "archived or erased" in text:
        is_right = run is not None and _may_be_archived(record, run)
    elif "being erased" in text or "that you can reach" in text:
        is_right = bool(record.periods(f"erasing {tenant}", began))
    elif "thread could not" in text:
        is_right = bool(record.periods("sink", began))
    elif "has been erased" in text:
        is_right = run is not None and (run.state.erased or run.id not in record.stored.runs)
    elif "turn must be at most" in text or "yet to be given" in text:
        is_right = run is not None and (
            not run.status or run.turns < 2 or _ended_since(record, run, began)
        )
    elif "would lack its changes" in text:
        is_right = run is not None and (not run.status or _ended_since(record, run, began))
    elif "was retried, but" in text:
        was_retried = run is not None and len(record.retry_caps[run.id]) > 1
        is_right = was_retried and retry_of(record, run) is None
    elif "its retry" in text or "just been retried" in text:
        is_right = run is not None and retry_of(record, run) is not None
    elif "which its retries share" in text:
        is_right = run is not None and any(
            record.spent_with_retried(run) >= (usd or run.limits("total_usd")[-1])
            for usd in record.retry_caps[run.id]
        )
    elif "a tenant needs sharedKeys" in text:
        is_right = tenant == "acme"
    elif "for a tenant's run needs a sandbox" in text:
        is_right = tenant in ("acme", "beta")
    elif "maxRunTimeoutSeconds" in text:
        is_right = record.least("max_timeout", began) < math.inf
    elif "allowModels" in text or "no longer be used" in text:
        is_right = any(len(each.allowed_models) < 3 for each in record.settings_since(began))
    elif any(words in text for words in ("there is no", "has no run", "no longer kept")):
        is_right = run is None or run.id not in record.stored.runs or "delete" in text
    else:
        # A tool's refusal has only its text, so that of the store has lost its type.
        causes = ("failing commits", "record refused", "stop")
        is_right = type(error) is SubagentsError and bool(record.periods(causes, began - GRACE))
    record.check(is_right, "a refusal has a cause", repr(error))


def steered(record: Record, run: Run, text: str, was_taken: bool, began: float) -> None:
    notes, check = record.notes[run.id], record.check
    if not was_taken:
        record.refused.add(text)
        is_ending = run.status or run.is_closing or run.state.phase == "running"
        check(is_ending and text not in notes.seen, "only an ending refuses a steer", run)
    elif run.status:
        endings.check_steer(record, run, text)
    else:
        notes.steers.append(text)
        is_stored = (run, text) in record.stored.steers or text in [
            step.get("text") for step in run.steps
        ]
        check(is_stored, "accepted means committed", text)
        unread = sum(each is run for each, _ in record.stored.steers)
        is_within = unread <= record.most("max_pending_steers", 0) or record.periods("offline", 0)
        check(is_within, "maxPendingSteers holds", run)


def followed(record: Record, earlier: Run, began: float) -> None:
    """A message has started a new run in an ended run's session."""
    minutes = record.most("archive_minutes", 0) if record.least("archive_minutes", 0) else math.inf
    minutes = max(minutes, 60) if record.notes[earlier.id].killed_offline else minutes
    if earlier.spec.get("mode") == "session" and earlier.status != "killed":
        minutes = max(minutes, _DAY / 60)
    idle = began - record.notes[earlier.id].moved_at
    is_held = any(
        run.id in record.stored.outbox or run.id in record.acknowledged
        for run in record.stored.session_of(earlier)
    )
    is_open = idle <= minutes * 60 + record.slack or is_held or record.periods("clock jumps", 0)
    record.check(is_open, "an archived session takes no message", earlier)


def killed(record: Record, run: Run, was_cause: bool, began: float) -> None:
    notes, check = record.notes[run.id], record.check
    check(run.status or run.is_closing, "a kill returns once the ending is stored", run)
    if was_cause:
        check(not notes.was_killed, "one kill ends a run", run)
        notes.was_killed = True
        is_killed = run.status in (None, "killed") or (run.kind, run.status) == ("group", "success")
        check(is_killed, "a kill that won ends its run", run)
    elif run.status == "killed" and not run.group and ":lead:" not in run.requester:
        others = record.periods((f"killing {run.id}", f"erasing {run.tenant}"), 0)
        check(len(others) > 1, "a kill says that it ended its run", run)
    # With no owner, nobody else would close the worktree.
    closes_worktree = run.kind == "group" or record.is_during("offline")
    may_wait_for_git = closes_worktree and record.periods("git is slow", began)
    if record.is_prompt_since(began) and not may_wait_for_git:
        seconds = record.now() - began
        check(seconds <= GRACE + 2 + 2 * record.slack, "a kill is prompt", run, seconds)


def settled(record: Record, question: Question, verdict: tuple[str, str], won: bool) -> None:
    check, run = record.check, question.run
    answers = [
        (step["verdict"], step.get("text", ""))
        for step in run.steps
        if step["role"] == "answer" and step["call_id"] == question.call_id
    ]
    if won:
        check(question.id not in record.settled, "a question is settled once", run)
        was_cut = not answers and run.failed_tries  # a new try drops the steps of the last
        check(answers == [verdict] or was_cut, "accepted means committed", run, answers)
        record.settled[question.id] = verdict
    else:
        is_late = question.id not in record.stored.open_questions
        is_late |= record.wall() >= question.expires_at or bool(record.periods("clock jumps", 0))
        check(is_late, "an open question can be settled", run)


def waited(record: Record, run: Run, outcome: Any) -> None:
    told = (outcome.run_id, outcome.status, outcome.result, outcome.cost)
    stored = (run.id, run.status, run.outcome.get("result"), run.outcome.get("cost"))
    record.check(told == stored, "a wait gives the stored outcome", told, stored)


def erased(record: Record, tenant: str, began: float) -> None:
    stored = record.stored
    if not record.periods(f"spawning {tenant}", record.now() - record.slack):
        tables = stored.mentions(tenant)
        if record.periods(f"pausing {tenant}", began):  # which may be stored just after
            tables = [table for table in tables if table != "pauses"]
        record.check(not tables, "nothing of an erased tenant stays", tenant, tables)


def _ended_since(record: Record, run: Run, began: float) -> bool:
    return record.notes[run.id].moved_at >= began - record.slack or not record.is_prompt_since(
        began
    )


def _has_spent_the_day(record: Record, requester: str, began: float) -> bool:
    charges, unstored = record.charges, math.inf
    if record.is_prompt_since(began):
        charges = [charge for charge in charges if charge.day >= (record.wall() - 60) // _DAY]
        unstored = record.most("slots", 0) + len(record.periods("record refused", 0))
    tenant = requester.partition("\x1f")[0]
    own = sum(charge.usd for charge in charges if charge.run.payer == requester) + unstored
    shared = sum(charge.usd for charge in charges if charge.run.tenant == tenant) + unstored
    caps = record.least("usd_per_day", began), record.least("tenant_usd_per_day", began)
    return any(
        spent >= cap and cap < math.inf for spent, cap in zip((own, shared), caps, strict=True)
    )


def _may_be_archived(record: Record, run: Run) -> bool:
    session = record.stored.session_of(run)
    if run.id not in record.stored.runs or run.state.erased or record.periods("clock jumps", 0):
        return True
    positive = [each.archive_minutes for each in record.settings_since(0) if each.archive_minutes]
    seconds = min([*positive, 60] if record.periods("offline", 0) else positive, default=math.inf)
    seconds *= 60
    last = next((each for each in reversed(session) if each.status), run)
    if last.spec.get("mode") == "session" and last.status != "killed":
        seconds = max(seconds, _DAY)
    return record.wall() >= (last.state.ended_at or math.inf) + seconds - 0.01
