"""Storing and settling questions. A settled one keeps its id, so a late answer is told so."""

from collections.abc import Sequence
from typing import ClassVar

from msgspec.json import encode

from subagents.domain.announce import announce_question
from subagents.domain.lifecycle import FOR_ANSWER
from subagents.domain.questions import Question
from subagents.domain.text import one_line
from subagents.domain.transcript import Answer, Verdict
from subagents.errors import InvalidRequest
from subagents.store.changes import AnswerStored, DeadlineSet, Withdrawn
from subagents.store.operations import moves, outbox, steps
from subagents.store.records import RunRow
from subagents.store.rows import run_numbered
from subagents.store.transaction import Operation, Transaction

_CHUNK = 200
_KIND_OF = {"approved": "approval", "denied": "approval", "answered": "question"}
_WHAT_IT_NEEDS = {
    "approval": "an approval, which a person or the host must approve or deny",
    "question": "a question, which needs an answer",
}
_OF_RUN = "session = ? AND run = ? AND expires_at IS NOT NULL"


class AddQuestion(Operation[None], frozen=True):
    """Store a question with its announce, unless its call already has one."""

    is_retried: ClassVar[bool] = True
    row: RunRow
    call_id: str
    question: Question

    def apply(self, tx: Transaction) -> None:
        row, question, due_at = self.row, self.question, self.question.expires_at
        moves.check_is_running(tx, row)
        place = (row.session, row.number, self.call_id, row.spec.requester)
        if tx.db.execute(
            "INSERT INTO questions VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            (question.id, *place, question.kind, due_at, encode(question)),
        ).rowcount:
            outbox.insert(tx, announce_question(row.spec, question))
            tx.db.execute(
                "UPDATE runs SET due_at = :due WHERE number = :number "
                "AND (due_at IS NULL OR due_at > :due)",
                {"due": due_at, "number": row.number},
            )
            tx.report(DeadlineSet(due_at))


class WithdrawQuestion(Operation[None], frozen=True):
    """Close the question of a call that has its result."""

    is_retried: ClassVar[bool] = True
    row: RunRow
    call_id: str

    def apply(self, tx: Transaction) -> None:
        _close(tx, f"{_OF_RUN} AND call_id = ?", (self.row.session, self.row.number, self.call_id))


class SettleQuestion(Operation[bool | InvalidRequest], frozen=True):
    """Add an answer to its run's transcript, and wake the run. Gives False if it is too late.

    With a `requester`, the questions of other requesters are treated as unknown.
    """

    requester: str | None
    question_id: str
    verdict: Verdict
    text: str

    def apply(self, tx: Transaction) -> bool | InvalidRequest:
        query = "SELECT number, requester, kind, expires_at FROM questions WHERE id = ?"
        found = tx.db.execute(query, (self.question_id,)).fetchone()
        shown = one_line(self.question_id, 80)
        if found is None or self.requester not in (None, found[1]):
            return InvalidRequest(f'there is no question "{shown}"')
        number, _, kind, expires_at = found
        if kind != _KIND_OF[self.verdict]:
            return InvalidRequest(f'"{shown}" is {_WHAT_IT_NEEDS[kind]}')
        if expires_at is None or expires_at <= tx.now:
            return False
        _answer(tx, number, self.verdict, self.text)
        return True


class DenyQuestions(Operation[None], frozen=True):
    """Deny some of the open questions, for this reason."""

    text: str

    def apply(self, tx: Transaction) -> None:
        query = (
            "SELECT number FROM questions WHERE expires_at IS NOT NULL ORDER BY expires_at LIMIT ?"
        )
        for (number,) in tx.db.execute(query, (_CHUNK,)).fetchall():
            _answer(tx, number, "denied", self.text)


def are_open(tx: Transaction, row: RunRow, call_ids: Sequence[str]) -> bool:
    found = tx.db.execute(
        f"SELECT call_id FROM questions WHERE {_OF_RUN}", (row.session, row.number)
    )
    return {call_id for (call_id,) in found} >= set(call_ids)


def expire(tx: Transaction, session: int, run: int, due: float) -> None:
    query = f"SELECT number FROM questions WHERE {_OF_RUN} AND expires_at <= ? ORDER BY number"
    for (number,) in tx.db.execute(query, (session, run, due)).fetchall():
        _answer(tx, number, "expired", "")


def close_all(tx: Transaction, row: RunRow) -> bool:
    """Gives whether the run had any open."""
    return _close(tx, _OF_RUN, (row.session, row.number))


def free_call_ids(tx: Transaction, row: RunRow, prefix: str = "") -> None:
    """Let the run's calls ask again. The old questions stay, so a late answer is told it is late.

    A retried run, a resumed function and a verifier's command all use their earlier call ids again.
    Only the ids that begin with `prefix` are freed.
    """
    update = "UPDATE questions SET call_id = id WHERE session = ? AND run = ? AND call_id LIKE ?"
    tx.db.execute(update, (row.session, row.number, f"{prefix}%"))


def wake(tx: Transaction, row: RunRow) -> None:
    if row.state == FOR_ANSWER:
        moves.enqueue(tx, row)


def _answer(tx: Transaction, number: int, verdict: Verdict, text: str) -> None:
    query = "SELECT run, call_id FROM questions WHERE number = ?"
    run, call_id = tx.db.execute(query, (number,)).fetchone()
    row, answer = run_numbered(tx.db, run), Answer(call_id, verdict, text)
    _close(tx, "number = ?", (number,))
    steps.insert(tx, row, (answer,))
    wake(tx, row)
    tx.report(AnswerStored(row.spec.run_id, answer))


def _close(tx: Transaction, where: str, values: tuple[object, ...]) -> bool:
    """Close the open questions that match, and withdraw their announces."""
    db = tx.db
    if closed := db.execute(f"SELECT id FROM questions WHERE {where}", values).fetchall():
        db.executemany(
            "UPDATE questions SET expires_at = NULL, question = NULL WHERE id = ?", closed
        )
        db.executemany("DELETE FROM outbox WHERE id = ?", closed)
        tx.report(Withdrawn(tuple(row[0] for row in closed)))
    return bool(closed)
