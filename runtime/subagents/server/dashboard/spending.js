// What has been spent, as tables.

import { get } from "./server.js";
import { byId, count, dollars, element } from "./text.js";

const DAYS = 30;
const FIGURES = {
  Calls: (row) => row.calls,
  Tokens: (row) => count(row.usage.input + row.usage.output),
  Cost: (row) => dollars(row.cost),
  "Unpriced calls": (row) => row.unknown_cost,
};
const BY_DAY = { Day: (row) => row.day, Model: (row) => row.model };
const BY_TENANT = { Tenant: (row) => row.tenant || "(no tenant)" };

export async function loadSpending() {
  const today = await get("dashboard/spend", { days: 1 });
  const { days, tenants } = await get("dashboard/spend", { days: DAYS });
  const tables = [table(`By day and model, last ${DAYS} days (UTC)`, BY_DAY, days.toReversed())];
  if (tenants.some((row) => row.tenant)) {
    tables.unshift(
      table("By tenant, today (UTC)", BY_TENANT, today.tenants),
      table(`By tenant, last ${DAYS} days`, BY_TENANT, tenants),
    );
  }
  return () => show(tables);
}

// Leaves equal tables alone, which keeps the user's selection.
function show(tables) {
  const shown = byId("spend-tables");
  if (shown.textContent !== tables.map((each) => each.textContent).join("")) shown.replaceChildren(...tables);
}

function table(caption, names, rows) {
  const columns = Object.entries({ ...names, ...FIGURES });
  const line = (tag, textOf) =>
    element("tr", "", ...columns.map(([title, value]) => element(tag, title in FIGURES ? "number" : "", textOf(title, value))));
  const body = rows.map((row) => line("td", (_, value) => value(row)));
  return element("table", "", element("caption", "", caption), line("th", (title) => title), ...body);
}
