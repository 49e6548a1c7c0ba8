"""The pauses of tenants and of the supervisor. Links share one, so a pause needn't visit each."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio


class PausedScopes:
    """`scopes` has the paused tenants, and `ALL_TENANTS` if the supervisor is paused."""

    def __init__(self) -> None:
        self.scopes: frozenset[str] = frozenset()
        self._to_wake: dict[object, trio.Event] = {}

    def set(self, scopes: frozenset[str]) -> None:
        is_any_lifted, self.scopes = not scopes >= self.scopes, scopes
        if is_any_lifted:
            for event in self._to_wake.values():
                event.set()

    @contextmanager
    def waking(self, event: trio.Event) -> Iterator[None]:
        """Meanwhile, `event` is set whenever a pause is lifted."""
        self._to_wake[key := object()] = event
        try:
            yield
        finally:
            del self._to_wake[key]
