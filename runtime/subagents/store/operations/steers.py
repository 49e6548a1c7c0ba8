"""Storing a steer, which stays a row until the step that holds it commits."""

from msgspec.json import encode

from subagents.domain.lifecycle import CLOSING
from subagents.domain.verification import CHECK_ID
from subagents.domain.views import StoredSteer
from subagents.errors import Forbidden
from subagents.store.changes import SteerStored
from subagents.store.operations import questions
from subagents.store.rows import unfinished_with_id
from subagents.store.transaction import Operation, Transaction


class AddSteer(Operation[bool | Forbidden], frozen=True):
    """Gives False if the run's ending is stored. One that interrupts withdraws its questions."""

    run_id: str
    number: int
    steer: StoredSteer
    most_unread: int

    def apply(self, tx: Transaction) -> bool | Forbidden:
        db, steer = tx.db, self.steer
        if (row := unfinished_with_id(db, self.run_id)) is None or row.state == CLOSING:
            return False
        unread = db.scalar("SELECT count(*) FROM steers WHERE run = ?", (row.number,))
        if unread >= self.most_unread:
            problem = f"{unread} steers are still waiting to be applied, which is the limit"
            return Forbidden(f"{problem} (subagents.maxPendingSteers)")
        values = (self.number, row.number, encode(steer.text), steer.interrupt)
        db.execute("INSERT INTO steers VALUES (?, ?, ?, ?)", values)
        tx.report(SteerStored(self.run_id, self.number, steer))
        if steer.interrupt and (row.spec.is_function or row.spec.verify):
            questions.free_call_ids(tx, row, "" if row.spec.is_function else CHECK_ID)
        if steer.interrupt and questions.close_all(tx, row):
            questions.wake(tx, row)
        return True
