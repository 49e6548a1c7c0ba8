"""The replies of the benchmark's server in each protocol, shaped and sized as a provider's are."""

import json
from typing import Any

CHAT, RESPONSES, MESSAGES = "openai-completions", "openai-responses", "anthropic-messages"
PATHS = {CHAT: "/v1/chat/completions", RESPONSES: "/v1/responses", MESSAGES: "/v1/messages"}

WORDS = ["42", *(f" w{number}" for number in range(99))]
ANSWER = "".join(WORDS)
_ARGUMENTS = '{"a":19,"b":23}'
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_ID = "0123456789abcdefghijklmnopqrs"

_Event = dict[str, Any] | str
# What comes first, an event for each word, and what comes last.
_Reply = tuple[list[_Event], list[_Event], list[_Event]]


def response(api: str, call_id: str | None) -> list[bytes]:
    """The pieces that are written one at a time: all the words, and then any call to `add`."""
    opening, words, ending = {CHAT: _chat, RESPONSES: _responses, MESSAGES: _messages}[api](call_id)
    return [
        _HEAD + b"".join(map(_framed, opening)),
        *map(_framed, words[:-1]),
        b"".join(map(_framed, [words[-1], *ending])) + b"0\r\n\r\n",
    ]


def _framed(event: _Event) -> bytes:
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    data = event if isinstance(event, str) else json.dumps(event, separators=(",", ":"))
    text = f"{name}data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(text), text)


def _chat(call_id: str | None) -> _Reply:
    common = {"id": f"chatcmpl-{_ID}", "object": "chat.completion.chunk", "created": 1760000000}
    common |= {"model": "adder", "service_tier": "default", "system_fingerprint": "fp_0123456789"}

    def chunk(reason: str | None = None, **delta: Any) -> _Event:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        return common | {"choices": [choice]}

    function = {"name": "add", "arguments": _ARGUMENTS}
    call = {"index": 0, "id": call_id, "type": "function", "function": function}
    stop = [chunk(tool_calls=[call]), chunk("tool_calls")] if call_id else [chunk("stop")]
    usage = {"prompt_tokens": 900, "completion_tokens": 100, "total_tokens": 1000}
    ending = [*stop, common | {"choices": [], "usage": usage}, "[DONE]"]
    return [chunk(role="assistant")], [chunk(content=word) for word in WORDS], ending


def _responses(call_id: str | None) -> _Reply:
    part = {"type": "output_text", "text": ANSWER, "annotations": []}
    said = {"type": "message", "id": f"msg_{_ID}", "role": "assistant", "content": [part]}
    call = {"type": "function_call", "call_id": call_id, "name": "add", "arguments": _ARGUMENTS}
    items = [said, call] if call_id else [said]
    place = {"item_id": said["id"], "output_index": 0, "content_index": 0}
    usage = {"input_tokens": 900, "output_tokens": 100, "total_tokens": 1000}
    whole = {"id": f"resp_{_ID}", "status": "completed", "output": items, "usage": usage}
    opening: list[_Event] = [
        {"type": "response.created", "response": {"id": whole["id"], "status": "in_progress"}},
        {"type": "response.output_item.added", "item": said | {"content": []}},
        {"type": "response.content_part.added", **place, "part": part | {"text": ""}},
    ]
    words: list[_Event] = [
        {"type": "response.output_text.delta", "sequence_number": number, **place}
        | {"delta": word, "logprobs": [], "obfuscation": _ID[:12]}
        for number, word in enumerate(WORDS)
    ]
    ending: list[_Event] = [
        {"type": "response.output_text.done", **place, "text": ANSWER},
        {"type": "response.content_part.done", **place, "part": part},
        *({"type": "response.output_item.done", "item": item} for item in items),
        {"type": "response.completed", "response": whole},
    ]
    return opening, words, ending


def _messages(call_id: str | None) -> _Reply:
    def block(step: str, index: int, **fields: Any) -> _Event:
        return {"type": f"content_block_{step}", "index": index, **fields}

    message = {"id": f"msg_{_ID}", "role": "assistant", "usage": {"input_tokens": 900}}
    call = [
        block("start", 1, content_block={"type": "tool_use", "id": call_id, "name": "add"}),
        block("delta", 1, delta={"type": "input_json_delta", "partial_json": _ARGUMENTS}),
        block("stop", 1),
    ]
    stop = {"stop_reason": "tool_use" if call_id else "end_turn"}
    opening: list[_Event] = [
        {"type": "message_start", "message": message},
        block("start", 0, content_block={"type": "text", "text": ""}),
    ]
    ending: list[_Event] = [
        block("stop", 0),
        *(call if call_id else []),
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 100}},
        {"type": "message_stop"},
    ]
    words = [block("delta", 0, delta={"type": "text_delta", "text": word}) for word in WORDS]
    return opening, words, ending
