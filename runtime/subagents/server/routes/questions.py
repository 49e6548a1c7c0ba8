"""The routes that list and settle questions and approvals."""

import attrs
from msgspec import json
from msgspec.structs import asdict

from subagents.client import queries, requests
from subagents.client.backend import Backend
from subagents.domain.call_display import Field, fields_of
from subagents.domain.questions import Question
from subagents.domain.transcript import Verdict
from subagents.server.routes.filters import Whose, requester_of
from subagents.server.routes.route import Arguments, Reply, Route


class ShownQuestion(Question, frozen=True, kw_only=True):
    """`arguments_text` is exact. A browser that parses JSON rounds numbers, and reorders keys."""

    arguments_text: str
    fields: list[Field]


class _Deny(Arguments, frozen=True):
    reason: str = ""


class _Answer(Arguments, frozen=True):
    text: str


@attrs.frozen
class QuestionRoutes:
    _backend: Backend

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/questions", self.questions, Whose, {"questions": list[ShownQuestion]}),
            Route("POST", "/questions/{id}/approve", self.approve, gives={"settled": bool}),
            Route("POST", "/questions/{id}/deny", self.deny, _Deny, {"settled": bool}),
            Route("POST", "/questions/{id}/answer", self.answer, _Answer, {"settled": bool}),
        ]

    async def questions(self, asked: Whose) -> Reply:
        whose = requester_of(self._backend, asked.session_key)
        questions = await self._backend.query(
            queries.ListQuestions(whose, asked.limit, asked.start)
        )
        return {"questions": shown_questions(questions)}

    async def approve(self, question_id: str) -> Reply:
        return await self._settle(question_id, "approved", "")

    async def deny(self, question_id: str, deny: _Deny) -> Reply:
        return await self._settle(question_id, "denied", deny.reason)

    async def answer(self, question_id: str, answer: _Answer) -> Reply:
        return await self._settle(question_id, "answered", answer.text)

    async def _settle(self, question_id: str, verdict: Verdict, text: str) -> Reply:
        request = requests.Settle(None, question_id, verdict, text)
        return {"settled": await self._backend.call(request)}


def shown_questions(questions: list[Question]) -> list[ShownQuestion]:
    return [
        ShownQuestion(
            **asdict(q),
            arguments_text=json.format(json.encode(q.arguments)).decode(),
            fields=fields_of(q.arguments or {}),
        )
        for q in questions
    ]
