"""Getting a steer to its run, whether that is running or only a row."""

from subagents.domain.runs import GROUP_RUNTIME, RunSpec
from subagents.errors import Forbidden, InvalidRequest, StoreError
from subagents.policy.admission import checked_text
from subagents.policy.in_force import Policy
from subagents.protocol.requests import Continue
from subagents.runloop import wall_time
from subagents.store import operations as op
from subagents.store.records import StoredSteer
from subagents.supervisor.effects import AskAgain, Commit, Effects, Reply, Send, Withdraw
from subagents.supervisor.ledger import Ledger
from subagents.supervisor.mailbox import Asked
from subagents.supervisor.outcomes import Outcomes
from subagents.supervisor.runs import Runs


class Steering:
    """Stores each steer before its child hears of it, so that none is lost in a crash."""

    def __init__(self, policy: Policy, ledger: Ledger, runs: Runs, outcomes: Outcomes) -> None:
        self._policy, self._ledger, self._runs, self._outcomes = policy, ledger, runs, outcomes

    def steer(self, asked: Asked, spec: RunSpec, text: str, interrupt: bool) -> Effects:
        """Serves a `Steer`, and a `Continue` that has found its session's run unfinished."""
        if spec.runtime == GROUP_RUNTIME:
            raise InvalidRequest("that is a group; send the message to one of its members")
        run = self._runs.live.get(spec.run_id)
        if run and run.state.ending:
            if isinstance(asked.request, Continue):
                run.asks_after_end += (asked,)
            else:
                yield Reply(asked, False)
            return
        limits = self._policy.config.agent(spec.agent_id).subagents
        text = checked_text("message", text, limits.max_steer_bytes, "maxSteerBytes")
        number, steer = self._ledger.next_number(), StoredSteer(text, interrupt)
        self._runs.unstored_steers.setdefault(spec.run_id, {})[number] = steer
        if run:
            run.steers[number] = steer
        yield Commit(
            op.AddSteer(spec, number, steer, limits.max_pending_steers, wall_time()), asked
        )

    def stored(
        self, add: op.AddSteer, result: op.SteerAdded | op.TooMany | StoreError | None, asked: Asked
    ) -> Effects:
        run_id, is_message = add.spec.run_id, isinstance(asked.request, Continue)
        unstored, run = self._runs.unstored_steers, self._runs.live.get(run_id)
        del unstored[run_id][add.number]
        if not unstored[run_id]:
            del unstored[run_id]
        if isinstance(result, op.SteerAdded):
            if run and run.has_child:
                yield Send(run.steered(add.number))
            yield Withdraw(result.questions)
            yield from self._runs.woken(result.woken)
            yield Reply(asked, self._outcomes.ticket_for(add.spec) if is_message else True)
            return
        if run:
            del run.steers[add.number]
        if isinstance(result, op.TooMany):
            problem = f"{result.count} steers are still waiting to be applied, which is the limit"
            yield Reply(asked, Forbidden(f"{problem} (subagents.maxPendingSteers)"))
        elif result is None and is_message:
            yield AskAgain(asked)
        else:
            yield Reply(asked, result or False)
