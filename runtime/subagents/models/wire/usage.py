"""A reply's `usage` object: its token counts, and the price that some servers add."""

from typing import Any

from msgspec import Struct

from subagents.domain.transcript import Usage

_TICKS_PER_USD = 1e10
_MOST_USD = 1e6


class Billed(Struct, gc=False):
    """The fields of a `usage` object that hold a price. A value of another shape is ignored."""

    cost: Any = None  # OpenRouter and other gateways; at Perplexity, an object
    is_byok: Any = None
    cost_details: Any = None
    cost_in_usd_ticks: Any = None  # xAI
    estimated_cost: Any = None  # DeepInfra

    def usd(self, earlier: float | None) -> float | None:
        """The price in USD. A zero doesn't replace `earlier`, a price from the same reply."""
        if (ticks := _amount(self.cost_in_usd_ticks, _TICKS_PER_USD)) is not None:
            usd: float | None = ticks
        elif isinstance(self.cost, dict):
            usd = _amount(self.cost.get("total_cost"))
        else:
            usd = _amount(self.estimated_cost if self.cost is None else self.cost)
        if self.is_byok is True:
            # With the user's own key, `cost` is only OpenRouter's fee. The provider bills the rest.
            details = self.cost_details if isinstance(self.cost_details, dict) else {}
            upstream = _amount(details.get("upstream_inference_cost"))
            usd = None if upstream is None else (usd or 0) + upstream
        return usd or (usd if earlier is None else earlier)


class TokenDetails(Struct, gc=False):
    """The breakdown of an input or an output count, in either of OpenAI's protocols."""

    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    cache_creation_input_tokens: int | None = None  # Alibaba's name for the writes
    reasoning_tokens: int | None = None


NO_DETAILS = TokenDetails()


def openai_usage(
    read: int | None,
    written: int | None,
    total: int | None,
    of_input: TokenDetails | None,
    of_output: TokenDetails | None,
) -> Usage | None:
    """xAI and Gemini count reasoning beside the output, not in it. Only the total shows it."""
    if read is None or (written is None and not total):
        return None
    written, cache = written or 0, of_input or NO_DETAILS
    cache_read, cache_write = cache.cached_tokens or 0, cache.cache_write_tokens or 0
    reasoning = (of_output or NO_DETAILS).reasoning_tokens or 0
    apart = total - read - written if total else 0
    if apart <= 0:
        written += reasoning if reasoning > written and not total else 0
    elif apart == cache_read + cache_write != reasoning:
        read += apart  # a gateway that counts the cache as Anthropic does
    else:
        written += apart
    return Usage(read, written, cache_read, cache_write)


def _amount(value: Any, per_usd: float = 1) -> float | None:
    is_real = type(value) in (int, float) and 0 <= value < _MOST_USD * per_usd
    return float(value / per_usd) if is_real else None
