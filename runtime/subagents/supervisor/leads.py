"""Passes a lead's messages to the host's task that drives it. No worker ever starts a lead."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import attrs

from subagents.child.link import Link
from subagents.child.paused_scopes import PausedScopes
from subagents.protocol.child_messages import (
    Addressed,
    CatchUp,
    FromChild,
    PauseScopes,
    Start,
    ToChild,
)


@attrs.define
class LeadSeat:
    """Where a lead's next attempt arrives, if the supervisor starts one."""

    started: tuple[Start, Link] | None = None


class Leads:
    """The leads that a host is driving, by run id."""

    def __init__(self, post: Callable[[FromChild], None]) -> None:
        self._post = post
        self._seats: dict[str, LeadSeat] = {}
        self._paused_scopes = PausedScopes()

    @contextmanager
    def seat(self, run_id: str) -> Iterator[LeadSeat]:
        seat = self._seats[run_id] = LeadSeat()
        try:
            yield seat
        finally:
            del self._seats[run_id]

    def take(self, message: ToChild) -> bool:
        """Deliver a message if it is for a lead, and say whether it was."""
        if type(message) is PauseScopes:  # which the children must get too
            self._paused_scopes.set(message.scopes)
        if not (self._seats and isinstance(message, Addressed)):
            return False
        if (seat := self._seats.get(message.run_id)) is None:
            return False
        if isinstance(message, Start):
            seat.started = message, Link(message, self._post, self._paused_scopes)
        elif seat.started:
            assert not isinstance(message, CatchUp)  # a lead has no worker to answer it
            seat.started[1].receive(message)
        return True
