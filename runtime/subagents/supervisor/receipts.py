"""A request applies once, however often it is sent: its effect commits with a receipt."""

from collections.abc import Callable
from typing import TypeVar

from subagents.errors import InvalidRequest, StoreError
from subagents.protocol.requests import Kill
from subagents.store.operations.clients import AddKillReceipt, FindReceipt, WithReceipt
from subagents.store.records import RunRow
from subagents.store.store import Query
from subagents.store.transaction import Operation
from subagents.supervisor.mailbox import SENDING, Asked, Sending
from subagents.supervisor.services import Services

T = TypeVar("T")


def with_receipt(asked: Asked, operation: Operation[T], run_id: str | None = None) -> Operation[T]:
    """The operation, with a receipt if its request came from a client that may send it again."""
    return WithReceipt(operation, _key(asked), run_id) if asked.sending else operation


def note_kill(services: Services, asked: Asked, run_id: str) -> None:
    if asked.sending:
        services.store.submit(AddKillReceipt(_key(asked), run_id))


def answer_repeat(services: Services, asked: Asked, ask_again: Callable[[Asked], None]) -> None:
    """Give the first answer again, or if the request never took effect, treat it as new."""

    def found_receipt(receipt: str | bool | StoreError) -> None:
        if isinstance(receipt, str):
            services.store.submit(Query(lambda reader: reader.run(receipt)), found_run)
        elif receipt:
            asked.answer(receipt)
        else:
            assert asked.sending
            ask_again(Asked(asked.request, asked.reply, Sending(asked.sending.id)))

    def found_run(row: RunRow | StoreError | None) -> None:
        if isinstance(row, RunRow):
            asked.answer(services.outcomes.ticket_for_row(row))
        else:
            asked.answer(row or InvalidRequest("its run was started, but is no longer kept"))

    if isinstance(asked.request, Kill):  # a kill is done again, as its run may not have ended yet
        found_receipt(False)
    else:
        services.store.submit(FindReceipt(_key(asked)), found_receipt)


async def earlier_receipt(services: Services, kind: type, run_id: str = "") -> str | bool:
    """Whether an earlier sending of the request in hand took effect, or the run that it made."""
    if (sending := SENDING.get()) is None or not sending.is_repeat:
        return False
    return await services.store.write(FindReceipt(_key_of(sending, kind, run_id)))


def _key(asked: Asked) -> str:
    """One call of a session tool may make several requests, each about another run."""
    assert asked.sending
    subject = getattr(asked.request, "spec", asked.request)
    run_id = getattr(subject, "run_id", None) or getattr(subject, "group_id", "")
    return _key_of(asked.sending, type(asked.request), run_id)


def _key_of(sending: Sending, kind: type, run_id: str = "") -> str:
    return f"{sending.id} {kind.__name__} {run_id}"
