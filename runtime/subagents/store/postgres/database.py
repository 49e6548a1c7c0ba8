"""PostgreSQL as a `Database`: a batch of operations as one transaction, applied exactly once."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from msgspec.structs import replace

from subagents.errors import describe
from subagents.store.connection import Row
from subagents.store.postgres.address import Address
from subagents.store.postgres.connection import PostgresConnection, QueuedRows
from subagents.store.postgres.lease import Lease, once_ready
from subagents.store.postgres.wire import Failed, Wire
from subagents.store.store import Unavailable
from subagents.store.transaction import Applied, Batch, Operation, refusal

_RETRY_SECONDS = 0.05
_LONGEST_SILENCE_SECONDS = 120
_CLOSING_SILENCE_SECONDS = 2
_PASSES_WITH_GUESSES = 3
# A takeover is rarely a run's fault. But one that does kill its host mustn't kill every standby.
_FIRST_ATTEMPT_BLAMED_FOR_A_TAKEOVER = 6


class PostgresDatabase:
    """A namespace whose lease is being kept. An outage shorter than that only delays a commit."""

    blocks = True
    statements_done = None

    def __init__(self, lease: Lease) -> None:
        self._lease, self._breaks = lease, lease.breaks
        self._wire = Wire(lease.address, self._gives_up)
        self._is_in_doubt = False
        self.connection = PostgresConnection(lease.address, self._wire, lease.seconds)
        if lease.has_waited:
            self.connection.first_blamed_attempt = _FIRST_ATTEMPT_BLAMED_FOR_A_TAKEOVER

    def commit(self, batch: Batch) -> list[Applied]:
        lease, deadline = self._lease, time.monotonic() + self._lease.seconds
        problem = None
        while lease.is_held and not (self._is_in_doubt or (problem and self._is_out_of_time)):
            self._breaks = lease.breaks
            try:
                results = self._transaction(batch)
                self.end_transaction()
                return results
            except Failed as error:
                self.connection.close()
                problem = str(error)
                if not error.is_passing or time.monotonic() > deadline:
                    break
                time.sleep(_RETRY_SECONDS)
        reason = lease.loss or f"{lease.address.name} can't be used: {problem or lease.trouble}"
        if self._is_in_doubt:
            reason += "; a commit got no answer, so it may or may not have been stored"
        failure, operations = Applied(Unavailable(reason)), batch.operations
        queries = [operation for operation in operations if not operation.writes]
        if 0 < len(queries) < len(operations):
            answers = iter(self.commit(replace(batch, operations=queries)))
            return [failure if operation.writes else next(answers) for operation in operations]
        return [failure] * len(operations)

    def end_transaction(self) -> None:
        """Commit, unless another has taken over. Raises `Failed` if that isn't known to be done."""
        connection, lease = self.connection, self._lease
        connection.flush()
        if not connection.has_written:
            self._wire.exchange(b"COMMIT")
            return
        try:
            self._wire.exchange(lease.fence() + b"; COMMIT")
        except Failed as error:
            connection.close()
            if not self._has_committed():
                # A wrong batch number has now been put right, so the commit may be tried again.
                raise (Failed(str(error)) if error.is_operations_fault else error) from None
        else:
            lease.batch += 1

    def _has_committed(self) -> bool:
        """Ask the server until it answers, since a guess could lose a run or repeat it."""
        lease = self._lease
        while lease.loss is None:
            self._breaks = lease.breaks
            try:
                applied = lease.has_committed(self._wire)
            except Failed:
                if self._is_out_of_time:
                    break
                time.sleep(_RETRY_SECONDS)
            else:
                if lease.loss is None:
                    return applied
        self._is_in_doubt = True
        return False

    def _transaction(self, batch: Batch) -> list[Applied]:
        """Apply the operations with guesses, then again without those that were wrong.

        Savepoints cost a round trip each, so they are used only once an operation has failed.
        """
        connection, careful = self.connection, set[int]()
        for _ in range(_PASSES_WITH_GUESSES):
            connection.begin()
            guesses: dict[int, list[tuple[QueuedRows, Row | None]]] = {}
            results = []
            try:
                for index, operation in enumerate(batch.operations):
                    connection.guesses = None if index in careful else guesses.setdefault(index, [])
                    results.append(batch.apply(operation, connection))
                connection.flush()
            except Exception as error:
                _raise_unless_operations_fault(error)
                connection.roll_back()
                break
            wrong = {
                index
                for index, made in guesses.items()
                if any(rows.fetchone() != guess for rows, guess in made)
            }
            if not wrong:
                return results
            careful |= wrong
            connection.roll_back()
        connection.guesses = None
        connection.begin()
        return [self._do_alone(operation, batch) for operation in batch.operations]

    def _do_alone(self, operation: Operation[object], batch: Batch) -> Applied:
        connection = self.connection
        connection.queue(b"SAVEPOINT job")
        connection.flush()
        try:
            result = batch.apply(operation, connection)
            connection.flush()
        except Exception as error:
            _raise_unless_operations_fault(error)
            connection.roll_back(b"job")
            operation.on_refused()
            reason = str(error) if isinstance(error, Failed) else describe(error)
            result = Applied(refusal(connection.name, error, reason))
        connection.queue(b"RELEASE job")
        return result

    def _gives_up(self, silence: float) -> bool:
        """A failed renewal shows that the link is broken, long before TCP would."""
        lease = self._lease
        is_broken = lease.breaks != self._breaks or lease.loss is not None
        return is_broken or self._is_out_of_time or silence > _LONGEST_SILENCE_SECONDS

    @property
    def _is_out_of_time(self) -> bool:
        if (closing_since := self._lease.closing_since) is None:
            return False
        silence = time.monotonic() - max(closing_since, self._wire.answered_at)
        return silence > _CLOSING_SILENCE_SECONDS


def _raise_unless_operations_fault(error: Exception) -> None:
    if isinstance(error, Failed) and not error.is_operations_fault:
        raise error


@contextmanager
def open_database(lease: Lease) -> Iterator[PostgresDatabase]:
    """Keep a lease that has been taken, and migrate its namespace. Raises `StoreError`."""
    with lease.kept():
        database = PostgresDatabase(lease)
        with closing(database.connection):
            yield database


@contextmanager
def open_for_command(
    address: Address, lease_seconds: float, may_create: bool
) -> Iterator[PostgresDatabase]:
    """Take the lease for as long as a command needs it. It blocks, and raises `StoreError`."""
    with closing(Lease(address, lease_seconds)) as lease:
        once_ready(lambda: lease.take(may_create))
        with open_database(lease) as database:
            yield database
