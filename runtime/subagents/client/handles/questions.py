"""The methods for questions, which a requester and the operator both have."""

from subagents.client.backend import Backend
from subagents.client.handles.checks import checked_limit
from subagents.client.queries import ListQuestions
from subagents.client.requests import Settle
from subagents.domain.questions import Question
from subagents.domain.transcript import Verdict
from subagents.errors import InvalidRequest


class QuestionMethods:
    """Lists and settles the questions of one requester or, with None, of all."""

    def __init__(self, backend: Backend, requester: str | None) -> None:
        self._backend = backend
        self._whose_questions = requester

    async def questions(self, *, limit: int = 100) -> list[Question]:
        """The oldest `limit` questions and approvals that are open. Cancelling changes nothing."""
        return await self._backend.query(ListQuestions(self._whose_questions, checked_limit(limit)))

    async def approve(self, question_id: str) -> bool:
        """Let the tool call run that the approval with `question_id` is for.

        Returns True once that is stored, or False if it is no longer open. Raises `InvalidRequest`
        if there is no such approval, and `Forbidden` inside a child. If cancelled, nothing was
        settled.
        """
        return await self._settle(question_id, "approved", "")

    async def deny(self, question_id: str, reason: str = "") -> bool:
        """Refuse the tool call that the approval with `question_id` is for.

        The child is told the `reason`, and works on. It returns and raises as `approve` does. If
        cancelled, nothing was settled.
        """
        return await self._settle(question_id, "denied", reason)

    async def answer(self, question_id: str, text: str) -> bool:
        """Answer a child's question, which has `question_id`, with `text`.

        Returns True once that is stored, or False if it is no longer open. Raises `InvalidRequest`
        if there is no such question (an approval can't be answered), or if the text is empty or too
        long; and `Forbidden` inside a child. If cancelled, nothing was settled.
        """
        return await self._settle(question_id, "answered", text)

    async def _settle(self, question_id: str, verdict: Verdict, text: str) -> bool:
        if not (isinstance(question_id, str) and isinstance(text, str)):
            raise InvalidRequest("a question's id, and what is said about it, must be text")
        request = Settle(self._whose_questions, question_id, verdict, text)
        return await self._backend.call(request)
