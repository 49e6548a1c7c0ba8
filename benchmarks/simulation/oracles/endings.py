"""Every ending has a cause that really happened, and an outcome that tells the truth."""

import math

from benchmarks.simulation.oracles import acp
from benchmarks.simulation.record import GRACE, Record
from benchmarks.simulation.stored import Run

# A run that is this near a cap may be stopped by it, as each call costs a dollar.
_NEAR_USD = 2
_LONGEST_COOLDOWN = 62
_CORRECTIONS = 2
# A note quotes only the start of a long steer.
_QUOTED_CHARS = 60


def check_ending(record: Record, run: Run) -> None:
    announce, check = run.spec.get("announce", "always"), record.check
    outcomes = [each.outcome for each in (run, *record.stored.members(run))]
    missed_steer = any("act on the steer" in n for each in outcomes for n in each.get("notes", ()))
    has_problem = run.status != "success" or missed_steer
    is_announced = announce == "always" or (announce == "errors" and has_problem)
    to = record.stored.outbox.get(run.id)
    check(to == (run.requester if is_announced else None), "an ending is announced", run, to)
    cause = run.outcome["reason"] or run.status
    if run.kind == "group":
        _check_group(record, run)
        return
    check(_CAUSES[cause](record, run), f"only what earned it ends as {cause}", run, run.outcome)
    could_pause = run.spec.get("on_limit") == "pause" and run.kind == "agent"
    check(not (could_pause and cause in ("budget", "turn limit")), "a limit only pauses it", run)
    check(not _is_owed_a_retry(record, run), "a failed run is tried again", run, run.outcome)
    if run.kind == "acp":
        acp.check_ending(record, run)
    _check_verification(record, run)
    _check_totals(record, run)
    _check_runtime(record, run)
    notes = record.notes[run.id]
    check(not notes.worktree_is_open or notes.was_refused, "an ending closes its worktree", run)
    if notes.has_branch and not notes.was_refused:
        check(run.outcome["branch"], "an outcome names its branch", run)
    for text in notes.steers:
        check_steer(record, run, text)
    check(not notes.was_killed or run.status == "killed", "a kill that won ends its run", run)


def check_retry(record: Record, run: Run, why: str) -> None:
    """A try has failed, and the run is to start again."""
    notes, check = record.notes[run.id], record.check
    record.faults["tried again"] += 1
    check(run.failed_tries <= run.spec.get("retries", 0), "a run keeps to its retries", run)
    check(not notes.had_effect, "no retry repeats an effect", run)
    check(not notes.must_be_silent, "a killed run isn't retried", run)
    is_in_vain = "ended as budget" in why or "ended as dependency" in why
    check(not is_in_vain, "no retry is in vain", run, why)
    notes.begin_next_try(record.now())


def _is_owed_a_retry(record: Record, run: Run) -> bool:
    has_failed = run.status == "timeout" or run.outcome["reason"] in ("model error", "unverified")
    may_have_acted = any(s["role"] == "started" or s.get("calls") for s in run.steps)
    is_plain = run.session == run.number and not (run.group or record.notes[run.id].was_refused)
    has_tries = run.failed_tries < run.spec.get("retries", 0)
    return has_failed and has_tries and is_plain and not may_have_acted


def check_steer(record: Record, run: Run, text: str) -> None:
    is_seen = text in record.notes[run.id].seen
    is_reported = any(text[:_QUOTED_CHARS] in note for note in run.outcome["notes"])
    needs_turn = run.status == "success" and run.kind != "function"
    holds = is_seen or (is_reported and not needs_turn)
    record.check(holds, "a steer is applied or reported", run, text)


def _check_group(record: Record, group: Run) -> None:
    members, check = record.stored.members(group), record.check
    check(all(member.status for member in members), "a group ends after its members", group)
    all_succeeded = all(member.status == "success" for member in members)
    check(all_succeeded == (group.status == "success"), "a group's status is its members'", group)
    check(group.status != "killed" or was_killed(record, group), "a killed group was", group)
    cost = group.outcome["cost"]
    is_right = cost is None or math.isclose(cost, sum(member.cost for member in members))
    check(is_right, "a group's cost is its members'", group, cost)
    if record.notes[group.id].was_killed and not all_succeeded:
        check(group.status == "killed", "a kill that won ends its group", group)


def _check_verification(record: Record, run: Run) -> None:
    must_be = run.status == "success" and "verify" in run.spec
    is_accepted = record.notes[run.id].accepted in (
        run.outcome["result"],
        run.last_reply.get("text", ""),
    )
    record.check(is_accepted or not must_be, "no unverified run is a success", run)
    record.check(run.outcome["verified"] == must_be, "an outcome says if it is verified", run)


def _check_totals(record: Record, run: Run) -> None:
    notes, outcome, check = record.notes[run.id], run.outcome, record.check
    # A step that the store refused was still paid for.
    was_refused = notes.was_refused or record.stored.is_refusing(run)
    unstored = (outcome["cost"] or 0) - run.cost
    is_right = abs(unstored) < 1e-6 or (unstored > 0 and was_refused)
    check(is_right, "the cost is that of its steps", run, unstored)
    check(
        outcome["turns"] == run.turns or was_refused,
        "the turns are those of its steps",
        run,
        outcome,
    )
    if notes.losses or notes.was_refused:
        return
    texts = {step.get("text") for step in run.steps}
    # A stop may come before the host's hook has passed a reply, which is then only billed.
    only_billed = sum(step["role"] == "spent" for step in run.steps) * record.history.wraps_calls
    lost = [
        text
        for text, (_, life) in notes.replies.items()
        if text not in texts and life not in record.crashed_lives
    ]
    is_excused = len(lost) <= only_billed or record.periods("failing commits", 0)
    check(is_excused, "a reply is stored", run, lost)


def _check_runtime(record: Record, run: Run) -> None:
    notes, runtime = record.notes[run.id], run.outcome["runtime"]
    if not record.is_prompt_since(notes.accepted_at) or notes.was_refused or notes.killed_offline:
        return
    slack = record.slack * (1 + run.state.attempt)
    texts = {step.get("text") for step in run.steps}
    least = sum(seconds for text, (seconds, _) in notes.replies.items() if text in texts)
    if not record.periods("crash", notes.accepted_at):  # else the time since its last step is lost
        least += max(0, notes.waited - slack)
    most = min(notes.clocked, max(run.limits("timeout")) + GRACE * run.state.attempt)
    is_right = least - 0.01 <= runtime <= most + slack
    record.check(is_right, "the runtime is the time it ran", run, least, runtime, most)


def _succeeded(record: Record, run: Run) -> bool:
    last = run.last_reply
    text, start = last.get("text", ""), '{"text": "' * ("output_schema" in run.spec)
    is_final = text.startswith(f"{start}{run.name} done") and text == run.outcome["result"]
    is_silent = "silent" in run.script and not text and not last.get("calls")
    earlier = [record.stored.runs.get(run_id) for run_id in run.spec.get("after", ())]
    are_met = run.spec.get("allow_failures") or all(not e or e.status == "success" for e in earlier)
    children = [r for r in record.stored.unfinished.values() if r.key == run.spec["session_key"]]
    return bool((is_final or is_silent) and are_met and not children)


def was_killed(record: Record, run: Run) -> bool:
    notes, stored = record.notes, record.stored
    if notes[run.id].kill_asked_at is not None or ":lead:" in run.requester:
        return True
    is_paused = notes[run.id].paused_at is not None or notes[run.id].was_paused_on_leaving
    if record.is_leaving_for_good and is_paused:
        return True
    if record.periods(f"erasing {run.tenant}", notes[run.id].accepted_at):
        return True
    if not (run.group and (terms := record.terms_of(run))):
        return False
    members = stored.members(stored.runs[run.group])
    failed = any(member.status in ("failure", "timeout") for member in members)
    return notes[run.group].kill_asked_at is not None or (terms.fail_fast and failed)


def _timed_out(record: Record, run: Run) -> bool:
    notes = record.notes[run.id]
    # The limit that it was admitted under is in its spec, if it applies.
    limits = [each.max_timeout for each in record.settings_since(notes.accepted_at - 31)]
    later = [limit for limit in limits if limit and len(set(limits)) > 1]
    if run.session != run.number or run.is_fork or run.specs[1:] or (run.group and record.groups):
        later += [limit for limit in limits if limit]
    timeout = min(*run.limits("timeout"), *later, math.inf)
    is_cut_short = any("[Runtime]" in step.get("text", "") for step in run.steps)
    least = timeout / 2 if is_cut_short else timeout - 0.01 - record.slack
    return timeout < math.inf and bool(
        run.outcome["runtime"] >= least or not record.is_prompt_since(notes.accepted_at)
    )


def _ran_out_of_money(record: Record, run: Run) -> bool:
    caps = [(run.cost, min(run.limits("max_usd")))]
    since = record.notes[run.id].accepted_at
    first_day = record.today - int((record.now() - since) // 86400) - 1
    first_day = 0 if record.periods("clock jumps", 0) else first_day
    for cap in record.caps_on(run, record.least, since):
        charges = [c for c in record.charges if c.day >= first_day or not cap.is_daily]
        caps.append((sum(charge.usd for charge in charges if cap.covers(charge.run)), cap.usd))
    is_cut_short = any("[Runtime]" in step.get("text", "") for step in run.steps)
    may_be_unstored = any(notes.was_refused for notes in record.notes.values())
    near = math.inf if may_be_unstored else _NEAR_USD if is_cut_short else 1e-6
    return any(cap < math.inf and spent >= cap - near for spent, cap in caps)


def _ran_out_of_turns(record: Record, run: Run) -> bool:
    """Under a config that has been in force since its last reply, so a raised budget counts."""
    replies = [charge.at for charge in record.charges if charge.run is run]
    least = record.least("max_turns", max(replies, default=0))
    return bool(run.turns >= min(*run.limits("own turns"), least))


def _ran_out_of_attempts(record: Record, run: Run) -> bool:
    attempts, notes = run.spec.get("verify", {}).get("attempts", 0), record.notes[run.id]
    is_last_unstored = record.stored.is_refusing(run) or notes.was_refused
    # A command that was refused its start uses an attempt too.
    unrun = sum(step.get("verdict") in ("denied", "expired") for step in run.steps)
    has_hook_failed = "command" in run.spec.get("verify", ()) and record.periods("hook", 0)
    were_made = attempts <= notes.checks + unrun or bool(has_hook_failed)
    return attempts - is_last_unstored <= run.rejections <= attempts and were_made


def _had_no_model(record: Record, run: Run) -> bool:
    notes = record.notes[run.id]
    if notes.misbehaved or _lost_a_model(record, run):
        return True
    since = notes.accepted_at - _LONGEST_COOLDOWN - record.slack
    if record.periods(("crash", "stop", "clock jumps"), since - 400):
        since = 0  # an outage is stored, and so outlasts the host's absence
    patience = record.least("max_wait_minutes", notes.accepted_at) * 60
    if not patience:
        since = 0  # A model is down until its probe is answered, and this run won't wait for that.
    providers = tuple(f"bad key {model[0]}" for model in run.models)
    if record.periods(providers, since):
        return True
    if not patience and record.periods(tuple(f"busy {model}" for model in run.models), since):
        return True  # any other run waits for a busy model for as long as it takes
    if record.periods(
        tuple(f"{kind} {m}" for kind in ("stall", "poison") for m in run.models), since
    ):
        return True
    waited = 0.0
    for model in run.spec["models"]:
        outages = record.periods((f"outage {model}", f"rate limit {model}"), 0)
        if not outages:
            return False
        waited += sum(period.end - period.start + _LONGEST_COOLDOWN for period in outages)
    return waited >= patience or not record.is_prompt_since(since) or notes.clocked >= patience


def _lost_a_model(record: Record, run: Run) -> bool:
    """Whether a config other than the one that admitted it has taken one of its models."""
    since = record.notes[run.id].accepted_at - 31
    allowed = {each.allowed_models for each in record.settings_since(since)}
    return len(allowed) > 1 and any(set(run.models) - set(each) for each in allowed)


def _was_interrupted(record: Record, run: Run) -> bool:
    notes = record.notes[run.id]
    crashed_often = run.state.crashes + notes.losses >= 3
    # A function begins again after a rejection, without its earlier saves.
    may_lack_a_save = notes.saved is None or run.rejections > 0
    had_no_save = run.kind == "function" and run.state.attempt > 1 and may_lack_a_save
    longest = record.least("max_absence_hours", 0) * 3600
    # A host says that it is up only now and then, and one that is idle says nothing.
    away = record.periods(("crash", "stop", "clock jumps"), notes.accepted_at)
    was_long_away = longest < math.inf and bool(away)
    had_no_save |= notes.lost_session
    return crashed_often or had_no_save or was_long_away or _lost_a_model(record, run)


def _followed_a_failure(record: Record, run: Run) -> bool:
    earlier = [record.stored.runs.get(run_id) for run_id in run.spec.get("after", ())]
    has_failed = any(each and each.status not in (None, "success") for each in earlier)
    return has_failed and not run.spec.get("allow_failures") and not run.state.attempt


def _met_a_broken_part(record: Record, run: Run) -> bool:
    notes = record.notes[run.id]
    git_failed = run.spec.get("worktree") and record.periods("git fails", notes.accepted_at)
    return bool(notes.was_refused or git_failed)


def _broke_its_schema(record: Record, run: Run) -> bool:
    is_broken = record.notes[run.id].broken_replies > _CORRECTIONS or "silent" in run.script
    return "output_schema" in run.spec and is_broken


_CAUSES = {
    "success": _succeeded,
    "killed": was_killed,
    "timeout": _timed_out,
    "budget": _ran_out_of_money,
    "turn limit": _ran_out_of_turns,
    "unverified": _ran_out_of_attempts,
    "model error": _had_no_model,
    "interrupted": _was_interrupted,
    "dependency": _followed_a_failure,
    "internal error": _met_a_broken_part,
    "commit failed": _met_a_broken_part,
    "agent error": lambda record, run: (
        "raise" in run.script or (run.kind == "acp" and record.notes[run.id].misbehaved)
    ),
    "loop": lambda record, run: False,
    "invalid output": _broke_its_schema,
}
