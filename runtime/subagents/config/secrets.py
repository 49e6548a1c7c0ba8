"""The secrets to hide: the config's, and the keys that the host has lent for model calls."""

from collections.abc import Iterable
from typing import Any

from subagents.caching import BoundedCache

# Every text is searched for every secret, so a lent key is let go some time after its run.
_RECENT_KEYS = 64


class Secrets:
    """One set for a supervisor's life. A reload adds to it, as an old key may still be good."""

    def __init__(self, configured: Iterable[str]) -> None:
        self.configured = frozenset(configured)
        self._held: dict[str, frozenset[str]] = {}
        self._recent: BoundedCache[str, None] = BoundedCache(_RECENT_KEYS)
        self.all: tuple[str, ...] = ()
        self._sort()

    def __reduce__(self) -> tuple[Any, ...]:
        return Secrets, (self.configured,)  # a worker learns a lent key only with its call

    def add_configured(self, secrets: Iterable[str]) -> None:
        self.configured |= frozenset(secrets)
        self._sort()

    def lend(self, key: str, run_id: str | None = None) -> None:
        """Hide a key for a while, and at least until this run is released."""
        is_new = key not in self._recent
        self._recent[key] = None
        if run_id:
            self._held[run_id] = self._held.get(run_id, frozenset()) | {key}
        if is_new:
            self._sort()

    def release(self, run_id: str) -> None:
        for key in self._held.pop(run_id, ()):
            self._recent[key] = None

    def _sort(self) -> None:
        """Longest first, so that a secret which contains another is hidden whole."""
        known = self.configured.union(self._recent, *self._held.values())
        self.all = tuple(sorted(known, key=len, reverse=True))
