"""Tables. Every cell is plain text, so nothing in one is taken for markup."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from subagents.cli.terminal import say
from subagents.domain.announce import count, duration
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
_WIDE_ENOUGH_FOR_ANY_ROW = 10_000


def run_table(runs: Iterable[RunInfo], *, ids: bool = False) -> Table:
    """One line a run, at any width. With `ids`, each begins with enough of its id to name it."""
    table = Table(box=None, pad_edge=False, header_style="bold", expand=True)
    if ids:
        table.add_column("Run", no_wrap=True)
    table.add_column("Task", no_wrap=True, ratio=4)
    table.add_column("State", no_wrap=True, width=max(map(len, Status)))
    table.add_column("Model", no_wrap=True, max_width=21)
    table.add_column("Doing", no_wrap=True, ratio=3)
    table.add_column("Tokens", no_wrap=True, justify="right")
    table.add_column("Time", no_wrap=True, justify="right", width=6)
    for run in runs:
        table.add_row(
            *[Text(run.run_id[:_ID_CHARS])] * ids,
            _cell(run.label or run.task),
            Text(run.status, _STYLES.get(run.status, "red")),
            _cell((run.model or "").rpartition("/")[2]),
            _cell(run.detail or run.tool or ""),
            Text(count(run.usage.total) if run.usage else "-"),
            Text(duration(run.runtime)),
        )
    return table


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
