"""Checks on the arguments that several handles take."""

from subagents.domain.text import storable
from subagents.errors import InvalidRequest


def checked_limit(limit: object) -> int:
    if not isinstance(limit, int) or limit < 1:
        raise InvalidRequest("limit must be a whole number from 1")
    return min(limit, 2**31)


def checked_id(what: str, given: object) -> str:
    """Otherwise the store would be blamed for a handle or a number in an id's place."""
    if not isinstance(given, str):
        raise InvalidRequest(f"the {what} must be text, not {type(given).__name__}")
    return storable(given)
