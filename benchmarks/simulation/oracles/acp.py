"""What an ACP agent is promised, and what its run is."""

from benchmarks.simulation.record import INSTRUCTIONS, Record
from benchmarks.simulation.stored import Run


def session_made(record: Record, run: Run) -> None:
    steps = [step for each in record.stored.session_of(run) for step in each.steps]
    has_worked = any(step["role"] == "assistant" for step in steps)
    record.check(not has_worked, "an agent that has worked keeps its session", run)


def prompted(record: Record, run: Run, session_id: str, prompts: list[str]) -> None:
    """`prompts` are all that its session has been given."""
    notes, check, heard = record.notes[run.id], record.check, "\n\n".join(["", *prompts, ""])
    saves = [step["data"] for step in run.steps if step["role"] == "saved"]
    check(saves and session_id in saves[-1], "an agent's session is stored before its prompt", run)
    notes.agent_session = session_id
    tasks = [each.spec["summary"] for each in record.stored.session_of(run)]
    check(f"\n\n{tasks[-1]}" in heard, "a run knows its task", run)
    check(INSTRUCTIONS in heard, "an agent gets its instructions", run)
    steers = [text for text in prompts[-1].split("\n\n") if text.endswith("!")]
    check(not record.refused.intersection(steers), "a refused steer is never read", run)
    places = [notes.stored_steers.index(text) for text in steers if text in notes.stored_steers]
    check(places == sorted(places), "steers keep their order", run, steers)
    notes.seen += [text for text in steers if text not in notes.seen]
    stored = [step["text"] for step in run.steps if step["role"] == "user" and "steer" in step]
    check(all(f"\n\n{text}\n\n" in heard for text in stored), "a steer is never forgotten", run)


def allowed(record: Record, run: Run, kind: str, mark: str, times: int) -> None:
    """The agent may make a call, for so many `times` now."""
    notes, check = record.notes[run.id], record.check
    call_ids = [call_id for call_id, call in notes.calls.items() if call.get("mark") == mark]
    check(call_ids, "a call is stored before it runs", run)
    notes.had_effect = True
    modes = record.settings_since(record.now())
    check(any(each.permission_mode != "deny-all" for each in modes), "deny-all denies all", run)
    asks = (each.asks_before_exec or each.permission_mode != "approve-all" for each in modes)
    was_reloaded = record.periods("reload", notes.accepted_at)
    if kind == "execute" and all(asks) and not was_reloaded:
        approvals = sum(
            step.get("verdict") == "approved" and step["call_id"] in call_ids for step in run.steps
        )
        check(times <= approvals, "an approval is good for one call", run, times, approvals)


def check_ending(record: Record, run: Run) -> None:
    notes, check = record.notes[run.id], record.check
    is_abandoned = notes.was_refused or notes.losses
    check(record.life not in notes.processes or is_abandoned, "an ending ends its agent", run)
    billed = sum(each.cost for each in record.stored.session_of(run))
    spent = sum(usd for (session, _), usd in record.agents_usd.items() if session == run.session)
    # An agent reports its session's total, so a success also has what a crash kept from the store.
    least = record.agents_usd[run.session, notes.agent_session] if run.status == "success" else 0
    check(least <= billed <= spent, "an agent's cost is counted once", run, least, billed, spent)
