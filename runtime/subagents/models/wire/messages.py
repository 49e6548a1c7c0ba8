"""Anthropic's Messages protocol."""

from collections.abc import Callable
from typing import Any

import attrs
import msgspec
from msgspec import Raw, Struct

from subagents.config.clouds import MESSAGES
from subagents.domain.transcript import AssistantTurn, Image, Message, ToolCall, Usage, UserTurn
from subagents.models.classify import classify
from subagents.models.protocol import ModelRequest
from subagents.models.quirks import Quirks, Target
from subagents.models.wire.encoded_history import NOTHING, Encoded
from subagents.models.wire.output_format import output_format
from subagents.models.wire.replay import (
    CACHE_HERE,
    Json,
    as_base64,
    common_and_own,
    is_sent,
    pack_reasoning,
    result_text,
    sendable,
    unpack_reasoning,
    valid_arguments,
    with_calls,
)
from subagents.models.wire.reply import Reply
from subagents.models.wire.tool_schemas import tool_declarations
from subagents.models.wire.usage import Billed

_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384, "xhigh": 24_576}
_LEAST_BUDGET = 1024
# With no summary the stream is silent while the model thinks, which looks like a stall.
_ADAPTIVE = {"type": "adaptive", "display": "summarized"}
_THOUGHTS = ("thinking", "redacted_thinking")


def build_body(request: ModelRequest, target: Target, earlier: Encoded = NOTHING) -> Json:
    quirks = target.quirks
    messages = encode_messages(earlier.rest_of(request), quirks)
    max_tokens = target.info.max_tokens or quirks.default_max_tokens
    body: Json = {"max_tokens": max_tokens, "messages": [*earlier.pieces, *messages]}
    cache = CACHE_HERE if quirks.supports_cache_control else {}
    # Cache marks go on the system prompt, the end of this request and the end of the one before.
    # The provider looks back only a few blocks from a mark, and a batch of calls may be longer.
    if request.system:
        body["system"] = [{"type": "text", "text": request.system, **cache}]
    for sent in [m for m in messages[-4:] if m["role"] == "user"]:
        sent["content"][-1] |= cache
    if request.tools and quirks.supports_tools:
        body["tools"] = tool_declarations(request.tools, "anthropic")
    body |= _thinking(request, target, max_tokens)
    if wanted := output_format(request, quirks):
        form = {"type": "json_schema", "schema": wanted.schema}
        body["output_config"] = body.get("output_config", {}) | {"format": form}
    if target.temperature is not None and "thinking" not in body:
        body["temperature"] = target.temperature
    return body


def encode_messages(request: ModelRequest, quirks: Quirks) -> list[Json]:
    messages: list[Json] = []
    for message in sendable(request, quirks):
        role = "assistant" if isinstance(message, AssistantTurn) else "user"
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
        if isinstance(message, UserTurn) and (halves := common_and_own(message)):
            common, message = halves
            *blocks, last = _blocks(common)
            messages[-1]["content"] += [
                *blocks,
                last | CACHE_HERE if quirks.supports_cache_control else last,
            ]
        messages[-1]["content"] += _blocks(message)
    return messages


def _thinking(request: ModelRequest, target: Target, max_tokens: int) -> Json:
    quirks = target.quirks
    if request.thinking == "off" and quirks.thinking_off_type:
        return {"thinking": {"type": quirks.thinking_off_type}}
    effort, is_adaptive = quirks.effort(request.thinking), quirks.thinking_format == "adaptive"
    if effort is None:
        thinks_anyway = is_adaptive and quirks.always_thinks and quirks.supports_reasoning_effort
        return {"thinking": _ADAPTIVE} if thinks_anyway else {}
    if is_adaptive:
        return {"thinking": _ADAPTIVE, "output_config": {"effort": effort}}
    budget = min(_BUDGETS.get(request.thinking or "", 0), max_tokens * 3 // 4)
    if budget < _LEAST_BUDGET or _began_without_thinking(request, quirks):
        return {}
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def _began_without_thinking(request: ModelRequest, quirks: Quirks) -> bool:
    """Whether the current tool loop began with no thinking. It can't be turned on mid-loop."""
    opening: tuple[Message, ...] = ()
    in_loop = True
    for message in reversed(request.messages):
        if not isinstance(message, AssistantTurn):
            in_loop = quirks.supports_tools and not isinstance(message, UserTurn)
        elif is_sent(message):
            if not in_loop:
                break
            opening = (message,)
    sent = encode_messages(msgspec.structs.replace(request, messages=opening), quirks)
    return bool(sent) and sent[0]["content"][0]["type"] not in _THOUGHTS


def _blocks(message: Message) -> list[Json]:
    if isinstance(message, UserTurn):
        return _content(message.text, message.images)
    if isinstance(message, AssistantTurn):
        calls = [
            {"type": "tool_use", "id": c.id, "name": c.name, "input": Raw(c.arguments.encode())}
            for c in message.calls
        ]
        said = _content(message.text, ()) if message.text else []
        return with_calls(unpack_reasoning(MESSAGES, message) or said, calls)
    result: Json = {"type": "tool_result", "tool_use_id": message.call_id, "content": message.text}
    if message.images:  # the MESSAGES refuses an image in a result that has `is_error`
        return [result | {"content": _content(result_text(message), message.images)}]
    return [result | {"is_error": True} if message.is_error else result]


def _content(text: str, images: tuple[Image, ...]) -> list[Json]:
    sources = [{"type": "base64", "media_type": i.media_type, "data": as_base64(i)} for i in images]
    return [{"type": "text", "text": text}, *({"type": "image", "source": s} for s in sources)]


class _Usage(Billed, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Start(Struct, gc=False):
    usage: _Usage | None = None
    content: list[Raw] | None = None
    stop_reason: str | None = None
    stop_details: Any = None


class _Delta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_details: Any = None


class _Event(Struct, gc=False):
    """The fields that we read, of every type of event. An unknown type may shape them otherwise."""

    type: str = ""
    index: int = 0
    message: Raw = Raw(b"{}")
    content_block: Raw = Raw(b"{}")
    delta: Raw = Raw(b"{}")
    usage: Raw = Raw(b"null")
    error: Any = None


class _BlockStart(Struct, gc=False):
    type: str
    id: str | None = None
    name: str | None = None
    text: str | None = None
    input: Json | None = None


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_delta = msgspec.json.Decoder(_Delta).decode
_decode_start = msgspec.json.Decoder(_Start).decode
_decode_block = msgspec.json.Decoder(_BlockStart).decode
_decode_usage = msgspec.json.Decoder[_Usage | None](_Usage | None).decode


@attrs.define
class _Block:
    """One content block, as much of it as has come."""

    start: _BlockStart
    raw: Raw
    pieces: list[str] = attrs.Factory(list)
    signature: str = ""

    def as_sent(self) -> Json:
        """The block as the provider would have sent it without streaming."""
        block: Json = msgspec.json.decode(self.raw)
        streamed = "".join(self.pieces)
        if self.start.type == "text":
            block["text"] = streamed
        elif self.start.type == "thinking":
            block["thinking"] = (block.get("thinking") or "") + streamed
            block["signature"] = self.signature or block.get("signature") or ""
        elif streamed:
            block["input"] = msgspec.json.decode(valid_arguments(streamed))
        return block


class MessagesReply(Reply):
    """A reply ends properly with `message_stop`."""

    def __init__(self, on_text: Callable[[str], None], limit: int) -> None:
        super().__init__(on_text, limit)
        self._blocks: list[_Block] = []
        self._block_at: dict[int, _Block] = {}
        self._counts = [0, 0, 0, 0]

    def read_event(self, name: bytes, data: bytes) -> None:
        event = _decode_event(data)
        match event.type or name.decode():
            case "content_block_delta":
                self._read_delta(event.index, _decode_delta(event.delta))
            case "content_block_start":
                self._start_block(event.index, event.content_block)
            case "message_start":
                message = _decode_start(event.message)
                self._read_usage(message.usage)
                for index, block in enumerate(message.content or ()):
                    self._start_block(index, block)
                self._read_stop(message)
            case "message_delta":
                self._read_usage(_decode_usage(event.usage))
                self._read_stop(_decode_delta(event.delta))
            case "message_stop":
                self.is_whole = self.is_over = True
            case _ if event.type == "error" or event.error:
                raise classify(msgspec.json.decode(data))

    def _start_block(self, index: int, raw: Raw) -> None:
        start = _decode_block(raw)
        # A gateway may give every block the same index.
        self._blocks.append(block := _Block(start, raw))
        self._block_at[index] = block
        if start.text:
            self._read_delta(index, _Delta(text=start.text))
        elif start.type != "text":
            self.add_hidden(str(raw, "utf-8"))
        else:
            self.count_bytes(start.type)

    def _read_delta(self, index: int, delta: _Delta) -> None:
        block = self._block_at.get(index)
        if block is None:
            raise msgspec.DecodeError(f"block {index} never started")
        if delta.text:
            block.pieces.append(delta.text)
            self.add_text(delta.text)
        elif piece := delta.thinking or delta.partial_json:
            block.pieces.append(piece)
            self.add_hidden(piece)
        elif delta.signature:
            block.signature += delta.signature
            self.add_hidden(delta.signature)

    def _read_usage(self, usage: _Usage | None) -> None:
        if usage is None:
            return
        self.cost = usage.usd(self.cost)
        inputs = (
            usage.input_tokens,
            usage.cache_read_input_tokens,
            usage.cache_creation_input_tokens,
        )
        if not any(inputs):
            inputs = None, None, None  # gateways fill them with zeros
        # Counts are running totals, and a later event may leave some out.
        latest = zip((*inputs, usage.output_tokens), self._counts, strict=True)
        self._counts = [old if new is None else new for new, old in latest]
        fresh, cache_read, cache_write, output = self._counts
        self.usage = Usage(fresh + cache_read + cache_write, output, cache_read, cache_write)

    def _read_stop(self, ending: _Start | _Delta) -> None:
        if reason := ending.stop_reason:
            self.is_paused = reason == "pause_turn"
            details = ending.stop_details if isinstance(ending.stop_details, dict) else {}
            told = (details.get("category"), details.get("explanation"))
            self.judge_stop(reason, ". ".join(str(part) for part in told if part))

    def assemble(self) -> AssistantTurn:
        calls: list[ToolCall] = []
        own: list[Json] = []
        needed = self.is_paused or any(b.start.type in _THOUGHTS for b in self._blocks)
        for block in self._blocks:
            start, streamed = block.start, "".join(block.pieces)
            if start.type == "tool_use":
                arguments = streamed or msgspec.json.encode(start.input or {}).decode()
                calls.append(ToolCall(start.id or "", start.name or "", arguments))
                own.append({"type": "tool_use"})
            elif needed and (start.type != "text" or streamed.strip()):
                own.append(block.as_sent())
        reasoning = pack_reasoning(MESSAGES, own if needed else [])
        return AssistantTurn(self.text, tuple(calls), self.usage, reasoning=reasoning)
