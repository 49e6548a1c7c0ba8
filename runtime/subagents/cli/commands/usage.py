"""`subagents usage`."""

import time
from itertools import groupby
from typing import Annotated

from cyclopts import Parameter

from subagents.cli.flags import JsonFlag
from subagents.cli.output.table import plain_table, print_table, spent
from subagents.cli.output.terminal import json_line, say, tell
from subagents.cli.places import ANYWHERE, PlaceFlags, open_places
from subagents.client.queries import GetUsage
from subagents.domain.figures import count
from subagents.domain.tenants import checked_tenant
from subagents.domain.transcript import Usage
from subagents.domain.views import DailyUsage
from subagents.errors import InvalidRequest

_DAY_SECONDS = 86_400


def usage(
    *,
    days: Annotated[int, Parameter(help="How many UTC days, with today.")] = 30,
    tenant: Annotated[str, Parameter(help="Only this tenant's.", show_default=False)] = "",
    where: PlaceFlags = ANYWHERE,
    json: JsonFlag = False,
) -> None:
    if not 1 <= days <= 36_500:
        raise InvalidRequest("--days is from 1 to 36500")
    asked = GetUsage(time.time() - (days - 1) * _DAY_SECONDS)
    whose = checked_tenant(tenant) if tenant else None
    with open_places(where) as places:
        rows = [row for place in places for row in place.query(asked, whose)]
    rows.sort(key=lambda row: (row.day, row.model))
    totals = [_total(*key, list(same)) for key, same in groupby(rows, lambda r: (r.day, r.model))]
    if json:
        for row in totals:
            say(json_line(row))
    elif totals:
        cells = map(_usage_cells, [*totals, _total("Total", "", totals)])
        print_table(plain_table(("Day", "Model", "Calls", "Input", "Output", "Cost"), cells))
    else:
        tell("subagents: no usage")


def _total(day: str, model: str, rows: list[DailyUsage]) -> DailyUsage:
    calls, unknown = sum(row.calls for row in rows), sum(row.unknown_cost for row in rows)
    tokens = sum((row.usage for row in rows), Usage())
    return DailyUsage(day, model, calls, tokens, sum(row.cost for row in rows), unknown)


def _usage_cells(row: DailyUsage) -> tuple[str, ...]:
    cost = spent(row.cost, row.unknown_cost, row.calls)
    return row.day, row.model, str(row.calls), count(row.usage.input), count(row.usage.output), cost
