"""Reads a Chat Completions stream, in the many dialects that servers speak."""

from collections.abc import Callable
from typing import Any

import attrs
import msgspec
from msgspec import Struct

from subagents.config.clouds import CHAT
from subagents.domain.transcript import AssistantTurn, ToolCall
from subagents.models.classify import classify
from subagents.models.protocol import ModelError
from subagents.models.wire.inline_reasoning import InlineReasoning, answer_in
from subagents.models.wire.replay import Json, is_json_object, pack_reasoning
from subagents.models.wire.reply import REFUSED, Reply
from subagents.models.wire.usage import NO_DETAILS, Billed, TokenDetails, openai_usage

# The field that grows, in each type of OpenRouter's `reasoning_details` that comes in fragments.
_GROWING_FIELD = {"reasoning.text": "text", "reasoning.summary": "summary"}


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | Json | None = None


class _CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: Json | None = None


class _Part(Struct, gc=False):
    type: str = "text"
    text: str | None = None
    thinking: "str | list[_Part] | None" = None


class _Delta(Struct, gc=False):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[_CallDelta] | None = None
    function_call: _Function | None = None  # the form that came before `tool_calls`


class _Usage(Billed, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None
    cached_tokens: int | None = None  # Kimi and Together
    prompt_cache_hit_tokens: int | None = None  # DeepSeek
    num_cached_tokens: int | None = None  # Mistral, which also has the next spelling
    prompt_token_details: TokenDetails | None = None
    cache_read_input_tokens: int | None = None  # gateways to Claude
    cache_creation_input_tokens: int | None = None

    @property
    def cache(self) -> TokenDetails:
        details = self.prompt_tokens_details or self.prompt_token_details or NO_DETAILS
        return TokenDetails(
            details.cached_tokens
            or self.cached_tokens
            or self.prompt_cache_hit_tokens
            or self.num_cached_tokens
            or self.cache_read_input_tokens,
            details.cache_write_tokens
            or details.cache_creation_input_tokens
            or self.cache_creation_input_tokens,
        )


class _GroqFields(Struct, gc=False):
    usage: _Usage | None = None
    error: Any = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None  # a whole reply, from a gateway that only pretends to stream
    finish_reason: str | None = None
    native_finish_reason: Any = None
    content_filter_results: Any = None  # Azure's verdict for each category
    usage: _Usage | None = None  # where Kimi puts it
    error: Any = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    x_groq: _GroqFields | None = None
    system_fingerprint: Any = None
    error: Any = None
    object: Any = None
    type: Any = None


# Not strict, as some servers write a count as 5.0.
_decode_chunk = msgspec.json.Decoder(_Chunk, strict=False).decode


@attrs.define
class _Call:
    """One tool call, as much of it as has come."""

    id: str = ""
    name: str = ""
    arguments: list[str] = attrs.Factory(list)
    fields: Json = attrs.Factory(dict)

    @property
    def has_whole_arguments(self) -> bool:
        may_end = self.arguments and self.arguments[-1].rstrip()[-1:] in ("}", "")
        return bool(may_end) and is_json_object("".join(self.arguments))


class ChatReply(Reply):
    """A reply ends properly with a finish reason, or with `[DONE]` after whole content."""

    def __init__(self, on_text: Callable[[str], None], limit: int) -> None:
        super().__init__(on_text, limit)
        self._calls: list[_Call] = []
        self._call_at: dict[int | None, _Call] = {}
        self._call_with_id: dict[str, _Call] = {}
        self._inline = InlineReasoning()
        self._reasoning: dict[str, list[str]] = {}
        self._thinking_parts: list[str] = []
        self._details: list[tuple[Json, list[str]]] = []
        self._refusal: list[str] = []
        self.is_from_ollama = False

    def read_event(self, name: bytes, data: bytes) -> None:
        chunk = _decode_chunk(data)
        groq = chunk.x_groq if self.preset == "groq" else None
        if usage := chunk.usage or (groq and groq.usage):
            self._read_usage(usage)
            if chunk.system_fingerprint == "fp_ollama":
                self.is_from_ollama = True
        if chunk.x_groq and chunk.x_groq.error:
            raise classify(chunk.x_groq.error)
        if chunk.error or chunk.object == "error" or chunk.type == "error":
            raise classify(msgspec.json.decode(data))
        if chunk.choices:
            choice = chunk.choices[0]
            if choice.usage and not chunk.usage:
                self._read_usage(choice.usage)
            if choice.error:
                raise classify(choice.error)
            if choice.delta:
                self._read_delta(choice.delta)
            if choice.finish_reason:
                if choice.message and not (self._calls or self.text):
                    self._read_delta(choice.message)
                self.is_whole = True
                self.judge_stop(str(choice.native_finish_reason))
                self.judge_stop(choice.finish_reason, _filtered(choice.content_filter_results))

    def read_done(self) -> None:
        if not self.is_whole and (self._calls or self._refusal or self.text.strip()):
            self.is_whole = all(call.has_whole_arguments for call in self._calls)

    def _read_usage(self, given: _Usage) -> None:
        usage = openai_usage(
            given.prompt_tokens,
            given.completion_tokens,
            given.total_tokens,
            given.cache,
            given.completion_tokens_details,
        )
        # Some gateways send zeros in every chunk that has no count, even after the real one.
        if usage and (usage.input or usage.output or not self.usage):
            self.usage = usage
        self.cost = given.usd(self.cost)

    def _read_delta(self, delta: _Delta) -> None:
        if isinstance(delta.content, list):
            self._read_parts(delta.content)
        elif delta.content:
            self.add_text(delta.content, self._inline.shown(delta.content))
        if (thought := delta.reasoning_content or delta.reasoning) and isinstance(thought, str):
            field = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._reasoning.setdefault(field, []).append(thought)
            self.add_hidden(thought)
        for detail in delta.reasoning_details or ():
            self._read_detail(detail)
        if delta.refusal:
            self._refusal.append(delta.refusal)
            self.add_hidden(delta.refusal)
        for piece in delta.tool_calls or ():
            self._read_call(piece)
        if delta.function_call and not delta.tool_calls:
            self._read_call(_CallDelta(0, function=delta.function_call))

    def _read_parts(self, parts: list[_Part]) -> None:
        for part in parts:
            if part.type == "text" and part.text:
                self.add_text(part.text, self._inline.shown(part.text))
            elif thought := part.thinking:
                if isinstance(thought, list):
                    thought = "".join(inner.text or "" for inner in thought)
                self._thinking_parts.append(thought)
                self.add_hidden(thought)

    def _read_detail(self, detail: Json) -> None:
        """A block's signature covers its whole text, so its fragments must go back as one."""
        field = _GROWING_FIELD.get(str(detail.get("type")), "")
        piece = str(detail.pop(field, None) or "")
        last, pieces = self._details[-1] if self._details else ({}, [])
        same = field and all(
            detail.get(key) == last.get(key) or None in (detail.get(key), last.get(key))
            for key in ("index", "id")
        )
        if same and detail["type"] == last.get("type") and not (piece and last.get("signature")):
            detail = {key: value for key, value in detail.items() if value and not last.get(key)}
            last |= detail
            pieces.append(piece)
        else:
            self._details.append((detail, [piece]))
        self.add_hidden(piece + str(detail or ""))

    def _read_call(self, piece: _CallDelta) -> None:
        function, call_id = piece.function or _Function(), str(piece.id or "")
        name, arguments = function.name or "", function.arguments or ""
        if not isinstance(arguments, str):
            arguments = msgspec.json.encode(arguments).decode()
        if not (name or arguments or call_id or piece.extra_content):
            return
        call = self._call_at.get(piece.index)
        if call_id and (piece.index is None or (call and call.id != call_id)):
            call = self._call_with_id.get(call_id, call)
        if call and call.has_whole_arguments and arguments.lstrip().startswith("{"):
            so_far = "".join(call.arguments)
            restated = call_id and (call_id, name or call.name, arguments) == (
                call.id,
                call.name,
                so_far,
            )
            if restated or (so_far == "{}" and not name):
                call.arguments.clear()  # a last chunk repeats the call, or {} held its place
            else:
                name, call = name or call.name, None
        if call is None or _starts_another(call, piece.index, call_id, name, arguments):
            self._calls.append(call := _Call())
            self.add_hidden(repr(call))  # an empty call takes room too
        self._call_at[piece.index] = self._call_at[None] = call
        if call_id and not call.id:
            call.id = call_id
            self._call_with_id[call_id] = call
            self.add_hidden(call_id)
        if name and name != call.name:
            call.name += name
            self.add_hidden(name)
        if piece.extra_content:
            call.fields["extra_content"] = piece.extra_content
            self.add_hidden(str(piece.extra_content))
        if arguments:
            call.arguments.append(arguments)
            self.add_hidden(arguments)

    def assemble(self) -> AssistantTurn:
        if self._refusal:
            raise ModelError(f"{REFUSED}. {''.join(self._refusal)}")
        written = self.text
        text = answer_in(written)
        if text is None and not self._calls:
            raise ModelError("the reply ended within its reasoning, with no answer")
        fields: Json = {name: "".join(pieces) for name, pieces in self._reasoning.items()}
        if self._details:
            fields["reasoning_details"] = [_whole_detail(*detail) for detail in self._details]
        # A model that thinks between its calls needs that reasoning back, in the form it had.
        if self._calls and self._thinking_parts:
            thinking = [{"type": "text", "text": "".join(self._thinking_parts)}]
            said = [{"type": "text", "text": text}] if text else []
            fields["content"] = [{"type": "thinking", "thinking": thinking}, *said]
        elif self._calls and text != written:
            fields["content"] = written
        calls = tuple(ToolCall(c.id, c.name, "".join(c.arguments) or "{}") for c in self._calls)
        own = [fields, *(call.fields for call in self._calls)]
        return AssistantTurn(
            text or "", calls, self.usage, reasoning=pack_reasoning(CHAT, own if any(own) else [])
        )


def _filtered(verdicts: object) -> str:
    """The categories for which Azure's filter stopped a reply."""
    found = verdicts.items() if isinstance(verdicts, dict) else ()
    return ", ".join(
        name for name, said in found if isinstance(said, dict) and said.get("filtered")
    )


def _starts_another(
    call: _Call, index: int | None, call_id: str, name: str, arguments: str
) -> bool:
    """Some servers give every call the same index or none, and some give no ids."""
    if not name or not call.name:
        return False
    if call_id and call.id and call_id != call.id:
        return True
    unnumbered = index is None and not call_id
    if name != call.name:
        return unnumbered or bool(call.arguments)  # else it is the rest of the name
    return unnumbered and not arguments and (not call.arguments or call.has_whole_arguments)


def _whole_detail(detail: Json, pieces: list[str]) -> Json:
    field = _GROWING_FIELD.get(str(detail.get("type")))
    return detail | {field: "".join(pieces)} if field else detail
