// What has been spent, as tables.

import { get } from "./server.js";
import { byId, count, dollars, element } from "./text.js";

const DAYS = 30;
const FIGURES = {
  Runs: (row) => row.runs,
  Tokens: (row) => count(row.usage.input + row.usage.output),
  Cost: (row) => dollars(row.cost),
  "Of unknown cost": (row) => row.unknown_cost,
};

export async function loadSpending() {
  const { usage } = await get("usage", { days: DAYS });
  const names = { Day: (row) => row.day, Model: (row) => row.model };
  return () => show([table(`Ended runs of the last ${DAYS} days (UTC)`, names, FIGURES, usage.toReversed())]);
}

// Leaves equal tables alone, which keeps the user's selection.
function show(tables) {
  const shown = byId("spend-tables");
  if (shown.textContent !== tables.map((each) => each.textContent).join("")) shown.replaceChildren(...tables);
}

function table(caption, names, figures, rows) {
  const columns = Object.entries({ ...names, ...figures });
  const line = (tag, textOf) =>
    element("tr", "", ...columns.map(([title, value]) => element(tag, title in figures ? "number" : "", textOf(title, value))));
  const body = rows.map((row) => line("td", (_, value) => value(row)));
  return element("table", "", element("caption", "", caption), line("th", (title) => title), ...body);
}
