"""The process that is killed. It reports each fact as it happens, by one write to a pipe."""

import itertools
import logging
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from benchmarks.crash import functions, groups, records, reloads, runs, tenants
from benchmarks.crash.audit import Audit
from benchmarks.crash.model import Model
from benchmarks.crash.records import report
from benchmarks.crash.sabotage import NEVER_WAIT
from benchmarks.crash.sink import Sink
from benchmarks.crash.tools import make_tools
from subagents import Supervisor, open_supervisor
from subagents.runloop import open_plain_nursery


class Life(msgspec.Struct, kw_only=True):
    """One start of the host. `store` goes to `open_supervisor`, and `config` is added to ours."""

    number: int
    seed: int
    workspace: str
    store: dict[str, Any]
    config: dict[str, Any] = msgspec.field(default_factory=dict)
    callers: int = 24
    latest_groups: dict[str, int] = msgspec.field(default_factory=dict)
    sabotage: str | None = None
    audit: Audit | None = None


class Host:
    def __init__(self, life: Life) -> None:
        random.seed(f"{life.seed}/{life.number}")
        self._life = life
        self._names = (f"t{life.number}-{serial}" for serial in itertools.count())
        # The groups want slots too, so a kill also finds runs in the queue.
        self._settings = reloads.Settings(life.workspace, life.callers, life.sabotage, life.config)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Supervisor]:
        life, settings = self._life, self._settings
        sink = Sink(settings, failure_rate=0 if life.audit else 0.05)
        names = (reloads.MODEL, reloads.PREMIUM_MODEL, reloads.SUMMARY_MODEL)
        sound = None if life.sabotage == NEVER_WAIT else reloads.MODEL
        report(records.Opening())
        async with open_supervisor(
            settings.config(),
            tools=make_tools(settings, life.sabotage),
            models={name: Model(settings, is_frail=name != sound) for name in names},
            runtimes={runs.RUNTIME: functions.work},
            on_announce=sink,
            **life.store,
        ) as sink.supervisor:
            yield sink.supervisor

    async def work(self, supervisor: Supervisor) -> None:
        """It goes on for ever, unless this is the life that audits."""
        life = self._life
        if life.audit:
            await life.audit.report_all(supervisor)
            return
        left = await runs.left_unfinished(supervisor)
        async with open_plain_nursery(first_only=True) as nursery:
            nursery.start_soon(self._settings.keep_reloading, supervisor)
            nursery.start_soon(tenants.keep_looking, supervisor)
            for owner in tenants.OWNERS:
                first = life.latest_groups.get(owner, 0)
                nursery.start_soon(groups.keep_spawning, supervisor, owner, first)
            for _ in range(life.callers):
                nursery.start_soon(runs.keep_spawning, supervisor, self._names, left)


class _ErrorReporter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        report(records.Logged(self.format(record)))


async def live(life: Life) -> None:
    logging.getLogger().addHandler(_ErrorReporter(logging.ERROR))
    host = Host(life)
    async with host.open() as supervisor:
        await host.work(supervisor)
