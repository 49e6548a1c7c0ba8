"""OpenAI's Responses protocol, used statelessly: the provider stores nothing."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw, Struct

from subagents.config.clouds import RESPONSES
from subagents.domain.transcript import AssistantTurn, Image, Message, ToolCall, UserTurn
from subagents.models.classify import classify
from subagents.models.protocol import ModelError, ModelRequest
from subagents.models.quirks import Quirks, Target
from subagents.models.wire.encoded_history import NOTHING, Encoded
from subagents.models.wire.output_format import output_format
from subagents.models.wire.replay import (
    BREAKPOINT_HERE,
    Json,
    common_and_own,
    data_url,
    pack_reasoning,
    result_text,
    sendable,
    unpack_reasoning,
    with_calls,
)
from subagents.models.wire.reply import CUT_SHORT, REFUSED, Reply
from subagents.models.wire.tool_schemas import tool_declarations
from subagents.models.wire.usage import Billed, TokenDetails, openai_usage


def build_body(request: ModelRequest, target: Target, earlier: Encoded = NOTHING) -> Json:
    quirks = target.quirks
    items = [*earlier.pieces, *encode_messages(earlier.rest_of(request), quirks)]
    body: Json = {"input": items, "store": False}
    if request.system and quirks.supports_developer_role:
        # Recent GPT models read `instructions` after the input, where it is never cached.
        items.insert(0, {"type": "message", "role": "developer", "content": request.system})
    elif request.system:
        body["instructions"] = request.system
    if request.tools and quirks.supports_tools:
        body["tools"] = tool_declarations(request.tools, "openai-responses")
    if target.info.max_tokens:
        body["max_output_tokens"] = target.info.max_tokens
    if target.temperature is not None:
        body["temperature"] = target.temperature
    if quirks.supports_prompt_cache_key and request.session_key:
        body["prompt_cache_key"] = (request.cache_key or request.session_key)[-64:]
    if wanted := output_format(request, quirks):
        body["text"] = {"format": {"type": "json_schema", **wanted.for_openai}}
    if quirks.supports_reasoning_effort:
        # Asked for even with no level set, as many models reason by default.
        body["include"] = ["reasoning.encrypted_content"]
    reasoning = {"effort": effort} if (effort := quirks.effort(request.thinking)) else {}
    thinks = quirks.supports_reasoning_effort and request.thinking != "off"
    if thinks and quirks.supports_reasoning_summary:
        # With no summary the stream is silent while the model thinks, which looks like a stall.
        reasoning["summary"] = "auto"
    return body | {"reasoning": reasoning} if reasoning else body


def encode_messages(request: ModelRequest, quirks: Quirks) -> list[Json]:
    return [item for message in sendable(request, quirks) for item in _items(message, quirks)]


def _items(message: Message, quirks: Quirks) -> list[Json]:
    if isinstance(message, UserTurn):
        content = _content(message.text, message.images)
        if halves := common_and_own(message):
            common, own = (_parts(half.text, half.images) for half in halves)
            common[-1] |= BREAKPOINT_HERE if quirks.supports_cache_breakpoints else {}
            content = common + own
        return [{"type": "message", "role": "user", "content": content}]
    if not isinstance(message, AssistantTurn):
        output = _content(result_text(message), message.images)
        return [{"type": "function_call_output", "call_id": message.call_id, "output": output}]
    said = [{"type": "message", "role": "assistant", "content": message.text}]
    calls = [
        {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}
        for c in message.calls
    ]
    return with_calls(unpack_reasoning(RESPONSES, message) or (said if message.text else []), calls)


def _content(text: str, images: tuple[Image, ...]) -> str | list[Json]:
    return _parts(text, images) if images else text


def _parts(text: str, images: tuple[Image, ...]) -> list[Json]:
    parts = [{"type": "input_image", "image_url": data_url(i), "detail": "auto"} for i in images]
    return [{"type": "input_text", "text": text}, *parts]


class _Event(Struct, gc=False):
    """The fields that we read, of every type of event. Each is decoded once the type is known."""

    type: str = ""
    delta: Any = None
    item: Raw = Raw(b"{}")
    response: Raw = Raw(b"{}")
    error: Any = None


class _Part(Struct, gc=False):
    text: str | None = None
    refusal: str | None = None


class _Item(Struct, gc=False):
    type: str = ""
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | Json | None = None
    content: list[_Part] | None = None
    encrypted_content: str | None = None
    phase: str | None = None


class _Usage(Billed, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None


class _Response(Struct, gc=False):
    status: str | None = None
    output: list[Raw] | None = None
    usage: _Usage | None = None
    error: Any = None
    incomplete_details: Json | None = None


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_item = msgspec.json.Decoder(_Item).decode
_decode_response = msgspec.json.Decoder(_Response).decode
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_ITEMS_THAT_WE_READ = ("message", "function_call", "reasoning")


class ResponsesReply(Reply):
    """Deltas only show progress. The turn is made of the finished items, which repeat them."""

    def __init__(self, on_text: Callable[[str], None], limit: int) -> None:
        super().__init__(on_text, limit)
        self._items: list[tuple[_Item, Raw]] = []
        self._has_deltas = False

    def read_event(self, name: bytes, data: bytes) -> None:
        event = _decode_event(data)
        kind = event.type or name.decode()
        if isinstance(event.delta, str) and event.delta:
            self._has_deltas = True
            if kind == "response.output_text.delta":
                self.add_text(event.delta)
            else:
                self.add_hidden(event.delta)
        elif kind == "response.output_item.done":
            self._read_item(event.item)
        elif kind in _ENDINGS:
            self._read_ending(kind, _decode_response(event.response))
        elif kind in ("error", "response.error") or event.error:
            raise classify(msgspec.json.decode(data))

    def _read_item(self, raw: Raw) -> None:
        kind = _decode_event(raw).type
        item = _decode_item(raw) if kind in _ITEMS_THAT_WE_READ else _Item(kind)
        self._items.append((item, raw))
        # Whatever came as deltas has been counted already.
        self.add_hidden(item.encrypted_content or "" if self._has_deltas else str(raw, "utf-8"))
        self._has_deltas = False
        if refusal := "".join(part.refusal or "" for part in item.content or ()):
            self.failure = ModelError(f"{REFUSED}. {refusal}")

    def _read_ending(self, ending: str, response: _Response) -> None:
        self.is_whole = self.is_over = True
        if given := response.usage:
            self.cost = given.usd(self.cost)
            self.usage = openai_usage(
                given.input_tokens,
                given.output_tokens,
                given.total_tokens,
                given.input_tokens_details,
                given.output_tokens_details,
            )
        if ending == "response.failed" or response.error:
            raise classify(response.error)
        self.judge_stop(response.status or "")
        if ending == "response.incomplete" or response.status == "incomplete":
            self.judge_stop(str((response.incomplete_details or {}).get("reason")))
            self.failure = self.failure or ModelError(CUT_SHORT)
        # Some servers announce only some of the items, or none, before the end.
        if response.output and len(response.output) > len(self._items):
            self._items.clear()
            for raw in response.output:
                self._read_item(raw)

    def assemble(self) -> AssistantTurn:
        texts: list[str] = []
        calls: list[ToolCall] = []
        own: list[Json] = []
        for item, raw in self._items:
            if item.type == "function_call":
                arguments = item.arguments or "{}"
                if not isinstance(arguments, str):
                    arguments = msgspec.json.encode(arguments).decode()
                calls.append(ToolCall(item.call_id or "", item.name or "", arguments))
                own.append({"type": item.type, "id": item.id} if item.id else {"type": item.type})
            elif item.type == "message":
                if text := "".join(part.text or "" for part in item.content or ()):
                    texts.append(text)
                    own.append(msgspec.json.decode(raw))
            elif item.type == "reasoning" and (item.encrypted_content or item.content):
                # One with neither would be a reference to what the provider didn't store.
                own.append(msgspec.json.decode(raw))
        needed = any(item["type"] == "reasoning" or item.get("phase") for item in own)
        return AssistantTurn(
            "\n\n".join(texts) or self.text,
            tuple(calls),
            self.usage,
            reasoning=pack_reasoning(RESPONSES, own if needed else []),
        )
