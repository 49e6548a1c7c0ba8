"""Tables. Every cell is plain text, so nothing in one is taken for markup."""

import time
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from subagents.cli.output.terminal import say
from subagents.domain.figures import count, dollars, duration
from subagents.domain.lifecycle import Status
from subagents.domain.runs import RunInfo
from subagents.domain.text import one_line

_STYLES = {
    Status.QUEUED: "dim",
    Status.RUNNING: "cyan",
    Status.WAITING: "yellow",
    Status.SUCCESS: "green",
}
_ID_CHARS = 8
_MOST_WAITS = 3
_NARROW = 110
_WIDE_ENOUGH_FOR_ANY_ROW = 10_000


def run_table(runs: Iterable[RunInfo], *, listing: bool = False, narrow: bool = False) -> Table:
    """One line a run, at any width. A `listing` adds enough of its id to name it, and its date."""
    columns = [
        Column("Run", min_width=_ID_CHARS),
        Column("Task", ratio=4),
        Column("State", width=max(map(len, Status))),
        Column("Model", max_width=21),
        Column("Doing", ratio=3),
        Column("Tokens", justify="right"),
        Column("Time", justify="right", width=6),
        Column("Cost", justify="right"),
        Column("Started", min_width=len("Dec 26 10:25")),
    ]
    left_out = [*(() if listing else ("Run", "Started", "Cost")), *["Model"] * narrow]
    kept = [place for place, column in enumerate(columns) if column.header not in left_out]
    for column in columns:
        column.no_wrap = True
    shown = [columns[place] for place in kept]
    table = Table(*shown, box=None, pad_edge=False, header_style="bold", expand=True)
    table.padding = (0, 0, 0, 1) if narrow else (0, 1)
    for run in runs:
        cells = (
            Text(run.run_id[:_ID_CHARS]),
            _cell(run.label or run.task),
            Text(run.status, _STYLES.get(run.status, "red")),
            _cell((run.model or "").rpartition("/")[2]),
            _cell(run.detail or run.tool or ""),
            Text(count(run.usage.total) if run.usage else "-"),
            Text(duration(run.runtime)),
            Text("-" if run.cost is None else dollars(run.cost)),
            Text(time.strftime("%b %d %H:%M", time.localtime(run.created_at))),
        )
        table.add_row(*(cells[place] for place in kept))
    return table


def print_runs(runs: Sequence[RunInfo]) -> None:
    console = Console()
    narrow = console.is_terminal and console.width < _NARROW
    print_table(run_table(runs, listing=True, narrow=narrow))
    for line in wait_lines(runs) if console.is_terminal else ():
        say(line)


def is_held(run: RunInfo) -> bool:
    """Whether it waits for something other than a free slot or a run that it comes after."""
    is_at_rest = run.status in (Status.WAITING, Status.QUEUED)
    return is_at_rest and not (run.detail or "unfinished").startswith(("unfinished", "after "))


def wait_line(run: RunInfo) -> str:
    return f'"{one_line(run.label or run.task, 60)}" waits: {one_line(run.detail or "", 300)}'


def wait_lines(runs: Iterable[RunInfo]) -> list[str]:
    """What the runs wait for and until when, which a table's cell is too narrow to show."""
    by_cause: dict[str | None, list[RunInfo]] = {}
    for run in filter(is_held, runs):
        by_cause.setdefault(run.detail, []).append(run)
    lines = [
        f"{len(same)} runs wait: {one_line(cause or '', 300)}" if same[1:] else wait_line(same[0])
        for cause, same in by_cause.items()
    ]
    others = sum(map(len, list(by_cause.values())[_MOST_WAITS:]))
    return lines[:_MOST_WAITS] + [f"and {others} more"] * (others > 0)


def spent(known_usd: float, unknown_runs: int, runs: int) -> str:
    """A total cost, with how many runs it leaves out because theirs is unknown."""
    if unknown_runs == runs:
        return "unknown"
    known = f"${known_usd:.4f}" if 0.01 <= known_usd < 1 else dollars(known_usd)
    return f"{known} and {unknown_runs} of unknown cost" if unknown_runs else known


def plain_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """A table that cuts nothing: a cell too long for the terminal goes on in the next line."""
    columns = [Column(header, overflow="fold") for header in headers]
    table = Table(*columns, box=None, pad_edge=False, header_style="bold")
    for row in rows:
        table.add_row(*(_cell(text, 2000) for text in row))
    return table


def print_table(table: Table) -> None:
    """On standard output. In a pipe, each row is one whole line."""
    console = Console()
    if console.is_terminal:
        console.print(table)
        return
    table.expand, console.width = False, _WIDE_ENOUGH_FOR_ANY_ROW
    with console.capture() as captured:
        console.print(table)
    say("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _cell(text: str, limit: int = 200) -> Text:
    return Text(one_line(text, limit))
