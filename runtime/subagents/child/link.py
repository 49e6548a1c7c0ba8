"""A child's end of its link."""

from collections.abc import Callable

import trio

from subagents.domain.lifecycle import Reason
from subagents.future import Slot
from subagents.protocol.child_messages import Denied, FromChild, Granted, Start, Steered, Stop


class RunFailed(Exception):
    """Ends a run as a failure."""

    def __init__(self, reason: Reason, text: str) -> None:
        super().__init__(text)
        self.reason = reason


class Link:
    """Sends messages, and takes them in without a queue: a `Stop` cancels at once."""

    __slots__ = ("_answers", "_tickets", "attempt", "run_id", "scope", "send", "steers", "turn")

    def __init__(self, start: Start, send: Callable[[FromChild], None]) -> None:
        self.run_id, self.attempt, self.send = start.run_id, start.attempt, send
        self.steers = start.steers
        # Around the whole run. Its deadline is the timeout, and a kill cancels it.
        self.scope = trio.CancelScope()
        if start.seconds_left is not None:
            self.scope.deadline = trio.current_time() + start.seconds_left
        # Inside that, around the work that a steer may interrupt.
        self.turn: trio.CancelScope | None = None
        self._tickets = 0
        self._answers: dict[int, Slot[Granted | Denied]] = {}

    def ticket(self) -> int:
        self._tickets += 1
        return self._tickets

    async def ask(self, ticket: int, question: FromChild) -> Granted | Denied:
        """The question is sent even if the task is already cancelled."""
        slot = self._answers[ticket] = Slot()
        self.send(question)
        try:
            return await slot.wait()
        finally:
            del self._answers[ticket]

    def receive(self, message: Steered | Stop | Granted | Denied) -> None:
        if isinstance(message, Granted | Denied):
            if slot := self._answers.get(message.ticket):
                slot.fill(message)
        elif isinstance(message, Steered):
            self.steers += (message,)
            if message.interrupt and self.turn:
                self.turn.cancel()
        else:
            self.scope.cancel()
