"""Holds one run's sandboxed commands, together, to `sandbox.limits`.

We measure the commands while they run, the more often the nearer they are to a limit. In a cgroup
the kernel also holds memory and processes to theirs exactly.
"""

import math
import os
import platform
import re
import resource
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import attrs
import trio

from subagents.config.schema import MIB, SandboxLimits
from subagents.domain.text import one_line, storable
from subagents.runloop import in_thread, open_plain_nursery
from subagents.tools.shell.processes import Command, Process
from subagents.tools.shell.sandbox import usage as sandbox_usage
from subagents.tools.shell.sandbox.cgroup import Cgroup, run_cgroup
from subagents.tools.shell.sandbox.usage import BUBBLEWRAPS_PROCESSES, Usage, machine_memory

_DEFAULT_TMP_MB = 10_240
_MOST_PROCESSES = 4_000_000  # Linux has no more ids
_SHARE_FOR_ALL_RUNS = 0.75
# About how fast a runaway command grows, from which we judge how soon it could reach a limit.
_BYTES_A_SECOND, _PROCESSES_A_SECOND = 2048 * MIB, 10_000
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
_LONGEST_PAUSE_FOR_MANY_FILES = 5
# The kernel refuses a fork without telling us. Its limit is above ours, so that we notice first.
_BACKSTOP_PROCESSES = 512
_ENDING_SECONDS = 5
# If the whole machine runs out of memory, the kernel is to choose a command and not the host.
_ENTER = 'echo 1000 2>/dev/null >/proc/self/oom_score_adj; echo $$ >"$0" && exec "$@"'

# What each run last used. It is global, as the machine's memory is.
_memory_in_use: dict["Limiter", int] = {}


class Limits(NamedTuple):
    """`sandbox.limits`, with this machine's defaults."""

    memory_mb: int
    processes: int
    tmp_mb: int

    @classmethod
    def of(cls, asked: SandboxLimits, free_disk_mb: float = math.inf) -> "Limits":
        memory_mb = machine_memory() // MIB
        return cls(
            asked.memory_mb or max(memory_mb // 4, min(4096, memory_mb // 2)),
            min(asked.processes or max(2048, 128 * (os.cpu_count() or 1)), _MOST_PROCESSES),
            asked.tmp_mb or int(min(_DEFAULT_TMP_MB, max(free_disk_mb / 2, 64))),
        )


def kernel_counts_processes() -> bool:
    """Whether `RLIMIT_NPROC` binds us, and counts a user namespace apart from the user's others."""
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    return os.getuid() != 0 and version >= (5, 14) and bool(shutil.which("prlimit"))


@attrs.define(eq=False)
class Limiter:
    """`asked` gives the limits of the config in force. `note` adds to the run's Notes."""

    _asked: Callable[[], SandboxLimits]
    _note: Callable[[str], None]
    _tmp: Path | None
    _cgroup: Cgroup | None
    _free_disk_mb: float
    _running: dict["_Limited", Process] = attrs.Factory(dict)
    _one_started: trio.Event = attrs.Factory(trio.Event)
    # Those that were killed are no longer `_running`, but their processes may not be gone yet.
    _unended: set["_Limited"] = attrs.Factory(set)
    _memory_kills: int = 0
    _refused_processes: int = 0

    @property
    def _limits(self) -> Limits:
        return Limits.of(self._asked(), self._free_disk_mb)

    def limited(self, command: Command) -> Command:
        """The same command, under the limits. Raises `OSError`."""
        limits, members = self._limits, Path(os.devnull)
        argv = command.argv
        if self._cgroup:
            members = self._cgroup.members
            self._cgroup.set_limits(
                limits.memory_mb * MIB, limits.processes + BUBBLEWRAPS_PROCESSES
            )
        elif kernel_counts_processes():
            most = limits.processes + _BACKSTOP_PROCESSES
            if not 0 <= resource.getrlimit(resource.RLIMIT_NPROC)[1] < most:
                argv = [str(shutil.which("prlimit")), f"--nproc={most}", "--", *argv]
        return attrs.evolve(
            command,
            argv=["/bin/sh", "-c", _ENTER, str(members), *argv],
            watchers=(*command.watchers, _Limited(self, command.faults)),
        )

    def add(self, command: "_Limited", process: Process) -> None:
        self._running[command] = process
        self._unended.add(command)
        self._one_started.set()

    async def remove(self, command: "_Limited") -> None:
        """A command can pass a limit and end between two measurements, so look once more."""
        self._running.pop(command, None)
        if self._cgroup:
            with suppress(OSError):  # the run has ended, and the cgroup is gone
                self._blame_for_cgroup_events(self._cgroup, command, command)
        self._unended.discard(command)
        if not self._running:
            _memory_in_use.pop(self, None)
        limit = self._limits.tmp_mb
        if self._tmp and (gone := await in_thread(sandbox_usage.trim_tmp, self._tmp, limit * MIB)):
            self._blame(command, "tmpMb", limit)
            more = f" and {len(gone) - 1} more" if gone[1:] else ""
            largest = one_line(storable(gone[0]), 200)
            command.faults.append(f"The newest files there were deleted: {largest}{more}.")

    async def wait_for_commands(self) -> None:
        """A cgroup can be removed only once it is empty."""
        with trio.move_on_after(_ENDING_SECONDS, shield=True):
            while self._cgroup and self._unended:  # noqa: ASYNC110
                await trio.sleep(_SHORTEST_PAUSE)

    async def watch_processes(self) -> None:
        await self._repeat(self._check_processes, _LONGEST_PAUSE)

    async def watch_tmp(self) -> None:
        await self._repeat(self._check_tmp, _LONGEST_PAUSE_FOR_MANY_FILES)

    async def _repeat(self, check: Callable[[], Awaitable[float]], longest_pause: float) -> None:
        """`check` gives the seconds in which a limit could be reached."""
        pause = _SHORTEST_PAUSE
        while True:
            await trio.sleep(pause)
            if not self._running:
                if self._one_started.is_set():
                    self._one_started = trio.Event()
                await self._one_started.wait()
                pause = _SHORTEST_PAUSE
                continue
            began = time.monotonic()
            pause = min(max(await check(), _SHORTEST_PAUSE), _LONGEST_PAUSE)
            # Measuring costs CPU too, so it takes at most a fifth of the time where that is safe.
            pause = max(pause, min(4 * (time.monotonic() - began), longest_pause))

    async def _measure(self, *, exact: bool = False) -> dict["_Limited", Usage]:
        pids = {command: process.pid for command, process in self._running.items()}
        usage_of = partial(
            sandbox_usage.command_usage,
            most_processes=self._limits.processes,
            # A run that a reload has sandboxed has no `/tmp` on the disk.
            in_memory=["dev"] if self._tmp else ["dev", "tmp"],
            exact=exact,
        )
        measured = await in_thread(lambda: {each: usage_of(pid) for each, pid in pids.items()})
        return {command: usage for command, usage in measured.items() if command in self._running}

    async def _check_processes(self) -> float:
        limits, usages = self._limits, await self._measure()
        if self._memory_left(limits, usages) < 0:
            usages = await self._measure(exact=True)
        if not usages:
            return 0
        largest = max(usages, key=lambda command: usages[command].memory)
        busiest = max(usages, key=lambda command: usages[command].processes)
        if self._cgroup:
            self._blame_for_cgroup_events(self._cgroup, largest, busiest)
            if not usages.keys() <= self._running.keys():
                return 0
        processes_left = limits.processes - sum(usage.processes for usage in usages.values())
        if processes_left < 0:
            self._blame(busiest, "processes", limits.processes)
        elif (memory_left := self._memory_left(limits, usages)) >= 0:
            return min(memory_left / _BYTES_A_SECOND, processes_left / _PROCESSES_A_SECOND)
        elif _memory_in_use.pop(self) > limits.memory_mb * MIB:
            self._blame(largest, "memoryMb", limits.memory_mb)
        else:
            self._stop(largest, "all sandboxes together took most of the machine's memory")
        return 0

    def _memory_left(self, limits: Limits, usages: dict["_Limited", Usage]) -> float:
        """The run that uses most is also held to the limit on all runs together."""
        used, limit = sum(usage.memory for usage in usages.values()), limits.memory_mb * MIB
        _memory_in_use[self] = used
        of_all = list(_memory_in_use.values())
        if used < max(of_all):
            return limit - used
        return min(limit - used, max(machine_memory() * _SHARE_FOR_ALL_RUNS, limit) - sum(of_all))

    async def _check_tmp(self) -> float:
        assert self._tmp
        limit, usages = self._limits.tmp_mb, await self._measure()
        pids = [pid for usage in usages.values() for pid in usage.pids]
        left = limit * MIB - await in_thread(sandbox_usage.tmp_usage, self._tmp, pids)
        if left < 0:  # nothing says which of them wrote it
            for command in [each for each in usages if each in self._running]:
                self._blame(command, "tmpMb", limit)
        return left / _BYTES_A_SECOND

    def _blame_for_cgroup_events(
        self, cgroup: Cgroup, for_memory: "_Limited", for_processes: "_Limited"
    ) -> None:
        kills, refusals, limits = cgroup.memory_kills(), cgroup.refused_processes(), self._limits
        if kills > self._memory_kills:
            self._blame(for_memory, "memoryMb", limits.memory_mb)
        if refusals > self._refused_processes:
            self._blame(for_processes, "processes", limits.processes)
        self._memory_kills, self._refused_processes = kills, refusals

    def _blame(self, command: "_Limited", key: str, limit: int) -> None:
        what = {
            "memoryMb": "MB of memory",
            "processes": "processes and threads",
            "tmpMb": "MB in /tmp",
        }
        self._stop(command, f"the run met its limit of {limit} {what[key]} (sandbox.limits.{key})")

    def _stop(self, command: "_Limited", why: str) -> None:
        if process := self._running.pop(command, None):
            process.kill()
        if (fault := f"Stopped, as {why}.") not in command.faults:
            command.faults.append(fault)
            self._note(f"A command was stopped, as {why}")


@attrs.frozen(eq=False)
class _Limited:
    """One command, as its limiter knows it."""

    _limiter: Limiter
    faults: list[str]

    def started(self, process: Process) -> None:
        self._limiter.add(self, process)

    async def ended(self) -> None:
        await self._limiter.remove(self)


@asynccontextmanager
async def open_limiter(
    asked: Callable[[], SandboxLimits], note: Callable[[str], None], tmp: Path | None
) -> AsyncIterator[Limiter]:
    tmp = tmp and tmp.resolve()
    free_disk_mb = shutil.disk_usage(tmp).free / MIB if tmp else math.inf
    with run_cgroup() as cgroup:
        limiter = Limiter(asked, note, tmp, cgroup, free_disk_mb)
        try:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(limiter.watch_processes)
                if tmp:
                    nursery.start_soon(limiter.watch_tmp)
                yield limiter
                nursery.cancel_scope.cancel()
        finally:
            await limiter.wait_for_commands()
            _memory_in_use.pop(limiter, None)
