"""The other end of a lead's link, where a child has the supervisor."""

from collections.abc import Callable, Sequence

import trio

from subagents.child.link import Link
from subagents.domain.runs import RunSpec
from subagents.domain.tally import Tally
from subagents.domain.transcript import Entry
from subagents.protocol import child_messages as messages
from subagents.protocol.child_messages import AskModel, Denied, FromChild, Granted
from subagents.supervisor.gate import Gate

_RECHECK_SECONDS = 0.25


class Desk:
    """Records the lead's steps, keeps its budget, and picks a model by the shared cooldowns."""

    def __init__(
        self, spec: RunSpec, history: Sequence[Entry], record: Callable[[Entry], None], gate: Gate
    ) -> None:
        self.tally = Tally()
        self.model = spec.models[0]
        self.waiting_for: str | None = None
        self._spec, self._record = spec, record
        self._gate, self._cooldowns = gate, gate.cooldowns
        for entry in history:
            self.tally.add(entry)

    def record(self, entry: Entry) -> None:
        self._record(entry)
        self.tally.add(entry)

    def receive(self, message: FromChild, link: Link, nursery: trio.Nursery) -> None:
        match message:
            case messages.Step():
                self.record(message.message)
                link.receive(Granted(link.run_id, link.attempt, message.ticket))
            case messages.AskModel():
                nursery.start_soon(self._answer, message, link)
            case messages.ModelFailed(model=model, kind=kind, error=error):
                self.record(message.note())
                now = trio.current_time()
                self._cooldowns.failed(model, link.run_id, kind, error, message.retry_after, now)
                self._gate.reconsider_soon()
            case messages.ModelRecovered():
                self._gate.recovered(message)

    def close(self) -> None:
        if self._cooldowns.abandon_probe(self._spec.run_id):
            self._gate.reconsider_soon()

    async def _answer(self, ask: AskModel, link: Link) -> None:
        link.receive(await self._permit(ask))
        self.waiting_for = None

    async def _permit(self, ask: AskModel) -> Granted | Denied:
        address = (ask.run_id, ask.attempt, ask.ticket)
        if refusal := self.tally.over_budget(self._spec):
            return Denied(*address, refusal[1], refusal[0])
        deadline = trio.current_time() + ask.patience
        cooldowns = self._cooldowns
        while not isinstance(
            choice := cooldowns.choose(ask.models, trio.current_time(), deadline), str
        ):
            if not choice.worth_waiting:
                return Denied(*address, choice.why)
            self.waiting_for = choice.why
            await trio.sleep_until(min(trio.current_time() + _RECHECK_SECONDS, deadline))
        self.model = choice
        return Granted(*address, choice, cooldowns.begin_call(choice, ask.run_id))
