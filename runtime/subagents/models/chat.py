"""OpenAI's Chat Completions protocol, which most other servers speak too."""

from collections.abc import Callable, Iterable
from typing import Any

import attrs
import msgspec
from msgspec import Struct

from subagents.domain.failures import Failure
from subagents.domain.transcript import AssistantTurn, Image, Message, ToolCall, Usage, UserTurn
from subagents.models.classify import classify
from subagents.models.protocol import ModelError, ModelRequest
from subagents.models.quirks import Quirks, Target
from subagents.models.replay import Json, data_url, keep, kept, marked, sendable
from subagents.models.reply import CUT_SHORT, REFUSED, Reply

API = "openai-completions"


def build_body(request: ModelRequest, target: Target) -> Json:
    quirks = target.quirks
    system = [{"role": "system", "content": request.system}] if request.system else []
    body: Json = {"messages": system + _messages(sendable(request, quirks), quirks)}
    if quirks.supports_usage_in_streaming:
        body["stream_options"] = {"include_usage": True}
    if request.tools and quirks.supports_tools:
        body["tools"] = [tool.styled("openai") for tool in request.tools]
    if target.info.max_tokens:
        body[quirks.max_tokens_field] = target.info.max_tokens
    if target.temperature is not None:
        body["temperature"] = target.temperature
    if quirks.supports_prompt_cache_key and request.session_key:
        body["prompt_cache_key"] = request.session_key[-64:]
    if request.thinking and quirks.thinking_format == "qwen-chat-template":
        body["chat_template_kwargs"] = {"enable_thinking": request.thinking != "off"}
    elif effort := quirks.effort(request.thinking):
        body["reasoning_effort"] = effort
    return body


def _messages(messages: Iterable[Message], quirks: Quirks) -> list[Json]:
    sent: list[Json] = []
    # Many chat templates insist that roles alternate, and a tool message can't hold an image.
    # So what the user and the tools' images have to say waits, and goes as one message.
    texts: list[str] = []
    images: list[Image] = []

    def send_user_turn() -> None:
        if not texts:
            return
        if quirks.requires_assistant_after_tool_result and sent and sent[-1]["role"] == "tool":
            sent.append({"role": "assistant", "content": "I have the results."})
        text = "\n\n".join(texts)
        parts = [{"type": "image_url", "image_url": {"url": data_url(i)}} for i in images]
        content = [{"type": "text", "text": text}, *parts] if parts else text
        sent.append({"role": "user", "content": content})
        texts.clear()
        images.clear()

    for message in messages:
        if isinstance(message, AssistantTurn):
            send_user_turn()
            sent.append(_assistant(message, quirks))
            continue
        images += message.images
        if isinstance(message, UserTurn):
            texts.append(message.text)
            continue
        sent.append({"role": "tool", "tool_call_id": message.call_id, "content": marked(message)})
        if message.images:
            texts.append(f"Attached: what the call {message.call_id} to {message.name} returned.")
    send_user_turn()
    return sent


def _assistant(turn: AssistantTurn, quirks: Quirks) -> Json:
    own_fields, *own_call_fields = kept(API, turn) or [{}] * (1 + len(turn.calls))
    message = {"role": "assistant", "content": turn.text or None}
    sent: Json = message | quirks.extra_assistant_fields | own_fields
    if turn.calls:
        sent["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
                **quirks.extra_call_fields,
                **fields,
            }
            for call, fields in zip(turn.calls, own_call_fields, strict=True)
        ]
    return sent


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | Json | None = None


class _CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Json | None = None


class _Delta(Struct, gc=False):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    finish_reason: str | None = None


class CacheCounts(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: CacheCounts | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


def openai_usage(read: int | None, written: int | None, cache: CacheCounts | None) -> Usage | None:
    if read is None or written is None:
        return None
    cache = cache or CacheCounts()
    return Usage(read, written, cache.cached_tokens or 0, cache.cache_write_tokens or 0)


@attrs.define
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = attrs.Factory(list)
    fields: Json = attrs.Factory(dict)


class ChatReply(Reply):
    def __init__(self, on_text: Callable[[str], None], limit: int) -> None:
        super().__init__(on_text, limit)
        self._calls: list[_Call] = []
        self._call_at: dict[int | None, _Call] = {}
        self._reasoning: dict[str, list[str]] = {}
        self._reasoning_details: list[Json] = []
        self._refusal: list[str] = []

    def read_event(self, data: bytes) -> None:
        if data == b"[DONE]":
            self.over = True
            return
        chunk = _decode_chunk(data)
        if usage := chunk.usage:
            counts = usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details
            self.usage = openai_usage(*counts) or self.usage
        if chunk.error:
            raise classify(chunk.error)
        if chunk.choices:
            choice = chunk.choices[0]
            if choice.delta:
                self._read_delta(choice.delta)
            if choice.finish_reason:
                self._read_finish(choice.finish_reason)

    def _read_delta(self, delta: _Delta) -> None:
        if delta.content:
            self.add_text(delta.content)
        if thought := delta.reasoning_content or delta.reasoning:
            field = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._reasoning.setdefault(field, []).append(thought)
            self.add_other(thought)
        if delta.reasoning_details:
            self._reasoning_details += delta.reasoning_details
            self.add_other(str(delta.reasoning_details))
        if delta.refusal:
            self._refusal.append(delta.refusal)
            self.add_other(delta.refusal)
        for piece in delta.tool_calls or ():
            self._read_call(piece)

    def _read_call(self, piece: _CallDelta) -> None:
        function = piece.function or _Function()
        call = self._call_at.get(piece.index)
        # Some servers give every call the same index, or none. A new id then starts a new call.
        if call is None or (function.name and piece.id and call.id and piece.id != call.id):
            call = self._call_at[piece.index] = _Call()
            self._calls.append(call)
            self.add_other(f"{piece.id}{function.name}")
        call.id = call.id or piece.id or ""
        call.name = call.name or function.name or ""
        if piece.extra_content:
            call.fields["extra_content"] = piece.extra_content
        if arguments := function.arguments:
            if not isinstance(arguments, str):
                arguments = msgspec.json.encode(arguments).decode()
            call.arguments.append(arguments)
            self.add_other(arguments)

    def _read_finish(self, reason: str) -> None:
        self.whole = True
        if reason in ("length", "model_length"):
            self.rejection = CUT_SHORT
        elif reason == "content_filter" or self._refusal:
            self.rejection = f"{REFUSED}. {''.join(self._refusal)}".rstrip(". ")
        elif reason in ("error", "abort", "insufficient_system_resource"):
            raise ModelError(f'the server gave up on the reply ("{reason}")', Failure.UNAVAILABLE)

    def assemble(self) -> AssistantTurn:
        calls = tuple(ToolCall(c.id, c.name, "".join(c.arguments) or "{}") for c in self._calls)
        fields: Json = {name: "".join(pieces) for name, pieces in self._reasoning.items()}
        if self._reasoning_details:
            fields["reasoning_details"] = self._reasoning_details
        own = [fields, *(call.fields for call in self._calls)]
        return AssistantTurn(
            self.text, calls, self.usage, reasoning=keep(API, own if any(own) else [])
        )
