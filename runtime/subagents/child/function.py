"""A child that is one of the host's own functions."""

import inspect
import logging
import re
import traceback
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from subagents.child.job import Job, as_json
from subagents.child.link import Link, MustWait, RunFailed
from subagents.child.output_check import problem_with_output
from subagents.child.resources import ChildResources
from subagents.child.verifier import Verifier
from subagents.config.settings import Config
from subagents.domain.history import split_at_run
from subagents.domain.lifecycle import Reason
from subagents.domain.text import exceeds, one_line, storable
from subagents.domain.transcript import AssistantTurn, Returned, Saved, Started
from subagents.domain.verification import since_rejection
from subagents.errors import ConfigError, describe
from subagents.policy.runtimes import RESERVED_NAMES
from subagents.protocol.child_messages import Start
from subagents.runloop import must_propagate, open_plain_nursery

JobFunction = Callable[[Job], Awaitable[Any]]

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")

log = logging.getLogger("subagents.runs")


def checked_functions(given: Mapping[str, JobFunction] | None) -> dict[str, JobFunction]:
    """The `runtimes` of `open_supervisor`. Raises `ConfigError`."""
    if not isinstance(given, Mapping | None):
        raise ConfigError("runtimes must map names to async functions")
    for name, function in (given or {}).items():
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ConfigError(f'runtimes: the name "{name}" must match {_NAME.pattern}')
        if name.lower() in RESERVED_NAMES:
            raise ConfigError(f'runtimes: the name "{name}" is reserved')
        if not may_be_async(function):
            raise ConfigError(f'runtimes: "{name}" must be an async function that takes a Job')
    return dict(given or {})


def summary_of(function: JobFunction) -> str:
    """The first line of its docstring, which tells a parent model what it is for."""
    text = function.__doc__ if inspect.isroutine(function) else None
    return one_line((text or "").strip().partition("\n")[0], 200)


def may_be_async(function: object) -> bool:
    """False for a plain function, which would block the loop. A lambda may call an async one."""
    if not inspect.isroutine(function):
        return callable(function)
    is_async = any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function))))
    return is_async or function.__name__ == "<lambda>"


class FunctionDriver:
    """Calls a function once for each run, and again only from a point that it has saved."""

    def __init__(self, resources: ChildResources, function: JobFunction) -> None:
        self._resources, self._function = resources, function

    async def run(self, start: Start, link: Link, attachments: Path | None) -> None:
        if start.checks.rejections:
            start = replace(start, history=since_rejection(start.history, start.run_id))
        verifier = start.spec.verify and Verifier(start, link, self._resources, attachments)
        _, _, done = split_at_run(start.history, start.run_id)
        if done and any(isinstance(entry, Returned) for entry in done):
            # The function had returned, but the host stopped before the outcome was stored.
            reply = next(entry for entry in reversed(done) if isinstance(entry, AssistantTurn))
        elif done is not None and not any(isinstance(entry, Saved) for entry in done):
            raise RunFailed(
                Reason.INTERRUPTED, "its function was cut short, and had saved nothing to resume"
            )
        else:
            await link.check_budgets()
            # A running function can't leave memory, so it waits in place.
            with link.keep_in_memory():
                reply = await self._run_job(start, link, attachments, is_new=done is None)
        if verifier and await verifier.check(reply):
            raise MustWait("new attempt")  # it is called again, as for any later message

    async def _run_job(
        self, start: Start, link: Link, attachments: Path | None, is_new: bool
    ) -> AssistantTurn:
        config = self._resources.config
        job = Job(start, link, self._resources, attachments)
        if is_new:
            await link.commit(Started(start.run_id))
        try:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(job._keep_budgets)
                result = await self._call(job, config)
                nursery.cancel_scope.cancel()
        finally:
            job._close()
        text = _as_text(result, start.spec.output_schema)
        if isinstance(result, str) and not (result.strip() or start.spec.output_schema):
            advice = "return None if there is nothing to report"
            raise RunFailed(Reason.AGENT_ERROR, f"its function returned empty text; {advice}")
        limit = config.agent(start.spec.agent_id).subagents.max_reply_bytes
        if exceeds(text, limit):
            raise RunFailed(
                Reason.INVALID_OUTPUT, f"its result is over {limit} bytes (maxReplyBytes)"
            )
        if problem := await problem_with_output(text, start.spec, link):
            link.record_last(AssistantTurn(text))
            raise RunFailed(Reason.INVALID_OUTPUT, f"the result breaks the schema: {problem}")
        link.record_last(reply := AssistantTurn(text))
        link.record_last(Returned(is_data=not isinstance(result, str | None)))
        return reply

    async def _call(self, job: Job, config: Config) -> object:
        try:
            return await self._function(job)
        except BaseException as error:
            if must_propagate(error):
                raise
            where = one_line(config.redact(traceback.format_exc()), 20_000)
            log.debug("run %s: its function raised: %s", job.context.run_id, where)
            cause = one_line(config.redact(describe(error)), 500)
        raise RunFailed(Reason.AGENT_ERROR, cause)


def _as_text(result: object, schema: str | None) -> str:
    if isinstance(result, str) or (result is None and not schema):
        return storable(result or "")
    try:
        # Match the schema of a Pydantic model, which has its aliases and no computed fields.
        return as_json(result, by_alias=True, round_trip=True) if schema else as_json(result)
    except TypeError as error:
        raise RunFailed(Reason.INVALID_OUTPUT, f"its result {error}") from None
