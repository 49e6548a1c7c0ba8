"""Turning what an agent reports into entries of our transcript."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import attrs
import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from subagents.child.acp import messages
from subagents.child.acp.messages import AgentFailed, CallUpdate, Money, Stopped
from subagents.child.link import Link
from subagents.child.resources import ChildResources
from subagents.config.secrets import SHORTEST_REAL_SECRET
from subagents.domain.history import unfinished
from subagents.domain.text import head_and_tail, one_line
from subagents.domain.transcript import (
    AssistantTurn,
    Entry,
    Note,
    Saved,
    Spent,
    ToolCall,
    ToolResult,
    Usage,
    checked,
)
from subagents.protocol.child_messages import Delta, Start

_FINAL = ("completed", "failed")
_RESULT_CHARS = 50_000
_RECAPPED_CALLS = 50


class Memory(Struct, omit_defaults=True):
    """What outlasts an agent's process, as a `Saved` entry.

    `cost` is the session's total, as last reported. `asking` is a call that waits for an approval,
    or has one and has not run. `modes` are those that the session last offered, since a reopened
    session may not list them again.
    """

    session: str | None = None
    cost: float = 0
    asking: ToolCall | None = None
    modes: dict[str, str | None] = {}

    @classmethod
    def latest(cls, entries: Sequence[Entry]) -> "Memory":
        saved = next((e for e in reversed(entries) if isinstance(e, Saved)), None)
        return msgspec.json.decode(saved.data, type=cls) if saved else cls()

    def entry(self) -> Saved:
        return Saved(msgspec.json.encode(self).decode())


@attrs.define
class AgentCall:
    """One of the agent's tool calls. `id` is ours, and `stored` is the call once it is recorded."""

    id: str
    state: CallUpdate
    stored: ToolCall | None = None

    @property
    def name(self) -> str:
        return one_line(self.state.name or self.state.kind or "other", 64)

    def arguments(self) -> dict[str, Any]:
        """What the call will do. Some agents give no input, but only a title and the changes."""
        state = self.state
        arguments = dict(state.raw_input) if isinstance(state.raw_input, dict) else {}
        if not arguments:
            paths = [location.path for location in state.locations or ()]
            known = {"title": state.title, "input": state.raw_input, "paths": paths}
            arguments = {key: value for key, value in known.items() if value}
        changes = [
            {"path": part.path, "oldText": part.old_text, "newText": part.new_text}
            for part in state.content or ()
            if part.path
        ]
        return {"changes": changes, **arguments} if changes else arguments

    def output(self) -> str:
        state = self.state
        if texts := [part.content.text for part in state.content or () if part.content]:
            return "\n".join(texts)
        if isinstance(state.raw_output, str | None):
            return state.raw_output or f"[It {state.status}, and the agent gave no output.]"
        return msgspec.json.encode(state.raw_output).decode()


class Recorder:
    """Keeps one attempt's transcript, from the agent's updates."""

    def __init__(self, start: Start, link: Link, resources: ChildResources, memory: Memory) -> None:
        self.memory = memory
        # The calls that have no result yet, by the agent's id for each.
        self.open_calls: dict[str, AgentCall] = {}
        self.calls_ended = 0
        # A line on each of the latest calls that ended, for an agent that forgets them.
        self.recap: deque[str] = deque(maxlen=_RECAPPED_CALLS)
        self.reports_cost = False
        self._link, self._resources = link, resources
        self._limits = resources.config.agent(start.spec.agent_id).subagents
        self._used_ids = {
            c.id for e in start.history if isinstance(e, AssistantTurn) for c in e.calls
        }
        # The agent's ids of the calls that have ended, so that late updates to them are ignored.
        self._ended: set[str] = set()
        self._text_bytes = 0
        self._message_id: str | None = None

    @property
    def has_unstored_calls(self) -> bool:
        return any(call.stored is None for call in self.open_calls.values())

    def add(self, update: dict[str, Any]) -> None:
        match kind := update.get("sessionUpdate"):
            case "agent_message_chunk":
                self._add_text(messages.read(update, messages.TextChunk, kind))
            case "tool_call" | "tool_call_update":
                call = messages.read(update, CallUpdate, kind)
                if kind == "tool_call" or call.tool_call_id not in self._ended:
                    self._add_call_update(call)
            case "usage_update":
                self._add_cost(messages.read(update, messages.UsageUpdate, kind).cost)

    def call_for(self, update: CallUpdate) -> AgentCall:
        """Apply an update to its call, which is opened if it is new."""
        if call := self.open_calls.get(update.tool_call_id):
            changed = {name: value for name, value in asdict(update).items() if value is not None}
            call.state = replace(call.state, **changed)
            return call
        call_id = self._new_id(update.tool_call_id)
        call = self.open_calls[update.tool_call_id] = AgentCall(call_id, update)
        return call

    def call_to_permit(self, update: CallUpdate) -> AgentCall:
        """Like `call_for`, but a second request about a call gets an id, and answer, of its own."""
        call = self.call_for(update)
        if call.id not in self._link.answers:
            return call
        self.end_call(call, "[It went on to ask for another permission.]", is_error=False)
        return self.call_for(call.state)

    def _new_id(self, agents_id: str) -> str:
        """An id that is unique in the session, since the agent may use its own ids again."""
        call_id, serial = one_line(agents_id, 100), len(self._used_ids)
        while not call_id or call_id in self._used_ids:
            serial += 1
            call_id = f"call_{serial}"
        self._used_ids.add(call_id)
        return call_id

    def as_call(self, call: AgentCall) -> ToolCall:
        arguments = msgspec.json.encode(call.arguments()).decode()
        return ToolCall(call.id, call.name, self._hide_secrets(arguments))

    def store_calls(self) -> None:
        """Record the calls that are only announced so far, with the text before them."""
        if new := [call for call in self.open_calls.values() if call.stored is None]:
            for call in new:
                call.stored = self.as_call(call)
            calls = tuple(call.stored for call in new if call.stored)
            self._link.record(AssistantTurn(self.take_text(), calls))

    def end_call(self, call: AgentCall, text: str, is_error: bool) -> None:
        self.store_calls()
        text = head_and_tail(
            self._hide_secrets(text), self._limits.max_tool_result_chars or _RESULT_CHARS
        )
        self._link.record(ToolResult(call.id, call.name, text, is_error))
        del self.open_calls[call.state.tool_call_id]
        self._ended.add(call.state.tool_call_id)
        self.calls_ended += 1
        arguments = one_line(self.as_call(call).arguments, 300)
        self.recap.append(f"- {call.name} {arguments}: {one_line(text, 300)}")

    def abandon_calls(self, why: str) -> None:
        """End the calls that a prompt left open."""
        text = self.take_text()
        self.store_calls()
        if calls := [call.stored for call in self.open_calls.values() if call.stored]:
            self._link.record(*(unfinished(call, why) for call in calls))
        self._link.streamed = [text] if text else []
        self.open_calls.clear()

    def take_text(self) -> str:
        text, self._link.streamed = "".join(self._link.streamed), []
        self._text_bytes, self._message_id = 0, None
        return self._hide_secrets(text)

    def add_usage(self, stopped: Stopped, model: str) -> None:
        usage = stopped.usage.as_usage() if stopped.usage else None
        if stopped.stop_reason == "cancelled" and not (usage and usage.total):
            self._link.record(Note("The tokens of a turn that was cut short are not counted"))
            return
        try:
            self._link.record(checked(Spent(usage, 0.0 if self.reports_cost else None, model)))
        except ValueError as error:
            raise AgentFailed(f"broke the protocol in its usage: {error}") from None

    def _add_call_update(self, update: CallUpdate) -> None:
        call = self.call_for(update)
        if update.status in _FINAL:
            self.end_call(call, call.output(), update.status == "failed")
        elif update.status == "in_progress":
            self.store_calls()

    def _add_text(self, chunk: messages.TextChunk) -> None:
        link, text = self._link, chunk.content.text
        if not text:
            return
        if (
            chunk.message_id != self._message_id
            and link.streamed
            and link.streamed[-1][-1:] != "\n"
        ):
            text = f"\n\n{text}"
        self._message_id = chunk.message_id
        self._text_bytes += len(text.encode())
        if self._text_bytes > (limit := self._limits.max_reply_bytes):
            raise AgentFailed(f"sent a reply of over {limit} bytes (maxReplyBytes)")
        link.streamed.append(text)
        if self._resources.text_is_watched:
            link.send(Delta(link.run_id, link.attempt, text))

    def _add_cost(self, cost: Money | None) -> None:
        if cost is None or cost.currency != "USD" or cost.amount < 0:
            return
        self.reports_cost, before = True, self.memory.cost
        if cost.amount != before:
            self.memory.cost = cost.amount
            # A total that falls has been counted again from zero.
            added = cost.amount - before if cost.amount > before else cost.amount
            self._link.record(Spent(Usage(), added), self.memory.entry())

    def _hide_secrets(self, text: str) -> str:
        return self._resources.config.redact(text, SHORTEST_REAL_SECRET)
