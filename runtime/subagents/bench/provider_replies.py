"""The played provider's replies in each protocol, shaped and sized as a real one's are."""

import json
from typing import Any, Literal

from subagents.bench.script import Script
from subagents.config.clouds import CHAT, MESSAGES, RESPONSES
from subagents.domain.transcript import ToolCall

Api = Literal["openai-completions", "openai-responses", "anthropic-messages"]
PATHS: dict[Api, str] = {
    CHAT: "/v1/chat/completions",
    RESPONSES: "/v1/responses",
    MESSAGES: "/v1/messages",
}

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_ID = "0123456789abcdefghijklmnopqrs"

_Event = dict[str, Any] | str
# What comes first, an event for each piece of text, and what comes last.
_Reply = tuple[list[_Event], list[_Event], list[_Event]]


def reply(script: Script, api: Api, turn: int) -> list[bytes]:
    """An HTTP response, in the parts that are written one at a time: one for each piece of text."""
    events_of = {CHAT: _chat, RESPONSES: _responses, MESSAGES: _messages}[api]
    opening, texts, ending = events_of(script.pieces(turn), script.call(turn))
    parts = [_framed(event) for event in texts] or [b""]
    parts[0] = _HEAD + b"".join(map(_framed, opening)) + parts[0]
    parts[-1] += b"".join(map(_framed, ending)) + b"0\r\n\r\n"
    return parts


def _framed(event: _Event) -> bytes:
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    data = event if isinstance(event, str) else json.dumps(event, separators=(",", ":"))
    text = f"{name}data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(text), text)


def _chat(pieces: list[str], call: ToolCall | None) -> _Reply:
    common = {"id": f"chatcmpl-{_ID}", "object": "chat.completion.chunk", "created": 1760000000}
    common |= {"model": "played", "service_tier": "default", "system_fingerprint": "fp_0123456789"}

    def chunk(reason: str | None = None, **delta: Any) -> _Event:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        return common | {"choices": [choice]}

    stop = [chunk("stop")]
    if call:
        function = {"name": call.name, "arguments": call.arguments}
        asked = {"index": 0, "id": call.id, "type": "function", "function": function}
        stop = [chunk(tool_calls=[asked]), chunk("tool_calls")]
    usage = {"prompt_tokens": 900, "completion_tokens": 100, "total_tokens": 1000}
    ending = [*stop, common | {"choices": [], "usage": usage}, "[DONE]"]
    return [chunk(role="assistant")], [chunk(content=piece) for piece in pieces], ending


def _responses(pieces: list[str], call: ToolCall | None) -> _Reply:
    text = "".join(pieces)
    part: dict[str, Any] = {"type": "output_text", "text": text, "annotations": []}
    said = {"type": "message", "id": f"msg_{_ID}", "role": "assistant", "content": [part]}
    items = [said]
    if call:
        asked = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        items.append({"type": "function_call", **asked})
    place = {"item_id": said["id"], "output_index": 0, "content_index": 0}
    usage = {"input_tokens": 900, "output_tokens": 100, "total_tokens": 1000}
    whole = {"id": f"resp_{_ID}", "status": "completed", "output": items, "usage": usage}
    opening: list[_Event] = [
        {"type": "response.created", "response": {"id": whole["id"], "status": "in_progress"}},
        {"type": "response.output_item.added", "item": said | {"content": []}},
        {"type": "response.content_part.added", **place, "part": part | {"text": ""}},
    ]
    texts: list[_Event] = [
        {"type": "response.output_text.delta", "sequence_number": number, **place}
        | {"delta": piece, "logprobs": [], "obfuscation": _ID[:12]}
        for number, piece in enumerate(pieces)
    ]
    ending: list[_Event] = [
        {"type": "response.output_text.done", **place, "text": text},
        {"type": "response.content_part.done", **place, "part": part},
        *({"type": "response.output_item.done", "item": item} for item in items),
        {"type": "response.completed", "response": whole},
    ]
    return opening, texts, ending


def _messages(pieces: list[str], call: ToolCall | None) -> _Reply:
    def block(step: str, index: int, **fields: Any) -> _Event:
        return {"type": f"content_block_{step}", "index": index, **fields}

    message = {"id": f"msg_{_ID}", "role": "assistant", "usage": {"input_tokens": 900}}
    asked: list[_Event] = []
    if call:
        asked = [
            block("start", 1, content_block={"type": "tool_use", "id": call.id, "name": call.name}),
            block("delta", 1, delta={"type": "input_json_delta", "partial_json": call.arguments}),
            block("stop", 1),
        ]
    stop = {"stop_reason": "tool_use" if call else "end_turn"}
    opening: list[_Event] = [
        {"type": "message_start", "message": message},
        block("start", 0, content_block={"type": "text", "text": ""}),
    ]
    ending: list[_Event] = [
        block("stop", 0),
        *asked,
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 100}},
        {"type": "message_stop"},
    ]
    texts = [block("delta", 0, delta={"type": "text_delta", "text": piece}) for piece in pieces]
    return opening, texts, ending
