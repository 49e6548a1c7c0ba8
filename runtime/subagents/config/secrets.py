"""The secrets to hide: the config's, and the keys that the host has lent for model calls."""

import contextvars
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from subagents.bounded_cache import BoundedCache
from subagents.config.schema import MIB

PLACEHOLDER = "[redacted]"
# Shorter "secrets" are placeholders such as "not-needed", and hiding them would garble files.
SHORTEST_REAL_SECRET = 16
# Set in a child's task, and so in its tools' threads: its tenant, or "" if it has none.
CHILDS_TENANT = contextvars.ContextVar[str | None]("childs_tenant", default=None)

# How many lent keys stay hidden after their runs end. Without a limit, the set would only grow.
_RECENT_KEYS = 64
# Up to this product of secrets and characters, a search for each takes a few milliseconds.
_CHEAP_SEARCH = 10_000_000
_FEW_SECRETS = 8

Span = tuple[int, int]


class SecretSet:
    """Secrets that are looked for together."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self.secrets = tuple(sorted(secrets))

    def spans(self, text: str) -> Iterator[Span]:
        count = len(self.secrets)
        if count > _FEW_SECRETS and count * len(text) > _CHEAP_SEARCH:
            yield from (match.span() for match in self._pattern.finditer(_encodable(text)))
            return
        for secret in self.secrets:
            at = text.find(secret)
            while at >= 0:
                yield at, at + len(secret)
                at = text.find(secret, at + len(secret))

    @cached_property
    def _pattern(self) -> Any:
        """RE2 makes one pass over a text, however many alternatives there are."""
        import re2  # type: ignore[import-untyped]

        options = re2.Options()
        options.longest_match, options.max_mem = True, 256 * MIB
        return re2.compile("|".join(re2.escape(_encodable(s)) for s in self.secrets), options)


def _encodable(text: str) -> str:
    """The text with a question mark for each lone surrogate, so that no offset changes."""
    return text if text.isascii() else text.encode(errors="replace").decode()


class Redactor(NamedTuple):
    """Finds and hides the secrets of several sets, none of which is empty."""

    sets: Sequence[SecretSet] = ()

    @property
    def has_secrets(self) -> bool:
        return bool(self.sets)

    def spans(self, text: str) -> list[Span]:
        """Where the secrets are, in order. Those that overlap are joined."""
        joined: list[Span] = []
        for start, end in sorted(chain.from_iterable(each.spans(text) for each in self.sets)):
            if joined and start < joined[-1][1]:
                joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
            else:
                joined.append((start, end))
        return joined

    def redact(self, text: str) -> str:
        parts, reached = [], 0
        for start, end in self.spans(text) if self.sets else ():
            parts.append(text[reached:start])
            reached = end
        return PLACEHOLDER.join([*parts, text[reached:]])


class _Lent(NamedTuple):
    tenant: str
    key: str


class Secrets:
    """All of a supervisor's secrets. A reload only adds to them, as an old key may still work.

    A tenant chooses its own key, which may be a common word. So that key is hidden in the tenant's
    own runs and in what the host logs, and changes nothing that another's child sees.
    """

    def __init__(self, configured: Iterable[str]) -> None:
        self.configured = frozenset(configured)
        self._held: dict[str, frozenset[_Lent]] = {}
        self._recent: BoundedCache[_Lent, None] = BoundedCache(_RECENT_KEYS)
        # Tools' threads read these, so they are replaced and never emptied.
        self._lent: frozenset[_Lent] = frozenset()
        self._configured_sets: dict[int, SecretSet] = {}
        self._redactors: dict[tuple[str | None, int], Redactor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Secrets, (self.configured,)  # a worker learns a lent key only with its call

    def add_configured(self, secrets: Iterable[str]) -> None:
        self.configured |= frozenset(secrets)
        self._configured_sets, self._redactors = {}, {}

    def lend(self, key: str, run_id: str | None = None, tenant: str | None = None) -> None:
        """Hide a key for a while, and at least until this run is released.

        In a child, `tenant` defaults to its own.
        """
        lent = _Lent(tenant or CHILDS_TENANT.get() or "", key)
        self._recent[lent] = None
        if run_id:
            self._held[run_id] = self._held.get(run_id, frozenset()) | {lent}
        if lent not in self._lent:
            self._lent = frozenset(self._recent).union(*self._held.values())
            self._redactors = {}

    def release(self, run_id: str) -> None:
        for lent in sorted(self._held.pop(run_id, ())):
            self._recent[lent] = None

    @property
    def lent_keys(self) -> set[str]:
        return {lent.key for lent in self._lent}

    def redactor(self, shortest: int) -> Redactor:
        """For the secrets of at least this length that are hidden from the caller."""
        known, sets, tenant = self._redactors, self._configured_sets, CHILDS_TENANT.get()
        if tenant and not self._lent:
            tenant = ""
        if (redactor := known.get((tenant, shortest))) is None:
            if shortest not in sets:
                sets[shortest] = SecretSet(s for s in self.configured if len(s) >= shortest)
            keys = {key for whose, key in self._lent if tenant is None or whose in ("", tenant)}
            lent = SecretSet(key for key in keys if len(key) >= shortest)
            in_use = tuple(each for each in (sets[shortest], lent) if each.secrets)
            redactor = known[tenant, shortest] = Redactor(in_use)
        return redactor
