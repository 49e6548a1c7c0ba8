"""Where the host's announces go, and where its questions are settled."""

import random
import uuid
from functools import partial

from benchmarks.crash import records
from benchmarks.crash.records import report, report_end
from benchmarks.crash.reloads import Settings
from benchmarks.crash.tenants import call_of
from benchmarks.crash.tools import pause
from subagents import Announce, Question, Supervisor


class Sink:
    """Settles each question and reports each result, except in the share of calls that fail."""

    def __init__(self, settings: Settings, failure_rate: float) -> None:
        self.supervisor: Supervisor | None = None
        self._settings, self._failure_rate = settings, failure_rate

    async def __call__(self, announce: Announce) -> None:
        if self.supervisor is None or random.random() < self._failure_rate:
            raise ConnectionError("the chat service is down")
        report(records.Attributed("an announce", announce.label, announce.tenant))
        if question := announce.question:
            await (self._allow_export if question.tool == "export" else self._settle)(question)
            return
        await pause()
        if announce.kind == "group":
            report(records.GroupAnnounced(announce.label, announce.id, announce.text))
            return
        report(records.Announced(announce.label, announce.id, announce.requester, announce.route))
        report_end(announce)
        await pause()

    async def _allow_export(self, question: Question) -> None:
        """An approval doesn't outrank a restriction that came while the call waited."""
        await pause(0.05)
        before = self._settings.barred
        if await self.supervisor.approve(question.id) and self._settings.barred is before:
            self._settings.bar(call_of(question))

    async def _settle(self, question: Question) -> None:
        """A call always gets the same kind of verdict, so a denied one can never rightly run."""
        what = call_of(question)
        report(records.Questioned(what, question.id))
        await pause(0.05)
        if question.kind == "question":
            verdict = f"<answer {uuid.uuid4()}>"
            decide = partial(self.supervisor.answer, question.id, verdict)
        else:
            verdict = "approve" if random.Random(what).random() < 0.7 else "deny"
            decide = partial(getattr(self.supervisor, verdict), question.id)
        report(records.Deciding(what, verdict))
        if await decide():
            report(records.Settled(what, verdict))
