"""The tools that a model is offered: repaired, and without those that its server has refused.

Servers differ in how many tools they take and in what a schema may hold, and these limits change.
So they are learned from the refusal, which costs a process one request.
"""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import attrs

from subagents.bounded_cache import BoundedCache
from subagents.domain.schemas import ToolSchema
from subagents.domain.text import one_line
from subagents.models.protocol import ModelRequest
from subagents.models.wire.schema_repair import Repaired, repaired
from subagents.policy.tool_names import ASK_PARENT, BUILTIN_TOOLS, MCP_SEPARATOR, SESSION_TOOLS

Tools = tuple[ToolSchema, ...]

_OUR_TOOLS = frozenset({*BUILTIN_TOOLS, *SESSION_TOOLS, ASK_PARENT})
_USUAL_LIMIT = 128
_TOO_MANY = re.compile(
    r"\btools\W*(?:array too long.*?maximum length|maximum number of items is) (\d{1,5})"
    r"|tools have been provided but (?:the )?maximum is (\d{1,5})"
    r"|at most (\d{1,5}) (?:function declarations|tools|functions)"
    r"|maximum of (\d{1,5}) (?:tools|functions)"
    r"|too many (?:tools|functions)|\btools\W*array too long",
    re.IGNORECASE,
)
_BLAMES_NAME = re.compile(r"schema for (?:function|tool) ['\"`]?([\w-]+)", re.IGNORECASE)
_BLAMES_INDEX = re.compile(
    r"(?:function_declarations|\btools)[.\[](\d{1,5})\]?\.(?:custom\.|function\.)?"
    r"(?:input_schema|parameters|name|description)"
)


@attrs.define
class _Refusals:
    tools: list[ToolSchema] = attrs.Factory(list)
    limit: int | None = None


class Offer(NamedTuple):
    """`real_names` undoes the renaming of arguments, by tool. `notes` say what was left out."""

    tools: Tools = ()
    real_names: Mapping[str, Mapping[str, str]] = {}
    notes: tuple[str, ...] = ()


class ToolOffers:
    """Remembers the repairs, and each model's refusals, for all the children of a process."""

    def __init__(self) -> None:
        self._by_model = BoundedCache[str, _Refusals]()
        # A schema can't be hashed, so the key is its id. Keeping the schema stops that id's reuse.
        self._repairs = BoundedCache[int, tuple[ToolSchema, Repaired]](8192)
        # Runs share their tuples of tools, which are held here for the same reason.
        self._offers = BoundedCache[tuple[str, int], tuple[Tools, Offer]]()

    def offer(self, model: str, tools: Tools) -> Offer:
        if (known := self._offers.get((model, id(tools)))) is None:
            known = self._offers[model, id(tools)] = tools, self._new_offer(model, tools)
        return known[1]

    def _new_offer(self, model: str, tools: Tools) -> Offer:
        repairs = [self._repaired(tool) for tool in tools]
        real_names = {each.schema.name: each.real_names for each in repairs if each.real_names}
        tools, notes = self._accepted(model, tuple([each.schema for each in repairs]))
        return Offer(tools, real_names, tuple(notes))

    def learn_from_refusal(self, request: ModelRequest, error: str) -> bool:
        """Whether the error blames the request's tools, so that it is worth sending with fewer."""
        refusals = self._by_model.get(request.model) or _Refusals()
        if too_many := _TOO_MANY.search(error):
            limit = int(next(filter(None, too_many.groups()), _USUAL_LIMIT))
            if not 0 < limit < len(request.tools):
                return False
            refusals.limit = limit
        else:
            # A run must not go on without one of ours. The fault is then the server's.
            if (tool := _blamed(request.tools, error)) is None or tool.name in _OUR_TOOLS:
                return False
            if tool not in refusals.tools:
                refusals.tools.append(tool)
        self._by_model[request.model] = refusals
        self._offers.clear()
        return True

    def _repaired(self, tool: ToolSchema) -> Repaired:
        if (known := self._repairs.get(id(tool))) is None:
            known = self._repairs[id(tool)] = tool, repaired(tool)
        return known[1]

    def _accepted(self, model: str, tools: Tools) -> tuple[Tools, list[str]]:
        """The tools to send to this model, and notes about those that are left out."""
        if (refusals := self._by_model.get(model)) is None:
            return tools, []
        notes = []
        if refused := [tool for tool in tools if tool in refusals.tools]:
            tools = tuple(tool for tool in tools if tool not in refused)
            notes.append(f"{model} refuses these tools' schemas, so it lacked: {_names(refused)}")
        if refusals.limit and (extra := _by_priority(tools)[refusals.limit :]):
            names = {tool.name for tool in extra}
            tools = tuple(tool for tool in tools if tool.name not in names)
            notes.append(
                f"{model} takes at most {refusals.limit} tools, so it lacked {len(extra)} (choose "
                f"with a server's toolFilter, or tools.deny): {_names(extra)}"
            )
        return tools, notes


def _blamed(tools: Tools, error: str) -> ToolSchema | None:
    if named := _BLAMES_NAME.search(error):
        return next((tool for tool in tools if tool.name == named[1]), None)
    index = _BLAMES_INDEX.search(error)
    return tools[int(index[1])] if index and int(index[1]) < len(tools) else None


def _by_priority(tools: Tools) -> list[ToolSchema]:
    """Ours, the host's, then the servers' in turns, so that a large one crowds out no other."""
    counts = Counter[str]()

    def rank(tool: ToolSchema) -> int:
        server, separator, _ = tool.name.partition(MCP_SEPARATOR)
        if not separator:
            return -1 if tool.name in _OUR_TOOLS else 0
        counts[server] += 1
        return counts[server]

    return sorted(tools, key=rank)


def _names(tools: list[ToolSchema]) -> str:
    return one_line(", ".join(tool.name for tool in tools), 200)
