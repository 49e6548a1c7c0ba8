"""What the runtime asks of a model."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from subagents.config.schema import MIB, Thinking
from subagents.domain.failures import Failure
from subagents.domain.schemas import ToolSchema
from subagents.domain.transcript import AssistantTurn, Message, Usage
from subagents.errors import SubagentsError


class ModelRequest(Struct, frozen=True):
    """One call to a model. Change one with `msgspec.structs.replace`.

    Attributes:
        model: A `provider/model` name.
        system: The system prompt.
        messages: The conversation. Each tool call is followed by its one result, and call ids are
            unique.
        tools: The tools that the model may call.
        thinking: How hard it should think, or None for the provider's default.
        session_key, tenant: Whose call it is. The tenant is never sent to a provider.
        run_id: The run that makes it. Only `around_model` is given this.
        max_reply_bytes: The longest reply that is accepted.
        max_output_tokens: The output cap that suits the model's window, if it needs one.
        output_schema: A JSON Schema, as text, that a final reply must satisfy. `system` also gives
            it.
        cache_key: Requests with the same key begin alike, at enough length for a provider to cache.
            It is empty for others.
    """

    model: str
    system: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSchema, ...] = ()
    thinking: Thinking | None = None
    session_key: str = ""
    max_reply_bytes: int = 8 * MIB
    max_output_tokens: int | None = None
    tenant: str | None = None
    run_id: str = ""
    output_schema: str | None = None
    cache_key: str = ""


class ModelError(SubagentsError):
    """A model call failed. Your own `Model` raises this.

    Attributes:
        message: What happened, in words. It is the exception's text.
        kind: Decides whether the call is retried, and what cools down.
        retry_after: The seconds that the provider asked us to wait, if it did.
        usage: What the failed call was billed for, if anything.
        transient: Says that the trouble passes, so even a model that has never answered is waited
            for.
    """

    def __init__(
        self,
        message: str,
        kind: Failure = Failure.REJECTED,
        *,
        retry_after: float | None = None,
        usage: Usage | None = None,
        transient: bool = False,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after
        self.usage = usage
        self.transient = transient


class Model(Protocol):
    """Anything that can answer a `ModelRequest`. Many runs call one object at once."""

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> AssistantTurn:
        """Answer `request` with one whole reply, or raise `ModelError`. Never return a cut reply.

        Pass each piece of the reply's text to `on_text` as it arrives, and "" for other content,
        such as reasoning. A call that reports nothing for `stallSeconds` is cancelled and retried.
        Cancellation must release whatever the call holds.
        """
        ...
