"""Checks on the arguments that several handles take."""

from subagents.errors import InvalidRequest


def checked_limit(limit: object) -> int:
    if not isinstance(limit, int) or limit < 1:
        raise InvalidRequest("limit must be a whole number from 1")
    return min(limit, 2**31)
