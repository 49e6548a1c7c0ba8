"""A scripted reply as each protocol's stream of events."""

import json

from tests.support.provider_rules import signature

KEEP_ALIVES = {
    "openai-completions": b': keep-alive\n\ndata: {"choices":[{"delta":{"content":""}}]}\n\n',
    "openai-responses": b'event: keepalive\ndata: {"type":"keepalive","sequence_number":0}\n\n',
    "anthropic-messages": b'event: ping\ndata: {"type":"ping"}\n\n',
}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def error_object(reply):
    if isinstance(reply.error, dict):
        return reply.error
    kind = _ERROR_TYPES.get(reply.status, "api_error")
    return {"type": kind, "message": reply.error or f"scripted {kind}"}


def chunks(request, reply, number):
    build = {
        "openai-completions": _chat,
        "openai-responses": _responses,
        "anthropic-messages": _messages,
    }[request.api]
    calls = [
        (
            call[2] if len(call) > 2 else f"call_{number}_{index}",
            call[0],
            call[1] if isinstance(call[1], str) else json.dumps(call[1]),
        )
        for index, call in enumerate(reply.calls)
    ]
    events = list(build(request, reply, calls, number))
    if reply.end != "whole" or reply.error:
        events = events[: _middle(events)]
    if reply.error:
        error = error_object(reply)
        events.append(
            {
                "openai-completions": {"error": error},
                "openai-responses": {"type": "response.failed", "response": {"error": error}},
                "anthropic-messages": {"type": "error", "error": error},
            }[request.api]
        )
    for event in events:
        name = f"event: {event['type']}\n" if "type" in event else ""
        data = "[DONE]" if event == {} else json.dumps(event, ensure_ascii=False)
        yield f"{name}data: {data}\n\n".encode()


class _Piece(dict):
    """An event that carries a piece of content."""


def _middle(events):
    """Just before the last piece of content."""
    return max((i for i, event in enumerate(events) if isinstance(event, _Piece)), default=1)


def _pieces(text):
    size = max(1, len(text) // 3)
    return [text[start : start + size] for start in range(0, len(text), size)]


def _counts(reply):
    return (*reply.usage, 0, 0)[:4]


def _chat(request, reply, calls, number):
    head = {"id": f"chatcmpl-{number}", "object": "chat.completion.chunk", "created": 1}
    head["model"] = request.model

    def chunk(finish=None, **delta):
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield chunk(role="assistant", content="")
    for piece in _pieces(reply.thinking or ""):
        yield _Piece(chunk(reasoning_content=piece))
    for piece in _pieces(reply.text):
        yield _Piece(chunk(content=piece))
    for index, (call_id, name, _) in enumerate(calls):
        function = {"name": name, "arguments": ""}
        call = {"index": index, "id": call_id, "type": "function", "function": function}
        yield chunk(tool_calls=[call])
    # The calls' arguments are interleaved, as only the index says whose they are.
    parts = [(n, i, piece) for i, c in enumerate(calls) for n, piece in enumerate(_pieces(c[2]))]
    for _, index, piece in sorted(parts):
        yield _Piece(chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}]))
    ordinary = "tool_calls" if calls else "stop"
    yield chunk({"end": ordinary, "refusal": "content_filter"}.get(reply.stop, reply.stop))
    if reply.usage and request.body.get("stream_options", {}).get("include_usage"):
        read, written, cached, stored = _counts(reply)
        usage = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached, "cache_write_tokens": stored},
        }
        yield {**head, "choices": [], "usage": usage}
    yield {}


def _responses(request, reply, calls, number):
    items = []
    if reply.thinking is not None:
        summary = [{"type": "summary_text", "text": reply.thinking}]
        item = {"type": "reasoning", "id": f"rs_{number}", "summary": summary}
        if "reasoning.encrypted_content" in request.body.get("include", ()):
            item["encrypted_content"] = signature(request.model, reply.thinking)
        items.append((item, {"summary": []}, "reasoning_summary_text", reply.thinking))
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        item = {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": content}
        items.append((item | {"status": "completed"}, {"content": []}, "output_text", reply.text))
    for index, (call_id, name, arguments) in enumerate(calls):
        item = {"type": "function_call", "id": f"fc_{number}_{index}", "call_id": call_id}
        item |= {"name": name, "arguments": arguments, "status": "completed"}
        items.append((item, {"arguments": ""}, "function_call_arguments", arguments))

    response = {"id": f"resp_{number}", "object": "response", "model": request.model, "output": []}
    yield {"type": "response.created", "response": response | {"status": "in_progress"}}
    for index, (item, empty, kind, streamed) in enumerate(items):
        where = {"output_index": index}
        yield {"type": "response.output_item.added", **where, "item": item | empty}
        for piece in _pieces(streamed):
            yield _Piece(type=f"response.{kind}.delta", **where, item_id=item["id"], delta=piece)
        yield {"type": "response.output_item.done", **where, "item": item}
    response |= {"output": [item for item, *_ in items], "status": "completed"}
    if reply.usage:
        read, written, cached, stored = _counts(reply)
        response["usage"] = {
            "input_tokens": read,
            "output_tokens": written,
            "total_tokens": read + written,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": stored},
        }
    if reason := {"length": "max_output_tokens", "refusal": "content_filter"}.get(reply.stop):
        response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
    yield {"type": f"response.{response['status']}", "response": response}


def _messages(request, reply, calls, number):
    blocks = []
    if reply.thinking is not None:
        deltas = [{"type": "thinking_delta", "thinking": p} for p in _pieces(reply.thinking)]
        signed = {"type": "signature_delta", "signature": signature(request.model, reply.thinking)}
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, [*deltas, signed]))
    if reply.text:
        deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(reply.text)]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for call_id, name, arguments in calls:
        deltas = [{"type": "input_json_delta", "partial_json": p} for p in _pieces(arguments)]
        blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas))

    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "content": []}
    totals = {}
    if reply.usage:
        read, written, cached, stored = _counts(reply)
        totals = {"usage": {"output_tokens": written}}
        message["usage"] = {
            "input_tokens": read - cached - stored,
            "output_tokens": 1,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": stored,
        }
    yield {"type": "message_start", "message": message | {"model": request.model}}
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for delta in deltas:
            yield _Piece(type="content_block_delta", index=index, delta=delta)
        yield {"type": "content_block_stop", "index": index}
    ordinary = "tool_use" if calls else "end_turn"
    reason = {"end": ordinary, "length": "max_tokens"}.get(reply.stop, reply.stop)
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, **totals}
    yield {"type": "message_stop"}
