"""What a command does about its own runs' questions: it asks on its terminal, or leaves them."""

import os
import sys
import termios
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import trio

from subagents.cli.output.board import Board
from subagents.cli.output.groups import counts
from subagents.cli.output.questions import how_to_settle, shown
from subagents.cli.output.terminal import tell
from subagents.cli.state_dirs import StateDir
from subagents.client.handles.supervisor import Supervisor
from subagents.client.queries import (
    GetRun,
    ListGroups,
    ListHeld,
    ListRunsQuestions,
    RunRecord,
    SearchRuns,
)
from subagents.client.requests import AwaitRest
from subagents.domain.figures import moment
from subagents.domain.groups import GroupInfo
from subagents.domain.lifecycle import Status
from subagents.domain.questions import Question
from subagents.domain.runs import Kind, RunInfo
from subagents.domain.text import one_line
from subagents.domain.views import PAUSE_DETAILS, PAUSED_AT_LIMIT, PAUSED_WITH_ITS, RunSearch
from subagents.errors import InvalidRequest
from subagents.runloop import open_plain_nursery

T = TypeVar("T")

_POLL_SECONDS = 0.2
_MOST_SHOWN = 10
_APPROVAL_PROMPT = "Allow it? Type y, or n and perhaps a reason:"


async def attend(supervisor: Supervisor, board: Board, lead_id: str | None = None) -> None:
    """Ask questions on the terminal, if any. Returns once every run that is left is stuck.

    A run is stuck if it is paused or delayed, lacks its host's code, or has a question that
    there is no terminal to ask on.
    """
    with suppress(EOFError):
        while _has_terminal():
            await trio.sleep(_POLL_SECONDS)
            if await _only_the_host_can_go_on(supervisor):
                return
            # A lead answers its children's questions itself, until it comes to rest.
            for question in await supervisor.questions():
                is_ours = question.kind == "approval" or lead_id is None
                with trio.move_on_after(_POLL_SECONDS):
                    is_ours = is_ours or await _comes_to_rest(supervisor, lead_id)
                if is_ours:
                    await _ask(supervisor, board, question)
    while True:
        await trio.sleep(_POLL_SECONDS)
        if await _only_the_host_can_go_on(supervisor):
            return
        if await supervisor.questions(limit=1) and await _comes_to_rest(supervisor, lead_id):
            return


async def attended(
    work: Callable[[], Awaitable[T]], supervisor: Supervisor, board: Board, lead_id: str | None
) -> T | None:
    """What `work` gives; or None, having cancelled it, once `attend` returns."""

    async def give_up_at_rest() -> None:
        await attend(supervisor, board, lead_id)
        nursery.cancel_scope.cancel()

    result = None
    async with open_plain_nursery() as nursery:
        nursery.start_soon(give_up_at_rest)
        result = await work()
        nursery.cancel_scope.cancel()
    return result


async def tell_what_is_open(supervisor: Supervisor, directory: StateDir) -> None:
    questions = await supervisor.questions(limit=_MOST_SHOWN + 1)
    flags = directory.flags
    for group in (paused := await groups_at_their_cap(supervisor)):
        tell(f"subagents: group {group.group_id} is paused at its cap: {counts(group)}")
        tell(f"To go on, give a higher cap in USD: subagents resume --total-usd N{flags}")
    if left := await _waiting_for_code(supervisor, _MOST_SHOWN):
        for run in left:
            tell(f"subagents: run {run.run_id} waits for {run.detail}")
        tell(f"Start that host, or run: {directory.resume_command} --app module:name")
    for held in await supervisor._backend.query(ListHeld(_MOST_SHOWN)):
        if all(held.spec.run_id != group.group_id for group in paused):
            tell(f"subagents: {_how_to_release(held, flags)}")
    if (paused or left) and not questions:
        return
    for question in questions[:_MOST_SHOWN]:
        tell(f"{await _shown(supervisor, question)}\n{how_to_settle(question, flags)}\n")
    if questions[_MOST_SHOWN:]:
        tell(f"For the rest, run: subagents questions{flags}")
    state = "waits for an answer" if questions else "is on hold"
    tell(f"subagents: the work {state}. Then run: {directory.resume_command}")


def _how_to_release(held: RunRecord, flags: str) -> str:
    run, detail = held.info, held.info.detail or ""
    kind = "group" if held.spec.kind is Kind.GROUP else "run"
    name = f'{kind} {run.run_id} ("{one_line(run.label or run.task, 40)}")'
    if detail not in PAUSE_DETAILS:
        return f"{name} starts at {moment(held.spec.start_at or 0)}"
    command = {
        PAUSED_AT_LIMIT: f"update {run.run_id} --turns N (or --tokens, or --usd)",
        PAUSED_WITH_ITS["tenant"]: f"unpause --tenant {run.tenant}",
        PAUSED_WITH_ITS["supervisor"]: "unpause --all",
    }.get(detail, f"unpause {run.run_id}")
    return f"{name} is {detail}. To lift that: subagents {command}{flags}"


async def _waiting_for_code(supervisor: Supervisor, limit: int) -> list[RunInfo]:
    search = SearchRuns(RunSearch(waits_for_code=True), limit)
    return [run.info for run in await supervisor._backend.query(search)]


async def groups_at_their_cap(supervisor: Supervisor) -> list[GroupInfo]:
    backend = supervisor._backend
    groups = [group.info for group in await backend.query(ListGroups(None, _MOST_SHOWN))]
    return [
        group
        for group in groups
        if group.status is Status.WAITING
        and (await backend.query(GetRun(group.group_id))).info.detail == PAUSED_AT_LIMIT
    ]


async def _only_the_host_can_go_on(supervisor: Supervisor) -> bool:
    """Whether all is at rest with no question open, and some run is held, or lacks its code."""

    async def is_any_left() -> bool:
        held = await supervisor._backend.query(ListHeld(1))
        return bool(held or await _waiting_for_code(supervisor, 1))

    if await is_any_left():
        with trio.move_on_after(_POLL_SECONDS):
            await supervisor._backend.call(AwaitRest())
            return await is_any_left() and not await supervisor.questions(limit=1)
    return False


def _has_terminal() -> bool:
    """False for a background job, which would be stopped if it read the terminal."""
    with suppress(OSError):
        if not (os.isatty(0) and sys.stderr.isatty()):
            return False
        return os.tcgetpgrp(0) in (0, os.getpgrp())
    return True  # it isn't the controlling terminal, so reading it is safe


async def _comes_to_rest(supervisor: Supervisor, lead_id: str | None) -> bool:
    """Wait until no run can go further. Gives whether a question is open then."""
    backend = supervisor._backend
    if lead_id and (await backend.query(GetRun(lead_id))).info.status is Status.QUEUED:
        return False  # it is about to be resumed
    await backend.call(AwaitRest())
    return bool(await supervisor.questions(limit=1))


async def _shown(supervisor: Supervisor, question: Question) -> str:
    return shown(question, await (await supervisor.get_run(question.run_id)).info())


async def _ask(supervisor: Supervisor, board: Board, question: Question) -> None:
    async def is_open() -> bool:
        return question in await supervisor._backend.query(ListRunsQuestions(question.run_id))

    async def until_settled_elsewhere() -> None:
        while await is_open():  # noqa: ASYNC110 - a question's end has no event
            await trio.sleep(_POLL_SECONDS)
        if is_listening:
            tell("It is no longer open.")
            nursery.cancel_scope.cancel()

    async with board.stepping_aside():
        if not await is_open():
            return
        tell(await _shown(supervisor, question))
        termios.tcflush(0, termios.TCIFLUSH)  # what was typed before it showed is no answer to it
        async with open_plain_nursery() as nursery:
            nursery.start_soon(until_settled_elsewhere)
            is_done = False
            while not is_done:
                is_listening = True
                line = await _read_line(_prompt(question))
                is_listening = False
                is_done = await _settle(supervisor, question, line)
            nursery.cancel_scope.cancel()


def _prompt(question: Question) -> str:
    if question.kind == "approval":
        return _APPROVAL_PROMPT
    return "Your answer, or a choice's number:" if question.choices else "Your answer:"


async def _read_line(prompt: str) -> str:
    """Raises `EOFError` at Ctrl-D."""
    tell(prompt)
    typed = b""
    while not typed.endswith(b"\n"):
        await trio.lowlevel.wait_readable(0)
        try:
            more = os.read(0, 65536)
        except OSError:
            more = b""
        if not more:
            raise EOFError
        typed += more
    return typed.decode(sys.stdin.encoding, "replace").strip()


async def _settle(supervisor: Supervisor, question: Question, line: str) -> bool:
    """Gives False if the line settles nothing, and must be asked for again."""
    word, _, reason = line.partition(" ")
    try:
        if question.kind == "question":
            choices = {str(number): choice for number, choice in enumerate(question.choices, 1)}
            text = line if line in question.choices else choices.get(line, line)
            settled = await supervisor.answer(question.id, text)
        elif line.lower() in ("y", "yes"):
            settled = await supervisor.approve(question.id)
        elif word.lower().rstrip(",.:") in ("n", "no"):
            settled = await supervisor.deny(question.id, reason)
        else:
            return False
    except InvalidRequest as error:
        tell(f"subagents: {error}")
        return False
    if not settled:
        tell("It is no longer open.")
    return True
