"""When a run is so near a limit that it should be told to report."""

from subagents.domain.runs import RunSpec
from subagents.domain.tally import Tally

_FEWEST_TURNS = 10  # a run with fewer has none to spare for a warning
_CALLS_IN_HAND = 3


def nearest_limit(
    spec: RunSpec, tally: Tally, seconds: float, usd_today: float, usd_per_day: float | None
) -> str | None:
    """The limit to warn of before the next call. A run is warned once, and at its last turn."""
    turns_left = spec.max_turns - tally.turns
    if spec.max_turns < _FEWEST_TURNS or not tally.turns:
        return None
    if turns_left == 1:
        return "turn budget"
    if tally.told_to_report:
        return None
    if turns_left <= min(5, max(2, spec.max_turns // 20)):
        return "turn budget"
    # Each has what is used, what is allowed, what one more call may take, and the share to spare.
    limits = (
        ("token budget", tally.known_usage.total, spec.max_tokens, tally.latest_tokens, 0.1),
        ("cost budget", tally.known_cost, spec.max_usd, tally.latest_cost, 0.1),
        ("daily budget", usd_today, usd_per_day, tally.latest_cost, 0.02),
        ("timeout", seconds, spec.timeout, seconds / tally.turns, 0.15),
    )
    for name, used, allowed, per_call, share in limits:
        if not allowed:
            continue
        # One costly call early on says little, so no warning comes in the first half.
        if allowed - used <= min(max(allowed * share, per_call * _CALLS_IN_HAND), allowed / 2):
            return name
    return None
