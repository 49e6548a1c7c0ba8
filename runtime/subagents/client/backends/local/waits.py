"""The requests that wait: for outcomes, a group's members, announces and questions."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import trio

from subagents.client import requests
from subagents.client.backends.local.owner import Owner
from subagents.client.backends.reads import questions_holding_up
from subagents.domain.announce import Announce
from subagents.domain.questions import Question
from subagents.domain.runs import Outcome, RunSpec
from subagents.future import wait_for_count
from subagents.policy.groups import no_longer_kept
from subagents.runloop import open_plain_nursery
from subagents.store.reader import Reader

_MEMBERS_A_PAGE = 200


async def await_outcome(owner: Owner, scope: str | None, wait: requests.AwaitOutcome) -> Outcome:
    ticket = owner.held_ticket(wait.run_id, scope) or await owner.ticket(wait.run_id, scope)
    return await ticket.outcome.wait() or await owner.stored_outcome(wait.run_id)


async def await_ends(owner: Owner, scope: str | None, wait: requests.AwaitEnds) -> set[str]:
    tickets = await owner.tickets(wait.run_ids, scope)
    with trio.move_on_at(_deadline(wait.seconds)):
        await wait_for_count([ticket.outcome for ticket in tickets], min(wait.count, len(tickets)))
    return {ticket.spec.run_id for ticket in tickets if ticket.outcome.done}


async def await_members(
    owner: Owner, scope: str | None, wait: requests.AwaitMembers
) -> requests.EndedMembers:
    def read(reader: Reader) -> tuple[requests.EndedMembers, bool] | None:
        if (own := reader.run(wait.group_id)) is None:
            return None
        page = reader.ended_members(wait.group_id, wait.cursor, _MEMBERS_A_PAGE)
        return requests.EndedMembers(*page), own.outcome is not None

    while True:
        change = owner.services.outcomes.next_change(wait.group_id)
        if (found := await owner.read(read, scope)) is None:
            raise no_longer_kept(wait.group_id)
        page, has_ended = found
        if page.members or has_ended:
            return page
        await change.wait()


async def await_announces(
    owner: Owner, scope: str | None, wait: requests.AwaitAnnounces
) -> list[Announce]:
    deadline, outbox = _deadline(wait.seconds), owner.services.outbox

    def oldest(limit: int, reader: Reader) -> list[Announce]:
        if wait.requester is not None:
            return reader.pending_announces(wait.requester, limit)
        return list(filter(None, map(reader.pending_announce, reader.oldest_pending(limit))))

    while True:
        arrival = outbox.next_arrival(wait.requester)
        held = outbox.held  # a wait may take these, and let go, during the read
        pending = await owner.read(partial(oldest, wait.limit + len(held)), scope)
        held |= outbox.held
        pending = [announce for announce in pending if announce.id not in held]
        if pending or trio.current_time() >= deadline:
            return pending[: wait.limit]
        with trio.move_on_at(deadline):
            await arrival.wait()


async def collect(owner: Owner, scope: str | None, wait: requests.Collect) -> requests.Collected:
    outbox, seconds = owner.services.outbox, wait.seconds
    with ExitStack() as holds:
        holds.enter_context(outbox.holding(tuple(wait.run_ids)))
        tickets = await owner.tickets(wait.run_ids, scope)
        if handover := wait.handover:
            seconds = min(seconds, handover.seconds)
            owner.handovers.setdefault((scope, handover.id), ExitStack()).push(holds.pop_all())
        with trio.move_on_after(seconds) as patience:
            async with open_plain_nursery(first_only=True) as nursery:
                specs = [ticket.spec for ticket in tickets]
                nursery.start_soon(_cancel_when_asked, owner, specs, nursery.cancel_scope)
                futures = [ticket.outcome for ticket in tickets]
                await wait_for_count(futures, min(wait.count, len(tickets)))
                nursery.cancel_scope.cancel()
        asked = await _holding_up(owner, [t.spec for t in tickets if not t.outcome.done])
        ended = [ticket for ticket in tickets if ticket.outcome.done][: wait.limit]
        outcomes = [
            await ticket.outcome.wait() or await owner.stored_outcome(ticket.spec.run_id)
            for ticket in ended
        ]
        for ticket in () if handover else ended:
            outbox.acknowledge_soon(ticket.spec.requester, ticket.spec.run_id)
        for question in asked[: owner.approvals_seen.size]:
            owner.approvals_seen[question.id] = None
        return requests.Collected(outcomes, asked, patience.cancelled_caught)


def end_handover(owner: Owner, scope: str | None, end: requests.EndHandover) -> None:
    if holds := owner.handovers.pop((scope, end.id), None):
        holds.close()


async def _cancel_when_asked(
    owner: Owner, specs: Sequence[RunSpec], scope: trio.CancelScope
) -> None:
    """Cancel `scope` once one of these runs has an open question, or a new approval.

    A model can't settle an approval. If the same one ended every wait, it could never block.
    """
    seen = owner.approvals_seen
    while specs:
        arrival = owner.services.outbox.next_arrival(specs[0].requester)
        asked = await _holding_up(owner, specs)
        if any(q.kind == "question" for q in asked) or any(
            q.id not in seen for q in asked[: seen.size]
        ):
            scope.cancel()
        await arrival.wait()


async def _holding_up(owner: Owner, specs: Sequence[RunSpec]) -> list[Question]:
    return await owner.read(partial(questions_holding_up, specs=specs)) if specs else []


def _deadline(seconds: float | None) -> float:
    return math.inf if seconds is None else trio.current_time() + seconds
