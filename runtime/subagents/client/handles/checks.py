"""Checks on the arguments that several handles take. Each raises `InvalidRequest`."""

import json
import math

from subagents.domain.text import storable
from subagents.errors import InvalidRequest

_FOREVER = 1e15


def checked_count(what: str, given: object, least: int = 1) -> int:
    if isinstance(given, bool) or not isinstance(given, int) or given < least:
        raise InvalidRequest(f"{what} must be a whole number from {least}")
    return min(given, 2**31)


def checked_limit(limit: object) -> int:
    return checked_count("limit", limit)


def checked_duration(what: str, given: object) -> float:
    """A negative one counts as zero, as it may be the time left until a deadline that passed."""
    is_nan = isinstance(given, float) and math.isnan(given)
    if is_nan or isinstance(given, bool) or not isinstance(given, int | float):
        raise InvalidRequest(f"{what} must be a number")
    return math.inf if given > _FOREVER else max(0, given)


def checked_timeout(given: object) -> float | None:
    """Seconds, or None for no limit."""
    seconds = math.inf if given is None else checked_duration("timeout", given)
    return None if seconds == math.inf else seconds


def checked_flag(what: str, given: object) -> bool:
    """Only a real bool passes, as the text "false" would count as true."""
    if not isinstance(given, bool):
        raise InvalidRequest(f"{what} must be True or False")
    return given


def check_finite(what: str, data: object) -> None:
    """NaN and the infinities would be stored as null. Any other fault is left to the encoder."""
    try:
        json.dumps(data, allow_nan=False, skipkeys=True, default=lambda _: None)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{what} must be JSON data: {error}") from None


def checked_id(what: str, given: object) -> str:
    """Only text passes. A handle or a number would otherwise fail later, as a store error."""
    if not isinstance(given, str):
        raise InvalidRequest(f"the {what} must be text, not {type(given).__name__}")
    return storable(given)
