"""Requests in OpenAI's Chat Completions protocol, which most other servers speak too."""

from collections.abc import Sequence

from subagents.config.clouds import CHAT
from subagents.config.schema import Thinking
from subagents.domain.transcript import AssistantTurn, Image, UserTurn
from subagents.models.protocol import ModelRequest
from subagents.models.quirks import Quirks, Target
from subagents.models.wire.encoded_history import NOTHING, Encoded
from subagents.models.wire.output_format import output_format
from subagents.models.wire.replay import (
    BREAKPOINT_HERE,
    CACHE_HERE,
    Json,
    common_and_own,
    data_url,
    result_text,
    sendable,
    unpack_reasoning,
)
from subagents.models.wire.tool_schemas import tool_declarations


def build_body(request: ModelRequest, target: Target, earlier: Encoded = NOTHING) -> Json:
    quirks = target.quirks
    system = [{"role": "system", "content": request.system}] if request.system else []
    body: Json = {"messages": system + encode_messages(earlier.rest_of(request), quirks)}
    if _cache_mark(quirks) is CACHE_HERE:
        _mark_for_caching(body["messages"])
    body["messages"][len(system) : len(system)] = earlier.pieces
    if quirks.supports_usage_in_streaming:
        body["stream_options"] = {"include_usage": True}
    if request.tools and quirks.supports_tools:
        body["tools"] = tool_declarations(request.tools, "openai")
    if target.info.max_tokens:
        body[quirks.max_tokens_field] = target.info.max_tokens
    if target.temperature is not None:
        body["temperature"] = target.temperature
    if quirks.supports_prompt_cache_key and request.session_key:
        body["prompt_cache_key"] = (request.cache_key or request.session_key)[-64:]
    if wanted := output_format(request, quirks):
        body["response_format"] = {"type": "json_schema", "json_schema": wanted.for_openai}
    return body | _thinking(request.thinking, quirks)


def _thinking(level: Thinking | None, quirks: Quirks) -> Json:
    if level is None:
        return {}
    if quirks.thinking_format == "qwen-chat-template":
        return {"chat_template_kwargs": {"enable_thinking": level != "off"}}
    effort = quirks.effort(level)
    asked = {"reasoning_effort": effort} if effort else {}
    if quirks.thinking_format not in ("zai", "deepseek") or not quirks.supports_reasoning_effort:
        return asked
    if level == "off" and not quirks.always_thinks:
        return {"thinking": {"type": "disabled"}}
    return {"thinking": {"type": "enabled"}, **asked}


def _mark_for_caching(sent: list[Json]) -> None:
    """Mark the system prompt, the end of this request, and the end of the one before it."""
    replies = [at for at, message in enumerate(sent) if message["role"] == "assistant"]
    for at in {0, len(sent) - 1, *(reply - 1 for reply in replies[-1:])}:
        if sent and sent[at]["role"] != "assistant":
            content = sent[at]["content"]
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            sent[at]["content"] = [*parts[:-1], parts[-1] | CACHE_HERE]


def encode_messages(request: ModelRequest, quirks: Quirks) -> list[Json]:
    sent: list[Json] = []
    # Many chat templates insist that roles alternate, and a tool message can't hold an image.
    # So user turns and tools' images are collected, and sent as one message.
    texts: list[str] = []
    images: list[Image] = []
    common: list[Json] = []

    def send_user_turn() -> None:
        if not texts:
            return
        if quirks.requires_assistant_after_tool_result and sent and sent[-1]["role"] == "tool":
            sent.append({"role": "assistant", "content": "I have the results."})
        text = "\n\n".join(texts)
        content = [*common, *_parts(text, images)] if common or images else text
        sent.append({"role": "user", "content": content})
        texts.clear()
        images.clear()
        common.clear()

    for message in sendable(request, quirks):
        if isinstance(message, AssistantTurn):
            send_user_turn()
            sent.append(_assistant(message, quirks))
            continue
        halves = common_and_own(message) if isinstance(message, UserTurn) and not texts else None
        # Not every server takes a list of parts, so a turn is split only for a mark or images.
        if halves and ((mark := _cache_mark(quirks)) or message.images):
            common += _parts(halves[0].text, halves[0].images)
            common[-1] |= mark
            message = halves[1]
        images += message.images
        if isinstance(message, UserTurn):
            texts.append(message.text)
            continue
        sent.append(
            {"role": "tool", "tool_call_id": message.call_id, "content": result_text(message)}
        )
        if message.images:
            texts.append(f"Attached: what the call {message.call_id} to {message.name} returned.")
    send_user_turn()
    return sent


def _parts(text: str, images: Sequence[Image]) -> list[Json]:
    pictures = [{"type": "image_url", "image_url": {"url": data_url(i)}} for i in images]
    return [{"type": "text", "text": text}, *pictures]


def _cache_mark(quirks: Quirks) -> Json:
    if quirks.cache_control_format == "anthropic" and quirks.supports_cache_control:
        return CACHE_HERE
    return BREAKPOINT_HERE if quirks.supports_cache_breakpoints else {}


def _assistant(turn: AssistantTurn, quirks: Quirks) -> Json:
    own_fields, *own_call_fields = unpack_reasoning(CHAT, turn) or [{}] * (1 + len(turn.calls))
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
