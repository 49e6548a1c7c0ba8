"""The other end of a lead's link, where a child has the supervisor."""

import math
from collections.abc import Callable, Sequence

import trio

from subagents.actors.child.link import Link
from subagents.core import link as messages
from subagents.core.cooldowns import Cooldowns
from subagents.core.failures import Failure
from subagents.core.link import AskModel, Denied, FromChild, Granted
from subagents.core.runs import RunSpec
from subagents.core.tally import Tally
from subagents.core.transcript import Entry, Note


class Desk:
    """Records the lead's steps, keeps its budget, and picks a model that isn't cooling."""

    def __init__(
        self, spec: RunSpec, history: Sequence[Entry], record: Callable[[Entry], None]
    ) -> None:
        self.tally = Tally()
        self.model = spec.models[0]
        self.waiting_for: str | None = None
        self._spec, self._record = spec, record
        self._cooldowns = Cooldowns()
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
                self.record(Note(f"{model} failed ({kind}): {error}", message.usage, message.cost))
                now = trio.current_time()
                self._cooldowns.failed(model, link.run_id, kind, error, message.retry_after, now)
            case messages.ModelRecovered():
                self._cooldowns.recovered(message.model, link.run_id)

    async def _answer(self, ask: AskModel, link: Link) -> None:
        link.receive(await self._permit(ask))
        self.waiting_for = None

    async def _permit(self, ask: AskModel) -> Granted | Denied:
        address = (ask.run_id, ask.attempt, ask.ticket)
        if refusal := self.tally.over_budget(self._spec):
            return Denied(*address, refusal[1], refusal[0])
        deadline = trio.current_time() + ask.patience
        while True:
            blocked = {}
            for model in ask.models:
                if (cooldown := self._cooldowns.blocking(model, trio.current_time())) is None:
                    self.model = model
                    return Granted(*address, model, self._cooldowns.begin_call(model, ask.run_id))
                blocked[model] = cooldown
            hopes = [c.until for c in blocked.values() if c.kind is Failure.RATE_LIMIT]
            if min(hopes, default=math.inf) > deadline:
                return Denied(*address, "; ".join(f"{m}: {c.error}" for m, c in blocked.items()))
            self.waiting_for = f"cooling down: {', '.join(blocked)}"
            await trio.sleep_until(min(hopes))
