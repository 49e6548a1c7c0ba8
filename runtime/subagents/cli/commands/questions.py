"""`subagents questions`, `approve`, `deny` and `answer`."""

from contextlib import suppress
from typing import Annotated

from cyclopts import Parameter

from subagents.cli.client import Client
from subagents.cli.exits import FAILED, OK
from subagents.cli.flags import JsonFlag
from subagents.cli.output.questions import shown
from subagents.cli.output.terminal import json_line, say, tell
from subagents.cli.places import ANYWHERE, PlaceFlags, open_places, tell_how_to_go_on
from subagents.client.queries import ListQuestions
from subagents.client.requests import Settle
from subagents.domain.questions import Question
from subagents.domain.text import one_line
from subagents.domain.transcript import Verdict
from subagents.errors import InvalidRequest, NotFound
from subagents.server.address import MAX_ROWS

QuestionId = Annotated[str, Parameter(help="A question's id, or its start.")]


def questions(
    *,
    limit: Annotated[int, Parameter(help="How many to show, the oldest first.")] = 100,
    where: PlaceFlags = ANYWHERE,
    json: JsonFlag = False,
) -> None:
    if not 1 <= limit < MAX_ROWS:
        raise InvalidRequest(f"--limit is from 1 to {MAX_ROWS - 1}")
    with open_places(where) as places:
        found = [(place, each) for place in places for each in _open_in(place, limit + 1)]
        for place, question in found[:limit]:
            if json:
                say(json_line(question))
            else:
                say(shown(question, place.info(question.run_id)) + "\n")
    if not found or found[limit:]:
        tell(f"subagents: {'there are more; raise --limit' if found else 'no open questions'}")


def approve(id: QuestionId, /, *, where: PlaceFlags = ANYWHERE, json: JsonFlag = False) -> int:
    return _settle(id, "approved", "", where, json)


def deny(
    id: QuestionId,
    reason: Annotated[str, Parameter(help="What the sub-agent is told.")] = "",
    /,
    *,
    where: PlaceFlags = ANYWHERE,
    json: JsonFlag = False,
) -> int:
    return _settle(id, "denied", reason, where, json)


def answer(
    id: QuestionId,
    text: Annotated[str, Parameter(help="The answer.")],
    /,
    *,
    where: PlaceFlags = ANYWHERE,
    json: JsonFlag = False,
) -> int:
    return _settle(id, "answered", text, where, json)


def _open_in(place: Client, limit: int) -> list[Question]:
    return place.query(ListQuestions(None, limit))


def _settle(written: str, verdict: Verdict, text: str, where: PlaceFlags, as_json: bool) -> int:
    with open_places(where) as places:
        for place, question_id in _candidates(places, written.strip().lower()):
            with suppress(NotFound):
                settled = place.call(Settle(None, question_id, verdict, text))
                words = verdict if settled else f"not {verdict}, as it was no longer open"
                report = {"id": question_id, "settled": settled}
                say(json_line(report) if as_json else f"{question_id} {words}")
                if settled:
                    tell_how_to_go_on(place)
                return OK if settled else FAILED
    raise InvalidRequest(
        f'no question matches "{one_line(written, 80)}"; see `subagents questions`'
    )


def _candidates(places: list[Client], start: str) -> list[tuple[Client, str]]:
    """The open question whose id starts so. Failing that, a whole id is tried in each place."""
    found = [(place, each.id) for place in places for each in _open_in(place, MAX_ROWS)]
    matches = [match for match in found if start and match[1].startswith(start)]
    if len(matches) > 1:
        ids = ", ".join(question_id for _, question_id in matches[:10])
        raise InvalidRequest(f'"{start}" is ambiguous; use a whole id: {ids}')
    return matches or [(place, start) for place in places if len(start) == 36]
