"""What a model call has used before its end, so that one which is cut short can be billed."""

import attrs
from msgspec.structs import replace

from subagents.domain.context import BYTES_PER_TOKEN
from subagents.domain.transcript import AssistantTurn, Usage
from subagents.models.protocol import ModelRequest
from subagents.models.wire.reply import Reply


@attrs.define
class Meter:
    """The reply that a call is reading, and the usage of earlier requests if the model paused.

    A host's own model has no `reply`. All that is known of it is the text that it has streamed.
    """

    reply: Reply | None = None
    earlier: Usage | None = None

    @property
    def has_begun(self) -> bool:
        """Whether the provider has shown that it took up the request."""
        return bool(self.earlier or (self.reply and self.reply.first_bytes is None))

    @property
    def has_unreported_output(self) -> bool:
        reply = self.reply
        return bool(reply and reply.content_bytes and not _has_final_usage(reply))

    @property
    def reported_cost(self) -> float | None:
        return self.reply.cost if self.reply and not self.earlier else None

    def estimate(self, request: ModelRequest, input_tokens: int, streamed: str) -> Usage:
        """What the provider has reported, with a guess for the rest.

        Reasoning that the provider hides can't be guessed, so the bill may be too low.
        """
        reply = self.reply
        usage = (reply and reply.usage) or Usage()
        if not (reply and _has_final_usage(reply)):
            if not usage.input:
                usage = Usage(input_tokens, usage.output, min(input_tokens, _cached(request)))
            size = reply.content_bytes if reply else len(streamed.encode(errors="replace"))
            usage = replace(usage, output=max(usage.output, -(-size // BYTES_PER_TOKEN)))
        return usage + self.earlier if self.earlier else usage


def _has_final_usage(reply: Reply) -> bool:
    return bool(reply.usage and (reply.is_whole or reply.failure))


def _cached(request: ModelRequest) -> int:
    """A provider that used its cache for the last request probably holds all of that request."""
    for turn in reversed(request.messages):
        if isinstance(turn, AssistantTurn) and (usage := turn.usage):
            is_cached = turn.model == request.model and (usage.cache_read or usage.cache_write)
            return usage.input if is_cached else 0
    return 0
