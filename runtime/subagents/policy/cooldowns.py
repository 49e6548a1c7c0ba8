"""Which models may be called now: cooldowns, the recovery after one, and each provider's pace.

A `credential` says whose key a call uses. The config's own is the empty string.
"""

import heapq
import math
from collections.abc import Mapping
from enum import Enum, auto

import attrs

from subagents.backoff import Backoff
from subagents.config.schema import Provider
from subagents.domain.failures import Failure

_PROBE_DELAY = Backoff(first=1, longest=60)
_CREDENTIAL_SECONDS = 60

# An outage cools a model for every credential.
EVERYONE = "*"

# A credential, and a model or a provider.
Key = tuple[str, str]
# The cooldowns, and perhaps the pace, that hold a chain back.
Gate = tuple[Key, ...]


@attrs.define(eq=False)
class Cooldown:
    """A model that failed, from then until it is back at full speed.

    Once `until` has passed, `allowance` calls may be unanswered at a time. That begins at one, the
    probe, and grows with each answer, so it doubles with each round trip.

    A model that turns some calls away but answers others `is_busy`. It is probed in the same way,
    but it isn't down. `not_before` is the end that its provider named.
    """

    kind: Failure
    error: str
    since: float
    until: float
    failures: int = 1
    allowance: int = 1
    callers: set[str] = attrs.Factory(set)
    is_busy: bool = False
    not_before: float = -math.inf

    @property
    def is_down(self) -> bool:
        return not (self.has_recovered or self.is_busy)

    @property
    def has_recovered(self) -> bool:
        return self.allowance > 1


class Hold(Enum):
    """Why no model of a chain can be called."""

    COOLING = auto()
    """A model is down or rate limited. Waiting counts toward `maxWaitMinutes`."""
    PACED = auto()
    """A model works, but is busy, or has as many calls as it may."""
    REFUSED = auto()
    """A key or an account is at fault, which waiting won't mend."""


@attrs.frozen
class Obstacle:
    """What keeps a chain from being called. `until` is None if that ends when another call does."""

    hold: Hold
    until: float | None
    gate: Gate
    since: float = 0
    cooldowns: Mapping[str, Cooldown] = {}


@attrs.define
class _Pace:
    """One credential's calls to one provider. `starting` are runs that are about to make one."""

    calling: set[str] = attrs.Factory(set)
    starting: set[str] = attrs.Factory(set)
    next_call_at: float = -math.inf


class Cooldowns:
    """One table for all runs. A `holder` names a run or a claim that has or reserves a call."""

    def __init__(
        self, providers: Mapping[str, Provider], full_speed: int, paces_apart: bool = False
    ) -> None:
        """With `paces_apart`, each credential has a pace of its own at a provider."""
        self.table: dict[Key, Cooldown] = {}
        self._paces_apart = paces_apart
        self._paces: dict[Key, _Pace] = {}
        self._held: dict[str, list[tuple[Key, set[str]]]] = {}
        # The cooldowns and paces that may allow more than they did, and a heap of when others will.
        self._eased: dict[Key, None] = {}
        self._eases_at: list[tuple[float, Key]] = []
        self._providers = providers
        self.configure(providers, full_speed, now=0)

    def configure(self, providers: Mapping[str, Provider], full_speed: int, now: float) -> None:
        """Take up a config. It may bring new keys, so those that were refused are tried again.

        The models of a provider that has changed are probed at once, as it may be another server.
        """
        for (_, model), cooldown in self.table.items():
            if providers.get(name := _provider(model)) != self._providers.get(name):
                cooldown.until = min(cooldown.until, now)
        self._providers, self._full_speed = providers, full_speed
        self._paced = {
            name: provider
            for name, provider in providers.items()
            if provider.max_concurrent or provider.requests_per_minute
        }
        self._paces = {key: pace for key, pace in self._paces.items() if key[1] in self._paced}
        self.table = {key: c for key, c in self.table.items() if not _blames_account(c.kind)}

    def forget(self, credential: str) -> None:
        self._eased |= dict.fromkeys(self.table)
        self.table = {key: c for key, c in self.table.items() if key[0] != credential}

    def skip(self, seconds: float) -> None:
        """Count the time that the machine slept, for which our clock stood still."""
        for key, cooldown in self.table.items():
            cooldown.until -= seconds
            cooldown.not_before -= seconds
            heapq.heappush(self._eases_at, (cooldown.until, key))

    @property
    def is_clear(self) -> bool:
        """Whether every model can be called, whatever its name."""
        return not (self.table or self._paced)

    def choose(self, chain: tuple[str, ...], credential: str, now: float) -> str | Obstacle:
        """The first model that can be called. A run never falls back only to keep a pace."""
        cooling: dict[str, Cooldown] = {}
        gate: Gate = ()
        for model in chain:
            if (key := self._blocking_key(model, credential, now)) is None:
                return self._pacing(model, credential, now, gate) or model
            cooling[model] = cooldown = self.table[key]
            gate += (key,) if cooldown.is_down else self._gate_while_up(model, credential)
        if any(cooldown.has_recovered for cooldown in cooling.values()):
            return Obstacle(Hold.PACED, None, gate, cooldowns=cooling)
        recoverable = [c for c in cooling.values() if c.callers or not _blames_account(c.kind)]
        if not recoverable:
            return Obstacle(Hold.REFUSED, None, gate, cooldowns=cooling)
        until = min(cooldown.until for cooldown in recoverable)
        since = max(cooldown.since for cooldown in cooling.values())
        hold = Hold.COOLING if all(cooldown.is_down for cooldown in recoverable) else Hold.PACED
        return Obstacle(hold, until if until > now else None, gate, since, cooling)

    def blocking(self, model: str, credential: str, now: float) -> Cooldown | None:
        """The cooldown that keeps this model from being called now."""
        return self.table[key] if (key := self._blocking_key(model, credential, now)) else None

    def down_since(self, chain: tuple[str, ...], credential: str) -> float | None:
        """When the last model of a chain failed, if none has answered since."""
        times = []
        for model in chain:
            if not (
                down := [
                    c.since for c in self._cooldowns_of(model, credential).values() if c.is_down
                ]
            ):
                return None
            times.append(min(down))
        return max(times, default=None)

    def reserve(self, model: str, credential: str, holder: str) -> None:
        """Keep a place for a run that is starting, so that no more start than can be served."""
        places = self._probe_places(model, credential)
        if pace := self._pace(model, credential):
            places.append((self._pace_key(model, credential), pace.starting))
        self._hold(holder, places)

    def begin_call(self, model: str, credential: str, holder: str, now: float) -> bool:
        """Note a call to a model that nothing blocks. Gives whether it is a probe."""
        places = self._probe_places(model, credential)
        is_probe = bool(places)
        if pace := self._pace(model, credential):
            places.append((key := self._pace_key(model, credential), pace.calling))
            pace.next_call_at = now + self._gap(model)
            heapq.heappush(self._eases_at, (pace.next_call_at, key))
        self._hold(holder, places)
        return is_probe

    def has_place(self, holder: str) -> bool:
        return holder in self._held

    def release(self, holder: str) -> bool:
        """End a holder's call or reservation. Gives whether that made room for another."""
        places = self._held.pop(holder, ())
        for key, place in places:
            place.discard(holder)
            self._eased[key] = None
        return bool(places)

    def answered(self, model: str, credential: str, holder: str) -> None:
        """A probe has begun to get a reply."""
        for key in _keys(model, credential):
            if (cooldown := self.table.get(key)) and holder in cooldown.callers:
                cooldown.callers.remove(holder)
                cooldown.allowance += 1
                self._eased[key] = None
                if _blames_account(cooldown.kind) or self._is_over(cooldown):
                    del self.table[key]

    def succeeded(self, model: str, credential: str, now: float) -> None:
        """Reset the back-off after a whole reply. A stream that has only begun may still fail."""
        for key, cooldown in self._cooldowns_of(model, credential).items():
            if cooldown.is_down:
                continue
            # A busy model has room now, so it is probed at once.
            cooldown.failures, self._eased[key] = 0, None
            cooldown.until = min(cooldown.until, max(cooldown.not_before, now))
            heapq.heappush(self._eases_at, (cooldown.until, key))
            if cooldown.has_recovered and self._is_over(cooldown):
                del self.table[key]

    def failed(
        self,
        model: str,
        credential: str,
        holder: str,
        kind: Failure,
        error: str,
        retry_after: float | None,
        now: float,
        is_busy: bool = False,
    ) -> Cooldown:
        """Cool whatever this kind of failure belongs to."""
        key = _key_for(kind, model, credential)
        cooldown = self.table.get(key)
        # A call that was sent before the cooldown began met the same failure, which counts once.
        if cooldown is None or cooldown.has_recovered or holder in cooldown.callers:
            failures = cooldown.failures + 1 if cooldown else 1
            delay = _CREDENTIAL_SECONDS if _blames_account(kind) else _PROBE_DELAY.after(failures)
            since = cooldown.since if cooldown and cooldown.failures else now
            cooldown = Cooldown(kind, error, since, now + (retry_after or delay), failures)
            self.table[key] = cooldown
        if retry_after:
            cooldown.not_before = max(cooldown.not_before, now + retry_after)
            cooldown.until = max(cooldown.until, cooldown.not_before)
        cooldown.is_busy, cooldown.since = is_busy, now if is_busy else cooldown.since
        self._eased[key] = None  # whoever waited for a key that is now refused must be told
        heapq.heappush(self._eases_at, (cooldown.until, key))
        return cooldown

    @property
    def has_outage(self) -> bool:
        return any(cooldown.is_down for cooldown in self.table.values())

    def next_change(self) -> float:
        """When something that holds calls back may next lapse by itself."""
        return self._eases_at[0][0] if self._eases_at else math.inf

    def take_eased(self, now: float) -> dict[Key, None]:
        """The cooldowns and paces that may allow more than when this was last called."""
        eased, self._eased = self._eased, {}
        while self._eases_at and self._eases_at[0][0] <= now:
            eased[heapq.heappop(self._eases_at)[1]] = None
        for key in eased:
            pace = self._paces.get(key)
            if pace and not (pace.calling or pace.starting or pace.next_call_at > now):
                del self._paces[key]
        return eased

    def _blocking_key(self, model: str, credential: str, now: float) -> Key | None:
        for key, cooldown in self._cooldowns_of(model, credential).items():
            if cooldown.until > now or len(cooldown.callers) >= cooldown.allowance:
                return key
        return None

    def _is_over(self, cooldown: Cooldown) -> bool:
        return not cooldown.failures and cooldown.allowance >= self._full_speed

    def _pacing(self, model: str, credential: str, now: float, cooling: Gate) -> Obstacle | None:
        if (pace := self._paces.get(self._pace_key(model, credential))) is None:
            return None
        gate = cooling + self._gate_while_up(model, credential)
        most = self._paced[_provider(model)].max_concurrent or math.inf
        if pace.next_call_at > now:
            return Obstacle(Hold.PACED, pace.next_call_at, gate)
        if len(pace.calling) + len(pace.starting) >= most or (pace.starting and self._gap(model)):
            return Obstacle(Hold.PACED, None, gate)
        return None

    def _gate_while_up(self, model: str, credential: str) -> Gate:
        """A busy model's cooldown and its pace hold calls back by turns, so they share a line."""
        busy = tuple(
            key for key, c in self._cooldowns_of(model, credential).items() if not c.is_down
        )
        is_paced = _provider(model) in self._paced
        return (*busy, self._pace_key(model, credential)) if is_paced else busy

    def _pace(self, model: str, credential: str) -> _Pace | None:
        if _provider(model) not in self._paced:
            return None
        return self._paces.setdefault(self._pace_key(model, credential), _Pace())

    def _pace_key(self, model: str, credential: str) -> Key:
        return credential if self._paces_apart else "", _provider(model)

    def _gap(self, model: str) -> float:
        """Calls are spread evenly, as providers enforce a minute's limit over shorter spans."""
        per_minute = self._paced[_provider(model)].requests_per_minute
        return 60 / per_minute if per_minute else 0

    def _probe_places(self, model: str, credential: str) -> list[tuple[Key, set[str]]]:
        return [(key, each.callers) for key, each in self._cooldowns_of(model, credential).items()]

    def _hold(self, holder: str, places: list[tuple[Key, set[str]]]) -> None:
        for key, place in places:
            place.add(holder)
            self._held.setdefault(holder, []).append((key, place))

    def _cooldowns_of(self, model: str, credential: str) -> dict[Key, Cooldown]:
        if not self.table:
            return {}
        return {key: self.table[key] for key in _keys(model, credential) if key in self.table}


def _keys(model: str, credential: str) -> tuple[Key, ...]:
    return (credential, _provider(model)), (credential, model), (EVERYONE, model)


def _key_for(kind: Failure, model: str, credential: str) -> Key:
    if _blames_account(kind):
        return credential, _provider(model)
    return credential if kind is Failure.RATE_LIMIT else EVERYONE, model


def _blames_account(kind: Failure) -> bool:
    return kind is Failure.AUTH or kind is Failure.BILLING


def _provider(model: str) -> str:
    return model.partition("/")[0]
