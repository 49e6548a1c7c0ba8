"""When a limit is so close that a run should be told to stop and report.

A run that has been told ends as if it had hit that limit, so it is told only when its next reply
is likely to be its last anyway. Turns are counted exactly, so it may use all of them first.
"""

from subagents.domain.runs import Kind, RunSpec
from subagents.domain.tally import FEWEST_TURNS_FOR_REPORT, Limit, Tally

# What has been used, and what is allowed, if anything limits that.
Allowance = tuple[float, float | None]

_MOST_OF_TIMEOUT = 0.15


def limit_at_hand(
    spec: RunSpec,
    tally: Tally,
    seconds: float,
    seconds_a_turn: float,
    daily_usd: Allowance,
    group_usd: Allowance,
) -> Limit | None:
    """The limit to tell a run of before its next call. A run is told once."""
    if tally.told_to_report or spec.max_turns < FEWEST_TURNS_FOR_REPORT or not tally.turns:
        return None
    if spec.on_limit == "fail" and (limit := _budget_at_hand(spec, tally, daily_usd, group_usd)):
        return limit
    # There must be time for one more turn, and then for a report.
    time_needed = min(2 * seconds_a_turn, spec.timeout * _MOST_OF_TIMEOUT)
    return Limit.TIME if spec.timeout and spec.timeout - seconds <= time_needed else None


def _budget_at_hand(
    spec: RunSpec, tally: Tally, daily_usd: Allowance, group_usd: Allowance
) -> Limit | None:
    # An ACP agent can be told only once it has paused, by when it may have taken another turn.
    if spec.max_turns - tally.turns <= (2 if spec.kind is Kind.ACP else 0):
        return Limit.TURNS
    budgets = (
        (Limit.TOKENS, (tally.known_usage.total, spec.max_tokens), tally.latest_tokens),
        (Limit.GROUP_USD, group_usd, tally.latest_cost),
        (Limit.USD, (tally.known_cost, spec.max_usd), tally.latest_cost),
        (Limit.DAILY_USD, daily_usd, tally.latest_cost),
    )
    for limit, (used, allowed), next_call in budgets:
        # One costly call early on says little, so nothing is said in the first half.
        if allowed and used >= allowed / 2 and used + next_call >= allowed:
            return limit
    return None
