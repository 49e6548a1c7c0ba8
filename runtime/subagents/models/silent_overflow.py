"""Some servers cut a request down to their window, and answer as if they had read all of it.

The oldest messages go first, so the task is lost. Only the count of tokens read shows it.
"""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct

from subagents.config.clouds import MESSAGES
from subagents.domain.failures import Failure
from subagents.domain.transcript import AssistantTurn, Message
from subagents.models.endpoint import Endpoint
from subagents.models.protocol import ModelError, ModelRequest
from subagents.models.quirks import Target
from subagents.models.wire.chat_reply import ChatReply
from subagents.models.wire.reply import Reply

_OLLAMA_DEFAULT_WINDOW = 4096
_SMALLEST_WINDOW = 2048
# Our system prompt and one message take more tokens than this, so a lower count is false.
_LEAST_REAL_COUNT = 128


class _LoadedModel(Struct):
    name: str = ""
    context_length: int = 0


class _Loaded(Struct):
    models: list[_LoadedModel]


class ServedWindows:
    """Checks each reply, and keeps what it learns of Ollama's windows, by model."""

    def __init__(self) -> None:
        self.reported: dict[str, int] = {}
        self.assumed: dict[str, int] = {}

    async def check(
        self, request: ModelRequest, target: Target, endpoint: Endpoint, reply: Reply
    ) -> None:
        """Raises an overflow if the server didn't read the whole request."""
        info, preset = target.info, target.quirks.preset
        read = reply.usage.input if reply.usage else 0
        if preset == "ollama" or (isinstance(reply, ChatReply) and reply.is_from_ollama):
            # Ollama chooses the window when it loads a model, so it can be asked only now.
            listing = await endpoint.look_up("/api/ps", target.key)
            is_cloud = info.id.endswith("cloud") or "//ollama.com" in info.url
            if window := _ollama_window(listing, info.id):
                self.reported[request.model] = window
            elif preset and not is_cloud and read <= _OLLAMA_DEFAULT_WINDOW:
                self.assumed[request.model] = _OLLAMA_DEFAULT_WINDOW
            _check_ollama(request, read, self.reported.get(request.model))
        elif not preset and info.api != MESSAGES:
            _check_unknown_server(request, read)


def _ollama_window(listing: bytes, model_id: str) -> int | None:
    """The window that a model was loaded with, from Ollama's answer at `/api/ps`."""
    try:
        loaded = msgspec.json.decode(listing, type=_Loaded).models
    except ValueError:
        return None
    names = model_id.lower(), f"{model_id.lower()}:latest"
    found = (m.context_length for m in loaded if m.name.lower() in names and m.context_length > 0)
    return next(found, None)


def _check_ollama(request: ModelRequest, read: int, window: int | None) -> None:
    """Ollama's count includes what it had cached."""
    texts = [request.system, *_texts(request.messages)]
    is_cut = _LEAST_REAL_COUNT <= read < 0.9 * _least_tokens(texts)
    if window:
        # After a small cut, the request nearly fills the window. A large one shows in its length,
        # as few tokens have more than 5 characters.
        is_cut |= read > window * 15 // 16 or sum(map(len, texts)) // 5 > window
    if is_cut:
        advice = "Raise it with OLLAMA_CONTEXT_LENGTH on the server, or with the model's num_ctx"
        raise _overflow(request, read, window, advice)


def _check_unknown_server(request: ModelRequest, read: int) -> None:
    """An unknown server may not count what it had cached, so only a very low count is a cut."""
    messages = request.messages
    # Counting words is slow, so skip it if the length alone shows that nothing was cut.
    if read < _SMALLEST_WINDOW // 2 or read * 6 > sum(map(len, _texts(messages))):
        return
    latest = list(_texts(_from_last_reply(messages)))
    may_be_uncached = (
        0.75 * _least_tokens(latest) <= read <= len("".join(latest).encode()) / 2 + 256
    )
    if not may_be_uncached and read < 0.75 * _least_tokens(_texts(messages)):
        raise _overflow(request, read, None, "Raise it on the server, and set contextWindow to it")


def _overflow(request: ModelRequest, read: int, window: int | None, advice: str) -> ModelError:
    # The server takes at least as much as it has ever read.
    turns = (m for m in request.messages if isinstance(m, AssistantTurn))
    counts = [turn.usage.input for turn in turns if turn.usage and turn.model == request.model]
    size = window or f"{max(_SMALLEST_WINDOW, read, *counts)} or a little more"
    problem = f"the server cut the request down to {read} tokens, as its context length is {size}"
    return ModelError(f"{problem}. {advice}", Failure.OVERFLOW)


def _least_tokens(texts: Iterable[str]) -> int:
    """Tokenizers split at spaces first, so each word takes a token or more."""
    return sum(len(text.split()) for text in texts)


def _texts(messages: Iterable[Message]) -> Iterable[str]:
    for message in messages:
        yield message.text
        if isinstance(message, AssistantTurn):
            yield from (call.arguments for call in message.calls)


def _from_last_reply(messages: Sequence[Message]) -> Sequence[Message]:
    replies = (at for at, message in enumerate(messages) if isinstance(message, AssistantTurn))
    return messages[max(replies, default=0) :]
