"""Making a run's model requests again from its transcript, with the code that first made them."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import replace

from subagents.client.queries import StoredRequests
from subagents.domain.context import Context
from subagents.domain.runs import Kind
from subagents.domain.schemas import ToolSchema
from subagents.domain.transcript import AssistantTurn, Requested, Summary
from subagents.errors import InvalidRequest, StoreError
from subagents.models.protocol import ModelRequest


def rebuilt(stored: StoredRequests, start: int = 0) -> Iterator[ModelRequest]:
    """The run's requests in order, from the one whose index is `start`."""
    spec, entries = stored.spec, stored.entries

    @cache
    def part(digest: int, kind: Any) -> Any:
        try:
            return msgspec.json.decode(stored.parts[digest], type=kind)
        except (KeyError, TypeError, ValueError):
            raise StoreError(f"a stored request of run {spec.run_id} is corrupt") from None

    for request, since, end in list(_requests_with_bounds(stored))[start:]:
        settings, system, tools = request.parts
        messages = Context("", (), entries[since:end]).messages[: request.kept]
        yield replace(
            part(settings, ModelRequest),
            system=part(system, str),
            messages=(*messages, *request.added),
            tools=part(tools, tuple[ToolSchema, ...]),
            session_key=spec.session_key,
            tenant=spec.tenant,
        )


def turns_asked_for(stored: StoredRequests) -> list[int]:
    """For each request, the turn of the session that was next, counted from 1."""
    replies = [at for at, entry in enumerate(stored.entries) if isinstance(entry, AssistantTurn)]
    return [bisect_left(replies, end) + 1 for _, _, end in _requests_with_bounds(stored)]


def _requests_with_bounds(stored: StoredRequests) -> Iterator[tuple[Requested, int, int]]:
    """Each request, with where the entries of its context begin and end."""
    if (kind := stored.spec.kind) not in (Kind.AGENT, Kind.LEAD):
        whose = "a group's members make its" if kind is Kind.GROUP else "it makes its own"
        raise InvalidRequest(f"no requests are kept for that run, as {whose} model calls")
    latest, is_answered, since = None, False, 0
    for index, entry in enumerate(stored.entries):
        if isinstance(entry, Summary):
            since = index
        elif isinstance(entry, Requested) and index >= stored.first:
            latest, is_answered = entry, False
            yield entry, since, index
        elif isinstance(entry, AssistantTurn):
            if latest and is_answered:
                yield latest, since, index
            is_answered = True
