"""An operation, and the transaction that it is applied in."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Generic, TypeVar

from msgspec import Struct

from subagents.domain.conclusion import ArchivePolicy
from subagents.errors import StoreError
from subagents.store.changes import Change
from subagents.store.connection import Connection, Fenced

Result = TypeVar("Result", covariant=True)


class Transaction(Struct, frozen=True, gc=False):
    """What one operation works with. `now` is the commit's wall time.

    It must `report` all that it changes. `follow_ups` are the consequences of an ending, such as
    closing a group. They run after the operation, as a chain of them may be too long for the stack.
    """

    db: Connection
    now: float
    archive: ArchivePolicy
    report: Callable[[Change], None]
    follow_ups: list[Callable[[], object]] = []


class Operation(Struct, Generic[Result], frozen=True):
    """Something that commits whole or not at all. It may be applied more than once to get there.

    While the store can't be written, it fails, unless it `is_retried`: it then records something
    that has happened, and is tried again, in order, until it commits.
    """

    writes: ClassVar[bool] = True
    is_retried: ClassVar[bool] = False

    def apply(self, tx: Transaction) -> Result:
        raise NotImplementedError

    def on_refused(self) -> None:
        """Called in the store's thread if it fails by its own fault, before the next is applied."""


class Applied(Struct, frozen=True):
    """An operation's result, which is a `StoreError` if it failed, and what it changed."""

    result: object
    changes: Sequence[Change] = ()


class Batch(Struct, frozen=True):
    """The operations of one commit."""

    operations: Sequence[Operation[object]]
    now: float
    archive: ArchivePolicy

    @property
    def writes(self) -> bool:
        return any([operation.writes for operation in self.operations])  # noqa: C419 - it is faster

    def apply(self, operation: Operation[object], db: Connection) -> Applied:
        changes: list[Change] = []
        tx = Transaction(db, self.now, self.archive, changes.append)
        result = operation.apply(tx)
        for follow_up in tx.follow_ups:  # which may add more
            follow_up()
        return Applied(result, changes)


def refusal(database: str, error: Exception, cause: str) -> StoreError:
    """The result of an operation that failed by its own fault."""
    return (
        error if isinstance(error, Fenced) else StoreError(f"{database} refused a record: {cause}")
    )
