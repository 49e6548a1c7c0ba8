"""What each provider refuses in a request, as its documentation and its errors say."""

import hashlib
import json
import re
from typing import NamedTuple

_CALL_IDS = {
    "openai-completions": ".{1,40}",
    "openai-responses": ".{1,64}",
    "anthropic-messages": "[A-Za-z0-9_-]+",
}


class Step(NamedTuple):
    """`kind` is user, assistant, thinking, call or result. A call's text is its arguments."""

    kind: str
    text: str
    id: str = ""
    name: str = ""
    images: int = 0


class Refusal(Exception):
    pass


def signature(model, thinking):
    """It holds only for this model and this exact text."""
    return "sig-" + hashlib.sha256(f"{model}:{thinking}".encode()).hexdigest()[:24]


def steps(api, body):
    read = {
        "openai-completions": _chat,
        "openai-responses": _responses,
        "anthropic-messages": _messages,
    }[api]
    return list(read(body))


def fault(api, body):
    """Why the provider would answer 400, or None."""
    try:
        _require(body["stream"] is True, "this server only streams")
        _require(body.get("tools") != [], "tools may not be empty")
        _check_pairing(api, steps(api, body))
    except Refusal as refusal:
        return str(refusal)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        return f"malformed request: {error!r}"
    return None


def _require(condition, message):
    if not condition:
        raise Refusal(message)


def _check_pairing(api, transcript):
    _require(transcript and transcript[0].kind == "user", "the first turn must be the user's")
    seen, unanswered, answering = set(), set(), False
    for step in transcript:
        if step.kind == "result":
            _require(step.id in unanswered, f"the result for {step.id} follows no call")
            unanswered.remove(step.id)
            answering = bool(unanswered)
            continue
        still_the_same_turn = step.kind != "user" and not answering
        _require(not unanswered or still_the_same_turn, f"no result for {sorted(unanswered)}")
        if step.kind == "call":
            _require(re.fullmatch(_CALL_IDS[api], step.id), f"invalid call id {step.id!r}")
            _require(step.id not in seen, f"repeated call id {step.id}")
            _require(re.fullmatch("[A-Za-z0-9_-]{1,64}", step.name), f"bad name {step.name!r}")
            _require(isinstance(json.loads(step.text), dict), "arguments must be an object")
            seen.add(step.id)
            unanswered.add(step.id)
    _require(not unanswered, f"no result for {sorted(unanswered)}")


def _step(kind, content, call_id=""):
    parts = [{"text": content}] if isinstance(content, str) else content
    text = "".join(part.get("text", "") for part in parts)
    images = sum("image" in part.get("type", "") for part in parts)
    _require(text.strip() or images or kind == "result", f"empty {kind} content")
    return Step(kind, text, call_id, images=images)


def _chat(body):
    for position, message in enumerate(body["messages"]):
        role, content = message["role"], message.get("content")
        if role == "system":
            _require(position == 0, "the system message must come first")
        elif role == "user":
            yield _step("user", content)
        elif role == "tool":
            result = _step("result", content, message["tool_call_id"])
            _require(not result.images, "a tool message can't hold an image")
            yield result
        else:
            _require(content or message.get("tool_calls"), "an assistant message is empty")
            _require(message.get("tool_calls") != [], "tool_calls may not be empty")
            if thinking := message.get("reasoning_content"):
                yield Step("thinking", thinking)
            if content:
                yield _step("assistant", content)
            for call in message.get("tool_calls", ()):
                function = call["function"]
                yield Step("call", function["arguments"], call["id"], function["name"])


def _responses(body):
    _require(body["store"] is False, "this server stores nothing")
    items = body["input"]
    for item, following in zip(items, [*items[1:], {}], strict=True):
        if item.get("role") == "developer":
            _require(item is items[0], "the developer's message must come first")
        elif item["type"] == "message":
            yield _step(item["role"], item["content"])
        elif item["type"] == "function_call":
            yield Step("call", item["arguments"], item["call_id"], item["name"])
        elif item["type"] == "function_call_output":
            yield _step("result", item["output"], item["call_id"])
        else:
            _require(item["type"] == "reasoning", f"unknown item type {item['type']}")
            thinking = "".join(part["text"] for part in item["summary"])
            valid = item.get("encrypted_content") == signature(body["model"], thinking)
            _require(valid, "the encrypted content could not be verified")
            _require(following.get("id"), "reasoning came without its required following item")
            yield Step("thinking", thinking)


def _messages(body):
    _require(json.dumps(body).count('"cache_control"') <= 4, "at most 4 cache_control blocks")
    thinking = body.get("thinking", {})
    _require(not thinking or "temperature" not in body, "temperature can't go with thinking")
    _require(body["max_tokens"] > thinking.get("budget_tokens", 0), "the budget is too large")
    _require(thinking.get("budget_tokens", 1024) >= 1024, "the budget is too small")
    opening = None
    for position, message in enumerate(body["messages"]):
        role, blocks = message["role"], message["content"]
        _require(role == ("user", "assistant")[position % 2], "roles must alternate")
        _require(blocks, "a message is empty")
        if isinstance(blocks, str):
            blocks = [{"type": "text", "text": blocks}]
        if role == "assistant":
            opening = opening or blocks[0]["type"]
        elif blocks[0]["type"] != "tool_result":
            opening = None
        for block in blocks:
            if block["type"] == "tool_use":
                yield Step("call", json.dumps(block["input"]), block["id"], block["name"])
            elif block["type"] == "tool_result":
                _require(block["content"] or not block.get("is_error"), "an error has no content")
                parts = block["content"] if isinstance(block["content"], list) else []
                is_text = all(part["type"] == "text" for part in parts)
                _require(is_text or not block.get("is_error"), "an error can hold only text")
                yield _step("result", block["content"], block["tool_use_id"])
            elif block["type"] == "thinking":
                valid = block["signature"] == signature(body["model"], block["thinking"])
                _require(valid, "invalid signature in a thinking block")
                yield Step("thinking", block["thinking"])
            elif block["type"] != "redacted_thinking":
                _require(block["type"] in ("text", "image"), f"unknown block {block['type']}")
                yield _step(role, [block])
    if thinking.get("type") == "enabled":
        _require(not opening or "thinking" in opening, "the turn must start with a thinking block")
