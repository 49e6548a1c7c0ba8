"""What a host says to a run: a steer, or the answer to a question.

Each is stored before a child hears of it, so that a crash loses none.
"""

from collections.abc import Callable

from subagents.domain.runs import Kind, RunSpec
from subagents.domain.views import StoredSteer
from subagents.errors import Forbidden, InvalidRequest, StoreError
from subagents.policy.admission import checked_text
from subagents.policy.in_force import Policy
from subagents.protocol.child_messages import Answered, Steered
from subagents.protocol.requests import Continue, Settle
from subagents.store import operations as op
from subagents.store.changes import AnswerStored, SteerStored
from subagents.supervisor.mailbox import Asked
from subagents.supervisor.receipts import with_receipt
from subagents.supervisor.runs import Runs
from subagents.supervisor.services import Services


class Steers:
    def __init__(
        self, policy: Policy, services: Services, runs: Runs, next_number: Callable[[], int]
    ) -> None:
        self._policy, self._services, self._runs = policy, services, runs
        self._next_number = next_number

    def steer(
        self,
        spec: RunSpec,
        text: str,
        interrupt: bool,
        reply: Callable[[bool | Forbidden | StoreError], None],
        asked: Asked,
    ) -> None:
        """`reply` is given True once it is stored, or False if the run's ending is decided."""
        if spec.kind is Kind.GROUP:
            raise InvalidRequest("that is a group; send the message to one of its members")
        if (run := self._runs.live.get(spec.run_id)) and run.ending:
            reply(False)
            return
        limits = self._policy.config.agent(spec.agent_id).subagents
        text = checked_text("message", text, limits.max_steer_bytes, "maxSteerBytes")
        steer, most = StoredSteer(text, interrupt), limits.max_pending_steers
        add = op.AddSteer(spec.run_id, self._next_number(), steer, most)
        answer = spec.run_id if isinstance(asked.request, Continue) else None
        self._services.store.submit(with_receipt(asked, add, answer), reply)

    def settle(self, asked: Asked, request: Settle) -> None:
        text, limit = request.text, self._policy.config.defaults.subagents.max_steer_bytes
        if request.verdict == "answered" or text.strip():
            what = "answer" if request.verdict == "answered" else "reason"
            text = checked_text(what, text, limit, "maxSteerBytes")
        settle = op.SettleQuestion(
            request.requester, request.question_id, request.verdict, text.strip()
        )
        self._services.store.submit(with_receipt(asked, settle), asked.answer)

    def pass_on(self, stored: SteerStored | AnswerStored) -> None:
        """A run that has no child gets it from the store when it next starts."""
        if (run := self._runs.live.get(stored.run_id)) is None or not run.has_child:
            return
        run.has_news = True
        if isinstance(stored, AnswerStored):
            self._services.send(Answered(*run.address, stored.answer))
        else:
            steer = stored.steer
            self._services.send(Steered(*run.address, stored.number, steer.text, steer.interrupt))
