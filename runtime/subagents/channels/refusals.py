"""Backs off from a service that refuses us: once for all announces, and not once for each."""

import math

import attrs
import trio

from subagents.backoff import Backoff
from subagents.bounded_cache import BoundedCache

_DELAY = Backoff(first=1, longest=60)
# One or two requests may fail by their own fault, and that mustn't hold up the others.
_REQUESTS_TO_BLAME_THE_SERVICE = 3


@attrs.define
class _Streak:
    """The failures since the last success. `requests` are the first few that failed."""

    requests: set[str] = attrs.Factory(set)
    cause: str = ""
    pauses: int = 0
    until: float = -math.inf


class Refusals:
    """Which places of one service, such as its channels, take no request for now."""

    def __init__(self) -> None:
        self._streaks: BoundedCache[str, _Streak] = BoundedCache(10_000)

    def why_not(self, place: str) -> str | None:
        streak = self._streaks.get(place)
        if streak is None or (seconds := streak.until - trio.current_time()) <= 0:
            return None
        return f"is left alone for {math.ceil(seconds)}s, as it {streak.cause}"

    def failed(
        self, place: str, request_id: str, cause: str, *, is_certain: bool, seconds: float = 0
    ) -> None:
        """With `is_certain`, the fault is the service's. `seconds` is the wait it asked for."""
        now = trio.current_time()
        streak = self._streaks[place] = self._streaks.get(place) or _Streak()
        if len(streak.requests) < _REQUESTS_TO_BLAME_THE_SERVICE:
            streak.requests.add(request_id)
        if not (is_certain or len(streak.requests) == _REQUESTS_TO_BLAME_THE_SERVICE):
            return
        if streak.until <= now:  # otherwise it was sent before the pause, and counts once
            streak.pauses += 1
            streak.until = now + _DELAY.after(streak.pauses)
        streak.cause, streak.until = cause, max(streak.until, now + seconds)

    def succeeded(self, place: str) -> None:
        self._streaks.pop(place, None)
