"""The answers to queries, from a store. The local and the offline backend share them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

from subagents.client import queries
from subagents.client.backend import Query, not_found
from subagents.client.queries import GroupRecord, RunRecord
from subagents.client.targets import SHOWN_MATCHES, Finder, is_whole_id
from subagents.domain.announce import Announce, announce_of
from subagents.domain.groups import GroupInfo
from subagents.domain.history import repair
from subagents.domain.lifecycle import CLOSING, FOR_MODEL, RUNNING
from subagents.domain.questions import Question
from subagents.domain.results_table import ResultsPage
from subagents.domain.runs import GROUP_RUNTIME, RunSpec
from subagents.domain.text import storable
from subagents.domain.transcript import Message
from subagents.domain.views import NO_LIMIT, DailyUsage, StoredStep, TenantUsage, WaitEnding
from subagents.store.reader import Reader
from subagents.store.records import RunRow, day_of

T = TypeVar("T")

_FEW_RUNS = 8
_RESULTS_A_PAGE = 100
# A group may have a million members, and a few tell which models it needs.
_MOST_LEFT_MEMBERS = 100


class Reading:
    """One query's look at the store. `unfinished` gathers what a supervisor could say more of."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.unfinished: list[tuple[RunRecord, RunRow]] = []

    def answer(self, query: Query[T]) -> T:
        return cast("T", ANSWERS[type(query)](self, query))

    def row(self, run_id: str) -> RunRow:
        if (row := self.reader.run(storable(run_id))) is None:
            raise not_found("run", run_id)
        return row

    def group_row(self, group_id: str) -> RunRow:
        row = self.reader.run(storable(group_id))
        if row is None or row.spec.runtime != GROUP_RUNTIME:
            raise not_found("group", group_id)
        return row

    def record(self, row: RunRow) -> RunRecord:
        has_ended = row.outcome is not None
        record = RunRecord(
            row.spec, row.info(), row.number, has_ended, row.archived, row.erased, row.started_at
        )
        record.is_paused = bool(row.paused)
        if row.outcome is not None:
            record.idle = row.outcome.idle
        else:
            record.idle = row.progress.idle if row.progress else 0
            self.unfinished.append((record, row))
        return record

    def records(self, rows: Iterable[RunRow]) -> list[RunRecord]:
        return list(map(self.record, rows))


Answer = Callable[[Reading, Any], T]
ANSWERS: dict[type, Answer[Any]] = {}


def _answers(kind: type[Query[T]]) -> Callable[[Answer[T]], Answer[T]]:
    return lambda function: ANSWERS.setdefault(kind, function)


@_answers(queries.GetRun)
def _run(reading: Reading, query: queries.GetRun) -> RunRecord:
    return reading.record(reading.row(query.run_id))


@_answers(queries.ListRuns)
def _runs(reading: Reading, query: queries.ListRuns) -> list[RunRecord]:
    rows = reading.reader.list_runs(
        query.requester,
        limit=query.limit,
        ended_since=query.ended_since,
        include_archived=query.archived,
    )
    return reading.records(rows)


@_answers(queries.SearchRuns)
def _search(reading: Reading, query: queries.SearchRuns) -> list[RunRecord]:
    return reading.records(reading.reader.search_runs(query.search, query.limit))


@_answers(queries.MatchTarget)
def _matches(reading: Reading, query: queries.MatchTarget) -> list[RunSpec]:
    reader, requester = reading.reader, query.requester

    def with_id_prefix(prefix: str) -> list[RunRow]:
        if is_whole_id(prefix):  # which may name another requester's run
            return _existing(reader.run(prefix))
        return reader.runs_with_prefix(requester, prefix, SHOWN_MATCHES)

    def numbered(place: int) -> list[RunRow]:
        return _existing(*map(reader.run, (query.listing or [])[place - 1 : place]))

    finder = Finder(
        with_id_prefix=with_id_prefix,
        with_label=lambda label: reader.runs_with_label(requester, label, SHOWN_MATCHES),
        newest=lambda: _existing(reader.newest_run(requester)),
        of_session=lambda key: _existing(reader.latest_run(key)),
        numbered=numbered,
    )
    return [row.spec for row in finder.matches(query.target)]


def _existing(*rows: RunRow | None) -> list[RunRow]:
    return [row for row in rows if row]


@_answers(queries.ListUnfinished)
def _unfinished(reading: Reading, query: queries.ListUnfinished) -> list[RunSpec]:
    return [row.spec for row in reading.reader.unfinished_spawns(query.requester)]


@_answers(queries.ListUnheard)
def _unheard(reading: Reading, query: queries.ListUnheard) -> queries.Unheard:
    unfinished = reading.reader.unfinished_spawns(query.requester)
    rows = reading.reader.unannounced_runs(query.requester, query.limit) + unfinished
    return queries.Unheard(list(dict.fromkeys(row.spec.run_id for row in rows)))


@_answers(queries.GetActivity)
def _activity(reading: Reading, query: queries.GetActivity) -> queries.Activity:
    reader, requester = reading.reader, query.requester
    questions = reader.open_questions(requester, limit=NO_LIMIT)
    if not (questions or reader.paused_runs(requester, limit=1)):
        return queries.Activity(not reader.unfinished_runs(requester, limit=1), False, [])
    rows = reader.unfinished_runs(requester, limit=NO_LIMIT)
    busy = {row.spec.run_id for row in rows if row.state in (RUNNING, CLOSING, FOR_MODEL)}
    return queries.Activity(False, busy <= {question.run_id for question in questions}, questions)


@_answers(queries.GetStanding)
def _standing(reading: Reading, query: queries.GetStanding) -> queries.Standing:
    reader = reading.reader
    found = _existing(
        *(reader.run(storable(run_id)) for run_id in query.run_ids),
        *map(reader.run_numbered, query.numbers),
    )
    own = {row.number: row for row in found if row.spec.requester == query.requester}
    rows = [own[number] for number in sorted(own)]
    unfinished = [row.spec for row in rows if row.outcome is None]
    return queries.Standing(reading.records(rows), questions_holding_up(reader, unfinished))


@_answers(queries.GetWaitEnding)
def _wait_ending(reading: Reading, query: queries.GetWaitEnding) -> WaitEnding | None:
    return reading.reader.wait_ending(query.requester, storable(query.wait_id))


@_answers(queries.GetStory)
def _story(reading: Reading, query: queries.GetStory) -> queries.Story:
    reader, row = reading.reader, reading.row(query.run_id)
    return queries.Story(
        reading.record(row),
        reader.outcome(query.run_id),
        reader.unread_steers(row.number),
        reader.open_questions(run_id=query.run_id, limit=NO_LIMIT),
    )


@_answers(queries.GetAnnounces)
def _announces(reading: Reading, query: queries.GetAnnounces) -> dict[str, Announce]:
    reader = reading.reader
    return {
        run_id: announce_of(row.spec, outcome)
        for run_id in query.run_ids
        if (row := reader.run(run_id)) and (outcome := reader.outcome(run_id))
    }


@_answers(queries.ListSteps)
def _steps(reading: Reading, query: queries.ListSteps) -> list[StoredStep]:
    row = reading.row(query.run_id)
    last_run = None if query.with_later_runs else row.number
    return reading.reader.steps_after(row.session, query.after, query.limit, last_run)


@_answers(queries.GetHistory)
def _history(reading: Reading, query: queries.GetHistory) -> list[Message]:
    if (row := reading.reader.latest_run(query.session_key)) is None:
        raise not_found("sub-agent session", query.session_key)
    return repair(reading.reader.history(row.session), leave_open=row.outcome is None)


@_answers(queries.GetRequests)
def _requests(reading: Reading, query: queries.GetRequests) -> queries.StoredRequests:
    reader, row = reading.reader, reading.row(query.run_id)
    entries, first = reader.history_of_run(row)
    return queries.StoredRequests(row.spec, entries, first, reader.request_parts(row.session))


@_answers(queries.ListHeld)
def _held(reading: Reading, query: queries.ListHeld) -> list[RunRecord]:
    reader = reading.reader
    return reading.records(
        reader.paused_runs(limit=query.limit) + _existing(reader.next_to_start())
    )


@_answers(queries.ListPausedScopes)
def _paused_scopes(reading: Reading, _: queries.ListPausedScopes) -> list[str]:
    return reading.reader.paused_scopes()


@_answers(queries.ListNewestMessages)
def _newest_messages(reading: Reading, query: queries.ListNewestMessages) -> list[Message]:
    session = reading.row(query.run_id).session
    return reading.reader.newest_messages(session, query.limit, query.with_tools)


@_answers(queries.ListQuestions)
def _questions(reading: Reading, query: queries.ListQuestions) -> list[Question]:
    return reading.reader.open_questions(query.requester, limit=query.limit, start=query.start)


@_answers(queries.ListRunsQuestions)
def _questions_of_run(reading: Reading, query: queries.ListRunsQuestions) -> list[Question]:
    return questions_among(reading.reader, [reading.row(query.run_id).spec])


def questions_holding_up(reader: Reader, specs: Sequence[RunSpec]) -> list[Question]:
    """The open questions of these runs, and of all that they still come after."""
    found, seen = list(specs), {spec.run_id for spec in specs}
    for spec in found:  # which grows meanwhile
        for run_id in spec.after:
            if run_id not in seen and (row := reader.run(run_id)) and row.outcome is None:
                found.append(row.spec)
            seen.add(run_id)
    return questions_among(reader, found)


def questions_among(reader: Reader, specs: Sequence[RunSpec]) -> list[Question]:
    """The open questions of these runs, which have one requester, and of their groups' members."""
    ids = {spec.run_id for spec in specs}
    has_group = any(spec.runtime == GROUP_RUNTIME for spec in specs)

    def is_members(question: Question) -> bool:
        row = reader.run(question.run_id) if has_group else None
        return row is not None and row.spec.group in ids

    if has_group or len(specs) > _FEW_RUNS:
        everyones = reader.open_questions(specs[0].requester, limit=NO_LIMIT)
        return [q for q in everyones if q.run_id in ids or is_members(q)]
    each = (reader.open_questions(run_id=spec.run_id, limit=NO_LIMIT) for spec in specs)
    return [question for questions in each for question in questions]


@_answers(queries.GetGroup)
def _group(reading: Reading, query: queries.GetGroup) -> GroupRecord:
    return _group_record(reading.reader, reading.group_row(query.group_id))


@_answers(queries.ListGroups)
def _groups(reading: Reading, query: queries.ListGroups) -> list[GroupRecord]:
    rows = reading.reader.list_groups(query.requester, limit=query.limit, start=query.start)
    return [_group_record(reading.reader, row) for row in rows]


def _group_record(reader: Reader, row: RunRow) -> GroupRecord:
    info, terms = reader.group_facts(row)
    return GroupRecord(info, row.spec.summary, terms, row.info().detail, bool(row.paused))


@_answers(queries.ListRecentGroups)
def _recent_groups(reading: Reading, query: queries.ListRecentGroups) -> list[GroupInfo]:
    reader, since = reading.reader, query.ended_since
    unfinished = reader.unfinished_spawns(query.requester)
    live = [row for row in unfinished if row.spec.runtime == GROUP_RUNTIME][: query.limit]
    ended = [
        row
        for row in reader.list_groups(query.requester, limit=query.limit)
        if row.ended_at is not None and row.ended_at >= since and not row.archived
    ]
    return [reader.group_facts(row)[0] for row in live + ended]


@_answers(queries.ListMembers)
def _members(reading: Reading, query: queries.ListMembers) -> list[RunRecord]:
    reading.group_row(query.group_id)
    return reading.records(reading.reader.members(query.group_id, query.start, query.limit))


@_answers(queries.SearchMembers)
def _found_members(reading: Reading, query: queries.SearchMembers) -> list[tuple[int, RunRecord]]:
    group = reading.group_row(query.group_id)
    found = reading.reader.search_members(group, query.search, query.start, query.limit)
    return [(number, reading.record(row)) for number, row in found]


@_answers(queries.ListResults)
def _results(reading: Reading, query: queries.ListResults) -> ResultsPage:
    row = reading.group_row(query.group_id)
    return reading.reader.results(row, query.cursor, _RESULTS_A_PAGE)


@_answers(queries.GetUsage)
def _usage(reading: Reading, query: queries.GetUsage) -> list[DailyUsage]:
    return reading.reader.daily_usage(day_of(query.since))


@_answers(queries.GetUsageByTenant)
def _usage_by_tenant(reading: Reading, query: queries.GetUsageByTenant) -> list[TenantUsage]:
    return reading.reader.tenant_usage(day_of(query.since), query.limit)


@_answers(queries.GetLeftovers)
def _leftovers(reading: Reading, _: queries.GetLeftovers) -> queries.Leftovers:
    newest = reading.reader.unfinished_runs(limit=_MOST_LEFT_MEMBERS)
    members = [row.spec for row in newest if row.spec.group]
    specs = [row.spec for row in reading.reader.unfinished_spawns(None)] + members
    unheard = {requester for _, requester in reading.reader.pending_ids()}
    return queries.Leftovers(specs, unheard | {spec.requester for spec in specs})


@_answers(queries.ListAgentIds)
def _agent_ids(reading: Reading, _: queries.ListAgentIds) -> list[str]:
    return reading.reader.agent_ids()
