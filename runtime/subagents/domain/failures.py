"""The ways in which a model call fails. Each kind has its own remedy."""

from enum import StrEnum


class Failure(StrEnum):
    """The kind of a `ModelError`, which decides what is done about it.

    Attributes:
        RATE_LIMIT: This model cools down, and the next in the chain is used meanwhile.
        UNAVAILABLE: Overload, a 5xx, a lost connection, or a stalled, cut or garbled stream. The
            call is retried, and then the next model is used.
        AUTH, BILLING: The provider cools down, and the next model is used.
        OVERFLOW: The run moves to a model with a larger window, or summarises older turns.
        REJECTED: A bad request, an unknown model, a refusal, or a reply past its cap. The request
            is mended if it can be, or else the next model is used.
    """

    RATE_LIMIT = "rate limit"
    UNAVAILABLE = "unavailable"
    AUTH = "authentication"
    BILLING = "billing"
    OVERFLOW = "context overflow"
    REJECTED = "rejected"
