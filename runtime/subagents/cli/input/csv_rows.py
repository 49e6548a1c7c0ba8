"""The rows of a CSV or TSV file. The task's fields say which row is the header."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from subagents.cli.input.layout_rows import layout_rows
from subagents.cli.input.template import WHOLE_LINE, Row, Template, error_at, keys_for
from subagents.domain.results_table import free_name
from subagents.domain.text import one_line
from subagents.errors import InvalidRequest

_DELIMITERS = ",;\t|"
_ROWS_TO_SEARCH = 50


class _Header(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str


def read(text: str, template: Template, usual_delimiter: str, all_rows: bool) -> Iterator[Row]:
    """Without `all_rows`, a row that looks like a part of the sheet's layout is an error."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header = _find_header(text, template, usual_delimiter)
    names = _column_names(header, template)
    needed = 1 + max(names.index(key) for f in template.fields for key in keys_for(f, names))
    # As in a file that was typed with ", " between its cells.
    is_spaced = len(header.cells) > 1 and all(cell[:1] == " " for cell in header.cells[1:])
    heading, rows = _titles(header), dict[int, list[str]]()
    for line, cells in _records(text, header.delimiter, header.line, is_spaced):
        # Files that were joined end to end repeat the header.
        is_header = [cell.lstrip("\ufeff").strip() for cell in cells] == heading
        if line == header.line or (is_header and len(names) > 1):
            continue
        is_short = len(cells) < max(needed, min(2, len(names)))
        if is_short or any(cell.strip() for cell in cells[len(names) :]):
            fix = "Remove it if it is no row" if is_short else "Put quotes around a cell's text"
            counts = f"it has {len(cells)} cells, and the header on line {header.line} has"
            raise error_at(line, f"{counts} {len(names)}. {fix}")
        rows[line] = (cells + [""] * len(names))[: len(names)]
    if not all_rows:
        _refuse_layout(rows)
    for line, cells in rows.items():
        named = zip(names, heading, cells, strict=True)
        yield Row(line, {name: cell for name, title, cell in named if title or cell})


def _refuse_layout(rows: dict[int, list[str]]) -> None:
    for index, kind in layout_rows(list(rows.values())):
        line = list(rows)[index]
        shown = one_line(", ".join(filter(str.strip, rows[line])), 80)
        fix = "Remove it, or give --all-rows if every row is data"
        raise error_at(line, f'"{shown}" looks like {kind}. {fix}')


def _records(
    text: str, delimiter: str, first_line: int = 1, is_spaced: bool = False, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Each row that isn't empty, with the line that it starts on."""
    lines = islice(io.StringIO(text), first_line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=strict)
    line = first_line
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        problem = f'its quotes don\'t pair up ({error}). Inside quotes, write " as ""'
        raise error_at(line, problem) from None


def _find_header(text: str, template: Template, usual_delimiter: str) -> _Header:
    start = text[: 2**20]
    rows = [
        _Header(line, cells, delimiter)
        for delimiter in dict.fromkeys(usual_delimiter + _DELIMITERS)
        for line, cells in islice(_records(start, delimiter, strict=False), _ROWS_TO_SEARCH)
    ]

    def fields_in(row: _Header) -> list[str]:
        return [field for field in template.fields if keys_for(field, _titles(row))]

    fitting = [
        row for row in rows if (found := fields_in(row)) and {*template.required} <= {*found}
    ]
    if not fitting:
        nearest = max(rows, key=lambda row: (len(fields_in(row)), _width(row)), default=None)
        raise _no_header(
            nearest,
            [f for f in template.required if not nearest or f not in fields_in(nearest)]
            or template.fields,
        )
    first = min(fitting, key=lambda row: (row.line, -len(row.cells)))
    if wider := [row for row in fitting if row.line > first.line and _width(row) > _width(first)]:
        problem = f"this or line {wider[0].line} could be the header. Remove the one that isn't"
        raise error_at(first.line, problem)
    return first


def _no_header(nearest: _Header | None, missing: list[str]) -> InvalidRequest:
    columns = one_line(", ".join(_titles(nearest)), 200) if nearest else "nothing"
    field = next((name for name in missing if name != WHOLE_LINE), WHOLE_LINE)
    if field == WHOLE_LINE:
        hint = "Name a column, or for plain lines give a .txt file"
    else:
        hint = f"For the text itself, write {{{{{field}}}}}"
    problem = f'no header has a column "{field}" (this row has: {columns}). {hint}'
    return error_at(nearest.line if nearest else 1, problem)


def _titles(row: _Header) -> list[str]:
    """A typed header may have a space before a cell's quotes, which makes them part of it."""
    return [cell.strip()[1:-1] if cell.startswith(' "') else cell.strip() for cell in row.cells]


def _width(row: _Header) -> int:
    return sum(map(bool, _titles(row)))


def _column_names(header: _Header, template: Template) -> list[str]:
    titles = _titles(header)
    for field in template.fields:
        if len(keys_for(field, titles)) > 1:
            raise error_at(header.line, f'two columns are named "{field}"; rename one')
    names: list[str] = []
    for number, title in enumerate(titles, 1):
        is_own = title and title not in names
        names.append(title if is_own else free_name(title or f"column {number}", names + titles))
    return names
