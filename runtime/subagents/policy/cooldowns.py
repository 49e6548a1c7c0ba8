"""Which models to leave alone, and until when. All runs share one table."""

import math

import attrs

from subagents.domain.announce import duration
from subagents.domain.failures import Failure

_FIRST_SECONDS = 1
_LONGEST_SECONDS = 30 * 60
_PROVIDER_SECONDS = 60


@attrs.define
class Cooldown:
    until: float
    kind: Failure
    error: str
    strikes: int = 1
    prober: str | None = None


@attrs.frozen
class AllCooling:
    """No model can be called now. `why` is what to show while waiting, or why to give up."""

    worth_waiting: bool
    why: str


@attrs.define
class Cooldowns:
    """Keyed by `provider/model`, or by `provider` when its key or its account is at fault.

    An entry outlives its time until one run, the prober, finds that the model answers again.
    """

    table: dict[str, Cooldown] = attrs.Factory(dict)

    def failed(
        self, model: str, run: str, kind: Failure, error: str, retry_after: float | None, now: float
    ) -> None:
        if kind in (Failure.RATE_LIMIT, Failure.AUTH, Failure.BILLING):
            limited = kind is Failure.RATE_LIMIT
            key = model if limited else _provider(model)
            old = self.table.get(key)
            if old and old.prober != run:
                # Sent before the cooldown began, so it is the same failure, and counts once.
                old.until = max(old.until, now + (retry_after or 0))
            else:
                strikes = old.strikes + 1 if old else 1
                backoff = min(_FIRST_SECONDS * 2 ** min(strikes - 1, 20), _LONGEST_SECONDS)
                seconds = retry_after or (backoff if limited else _PROVIDER_SECONDS)
                self.table[key] = Cooldown(now + seconds, kind, error, strikes)
        self.abandon_probe(run)

    def choose(self, models: tuple[str, ...], now: float, deadline: float) -> str | AllCooling:
        """The first model that can be called."""
        blocked: dict[str, Cooldown] = {}
        for model in models:
            if not (self.table and (cooldown := self.blocking(model, now))):
                return model
            blocked[model] = cooldown
        # A bad key won't mend itself, so only a rate limit or a probe is worth waiting for.
        hopes = [c.until for c in blocked.values() if c.kind is Failure.RATE_LIMIT or c.prober]
        if now < deadline and min(hopes, default=math.inf) <= deadline:
            return AllCooling(True, f"cooling down: {', '.join(blocked)}")
        causes = [
            f"{model} is cooling for {duration(max(0, c.until - now))} ({c.kind}): {c.error}"
            for model, c in blocked.items()
        ]
        return AllCooling(False, "; ".join(causes))

    def blocking(self, model: str, now: float) -> Cooldown | None:
        """The cooldown that keeps this model from being called now."""
        return next((c for c in self._of(model) if c.until > now or c.prober), None)

    def begin_call(self, model: str, run: str) -> bool:
        """Note a call to a model that nothing blocks. Returns whether it is a probe."""
        lapsed = self._of(model)
        for cooldown in lapsed:
            cooldown.prober = run
        return bool(lapsed)

    def recovered(self, model: str, run: str) -> None:
        for key in (model, _provider(model)):
            if key in self.table and self.table[key].prober == run:
                del self.table[key]

    def abandon_probe(self, run: str) -> bool:
        probed = [cooldown for cooldown in self.table.values() if cooldown.prober == run]
        for cooldown in probed:
            cooldown.prober = None
        return bool(probed)

    def next_lapse(self, now: float) -> float:
        return min((c.until for c in self.table.values() if c.until > now), default=math.inf)

    def _of(self, model: str) -> list[Cooldown]:
        return [self.table[key] for key in (_provider(model), model) if key in self.table]


def _provider(model: str) -> str:
    return model.partition("/")[0]
