"""The ways in which a model call fails. Each kind has its own remedy."""

from enum import StrEnum


class Failure(StrEnum):
    """The kind of a `ModelError`, which decides what is done about it."""

    RATE_LIMIT = "rate limit"
    """Cool this model, and use the next one meanwhile."""
    UNAVAILABLE = "unavailable"
    """Overload, a 5xx, a lost connection, a stalled, cut or garbled stream: retry, move on."""
    AUTH = "authentication"
    """Cool the provider and move on."""
    BILLING = "billing"
    """Cool the provider and move on."""
    OVERFLOW = "context overflow"
    """Move to a larger window, or summarise older turns."""
    REJECTED = "rejected"
    """A bad request, an unknown model, a refusal, a reply past its cap: mend it, or move on."""
