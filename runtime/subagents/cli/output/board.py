"""What a command shows while its runs are live: a table on a terminal, and results as they come."""

import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from subagents.cli.output.groups import counts
from subagents.cli.output.table import is_held, run_table, wait_line, wait_lines
from subagents.cli.output.terminal import results, say_patiently, warn
from subagents.client.handles.supervisor import Supervisor
from subagents.client.queries import ListGroups
from subagents.domain.groups import GroupInfo
from subagents.domain.lifecycle import Status
from subagents.domain.runs import RunInfo
from subagents.runloop import open_plain_nursery

_FRAME_SECONDS = 0.2
_RUNS_A_SECOND = 500
_RUNS_A_SECOND_WITHOUT_TERMINAL = 100
_WIDEST = 140
_MOST_BARS = 3
_BAR_WIDTH = 24
# The terminal's own "^C" must fit beside the last row, or the next frame is a line out.
_MARGIN = 3


class Board:
    """Shows the runs that are live or have ended since it was made."""

    def __init__(self) -> None:
        self._since = time.monotonic()
        self._console = Console(stderr=True)
        self._live = Live(Group(), console=self._console, auto_refresh=False, redirect_stdout=False)
        self._drawing = trio.Lock()
        self._runs: list[RunInfo] = []
        self._progress: list[RenderableType] = []
        self._began, self._live_groups = time.time(), set[str]()

    @asynccontextmanager
    async def showing(self, supervisor: Supervisor) -> AsyncIterator[None]:
        """Meanwhile, other lines for standard error go above the table. Its last frame stays."""
        on_terminal = sys.stderr.isatty() and self._console.is_interactive
        try:
            if on_terminal:
                self._live.start()
                self._console.show_cursor()  # or a SIGKILL would leave it hidden
            async with open_plain_nursery() as nursery:
                nursery.start_soon(self._keep_showing, supervisor, on_terminal)
                yield
                nursery.cancel_scope.cancel()
            if on_terminal:
                await self._refresh(supervisor)
                # A group's members may be thousands, and its progress bar sums them up.
                self._live.update(Group(*self._progress or [self._frame(self._runs)]))
        finally:
            self._live.stop()

    async def say(self, text: str) -> None:
        """Print a result. Both outputs may be one terminal, so the table makes way first."""
        if not (self._live.is_started and results().isatty()):
            await say_patiently(text)
            return
        async with self._drawing:
            self._live.update(Group(), refresh=True)
            await say_patiently(text.rstrip("\n") + "\n")
            self._draw()

    @asynccontextmanager
    async def stepping_aside(self) -> AsyncIterator[None]:
        """Clear the table for a dialogue. Results for the same terminal wait until it is over."""
        async with self._drawing:
            if self._live.is_started:
                self._live.update(Group(), refresh=True)
            yield

    async def _keep_showing(self, supervisor: Supervisor, on_terminal: bool) -> None:
        told: set[str] = set()  # the runs and causes that have had a warning
        while True:
            await self._refresh(supervisor)
            if on_terminal:
                async with self._drawing:
                    self._draw()
            else:
                # Nothing else would explain a wait that can last for minutes.
                for run in filter(is_held, self._runs):
                    if told.isdisjoint(marks := (run.run_id, run.detail or "")):
                        warn(wait_line(run))
                    told.update(marks)
            # Listing a large group's members would otherwise cost more than running them.
            pace = _RUNS_A_SECOND if on_terminal else _RUNS_A_SECOND_WITHOUT_TERMINAL
            await trio.sleep(max(_FRAME_SECONDS, len(self._runs) / pace))

    async def _refresh(self, supervisor: Supervisor) -> None:
        seconds = time.monotonic() - self._since if self._live.is_started else 0
        runs = await supervisor.runs(recent_minutes=seconds / 60)
        self._runs = sorted(runs, key=lambda run: run.created_at)
        if self._live.is_started:
            newest = await supervisor._backend.query(ListGroups(None, _MOST_BARS))
            groups = [group.info for group in newest]
            self._live_groups |= {
                g.group_id for g in groups if not g.status.ended or g.created_at >= self._began
            }
            self._progress = [_bar(g) for g in reversed(groups) if g.group_id in self._live_groups]

    def _draw(self) -> None:
        """A table taller than the terminal can't be redrawn, so those at work come first."""
        runs, width = self._runs, max(1, self._console.width - _MARGIN)
        waits = [Text(line, "yellow").wrap(self._console, width) for line in wait_lines(runs)]
        below = [*(line for lines in waits for line in lines), *self._progress]
        room = max(1, self._console.height - 3 - len(below))
        if len(runs) > room:
            ended = sum(run.status.ended for run in runs)
            rest = Text(f"and {len(runs) - room} more; {ended} of {len(runs)} have ended", "dim")
            below = below if self._progress else [rest, *below]
            runs = sorted(runs, key=lambda r: (r.status.ended, r.status is Status.QUEUED))[:room]
        self._live.update(Group(self._frame(runs), *below), refresh=True)

    def _frame(self, runs: list[RunInfo]) -> RenderableType:
        table = run_table(runs)
        table.width = min(self._console.width - _MARGIN, _WIDEST)
        return table if runs else Group()


def _bar(group: GroupInfo) -> RenderableType:
    ended = group.succeeded + group.failed + group.killed
    line = Table.grid(padding=(0, 1))
    line.add_row(ProgressBar(group.total, ended, _BAR_WIDTH), Text(counts(group), no_wrap=True))
    return line
