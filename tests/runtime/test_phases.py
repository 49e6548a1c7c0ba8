"""The phase table, checked over every state that can be reached and every trigger."""

import pytest

from subagents import Reason, Status
from subagents.domain.phases import AS_ROW, WITH_CHILD, Action, Phase, State, Trigger, step
from subagents.domain.runs import Ending

ENDINGS = (Ending(Status.KILLED), Ending(Status.FAILURE, Reason.LOOP))
BRING_AN_ENDING = {Trigger.MUST_END, Trigger.CHILD_FINISHED, Trigger.CHILD_OVERDUE}
CHILD_IS_GONE = {
    *(Trigger.CHILD_FINISHED, Trigger.CHILD_LEFT, Trigger.NEEDS_MODEL, Trigger.NEEDS_WAKING)
}
STORES = {
    Phase.QUEUED: Action.STORE_QUEUED,
    Phase.DELAYED: Action.STORE_DELAYED,
    Phase.PARKED: Action.STORE_PARKED,
    Phase.COMMITTING: Action.STORE_OUTCOME,
}


def every_move():
    seen, unexplored = set(), [State(Phase.QUEUED)]
    while unexplored:
        if (before := unexplored.pop()) in seen:
            continue
        seen.add(before)
        for trigger in Trigger:
            for ending in ENDINGS if trigger in BRING_AN_ENDING else [None]:
                after, actions = step(before, trigger, ending)
                unexplored.append(after)
                yield before, trigger, after, actions


MOVES = list(every_move())


def test_every_phase_trigger_and_action_is_used():
    assert {before.phase for before, *_ in MOVES} == set(Phase)
    assert {trigger for before, trigger, after, _ in MOVES if after != before} == set(Trigger)
    assert {action for *_, actions in MOVES for action in actions} == set(Action)


def test_the_first_ending_is_kept_and_stored_once():
    for before, trigger, after, actions in MOVES:
        assert before.ending in (None, after.ending)
        if Action.STORE_OUTCOME in actions:
            assert after.ending is not None
            assert before.phase not in (Phase.COMMITTING, Phase.ENDED)
        if before.ending:
            assert after.phase in (Phase.STOPPING, Phase.COMMITTING, Phase.ENDED)
        if trigger is Trigger.MUST_END and before.phase is not Phase.ENDED:
            assert after.ending is not None


def test_a_run_has_one_child_at_most_and_never_loses_track_of_it():
    for before, trigger, after, actions in MOVES:
        had, has = before.phase in WITH_CHILD, after.phase in WITH_CHILD
        assert (Action.START_CHILD in actions) == (has and not had)
        assert (Action.ABANDON_CHILD in actions) == (
            had and not has and trigger not in CHILD_IS_GONE
        )
        assert (Action.STOP_CHILD in actions) == (
            before.phase is Phase.RUNNING != after.phase and has
        )
        assert not (had and has and trigger in CHILD_IS_GONE | {Trigger.CHILD_OVERDUE})


def test_a_run_is_stored_as_what_it_becomes():
    for before, _, after, actions in MOVES:
        stores = [action for action in actions if action in STORES.values()]
        if after.phase is not before.phase:
            assert stores == ([STORES[after.phase]] if after.phase in STORES else [])


@pytest.mark.parametrize("state", sorted({before for before, *_ in MOVES}, key=repr), ids=repr)
def test_no_child_can_keep_a_run_from_ending_or_the_host_from_stopping(state):
    def after(*triggers):
        now = state
        for trigger in triggers:
            now, _ = step(now, trigger, ENDINGS[0] if trigger in BRING_AN_ENDING else None)
        return now.phase

    assert after(Trigger.MUST_END, Trigger.CHILD_OVERDUE, Trigger.COMMITTED) is Phase.ENDED
    assert after(Trigger.HOST_STOPS, Trigger.CHILD_OVERDUE, Trigger.COMMITTED) in {
        *AS_ROW,
        Phase.ENDED,
    }
