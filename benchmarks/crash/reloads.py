"""The host's config, which it keeps reloading with and without a restriction."""

import random
from typing import Any

import trio

from benchmarks.crash import records, sabotage
from benchmarks.crash.records import report
from subagents import Supervisor

MODEL, PREMIUM_MODEL, SUMMARY_MODEL = "crash/model", "crash/premium", "crash/summaries"


class Settings:
    """The restriction takes the tool `export` from all, and all models but one from tenants.

    A call that is under way at a reload may finish. So a use is wrong only if it was `bar`red: what
    led to it came after the reload had returned, and no reload has lifted the restriction since.
    """

    def __init__(self, workspace: str, slots: int, broken: str | None, extra: dict) -> None:
        self._workspace, self._slots, self._broken, self._extra = workspace, slots, broken, extra
        self._is_restricted = random.random() < 0.15 and broken != sabotage.IGNORE_RELOADS
        self.barred: set[str] | None = set() if self._is_restricted else None

    def config(self) -> dict[str, Any]:
        is_restricted = self._is_restricted and self._broken != sabotage.IGNORE_RELOADS
        limits = {"maxConcurrent": self._slots, "maxChildrenPerAgent": 100_000}
        if self._broken == sabotage.NEVER_WAIT:
            limits["maxWaitMinutes"] = 0
        if self._broken == sabotage.FEW_TURNS:
            limits["budget"] = {"turns": 2}
        # The small window has its summaries made in parts.
        windows = {MODEL: 8000, PREMIUM_MODEL: 8000, SUMMARY_MODEL: 4000}
        defaults = {
            "model": MODEL,
            "models": {name: {"contextWindow": size} for name, size in windows.items()},
            "compaction": random.choice([{}, {"model": SUMMARY_MODEL}]),
            "workspace": self._workspace,
            "subagents": limits,
        }
        of_tenants = {"maxConcurrent": random.randint(self._slots // 4, self._slots)}
        tools = {"alsoAllow": ["ask_parent"]}
        if is_restricted:
            of_tenants["allowModels"], tools["deny"] = [MODEL], ["export"]
        return self._extra | {
            "agents": {"defaults": defaults},
            "tenants": {"defaults": of_tenants},
            "tools": {"profile": "minimal", "subagents": {"tools": tools}},
        }

    async def keep_reloading(self, supervisor: Supervisor) -> None:
        while True:
            # Many short sleeps stretch on a slow machine, as the steps of a run do.
            for _ in range(random.randint(8, 24) if self._is_restricted else random.randint(0, 10)):
                await trio.sleep(0.01)
            self._is_restricted, self.barred = not self._is_restricted, None
            await supervisor.reload(self.config())
            self.barred = set() if self._is_restricted else None
            report(records.Reloaded())

    def bar(self, what: str) -> None:
        if self.barred is not None:
            self.barred.add(what)
            report(records.Barred())

    def use(self, what: str) -> None:
        report(records.Used(what, what in (self.barred or ())))
