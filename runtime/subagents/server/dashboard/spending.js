// What has been spent, as tables: by everyone, or by one tenant.

import { link } from "./address.js";
import { keepInAddress } from "./filters.js";
import { get } from "./server.js";
import { byId, count, dollars, element, sum } from "./text.js";

const DAYS = 30;
// No tenant can have this name.
const NO_TENANT = "(no tenant)";
// Each figure takes a list of rows: a single row, or all of them for the total.
const added = (rows, valueOf) => sum(rows.map(valueOf));
const FIGURES = {
  Calls: (rows) => added(rows, (row) => row.calls).toLocaleString("en"),
  Tokens: (rows) => count(added(rows, (row) => row.usage.input + row.usage.output)),
  Cost: costOf,
  "Unpriced calls": (rows) => added(rows, (row) => row.unknown_cost).toLocaleString("en"),
};
const BY_DAY = { Day: (row) => row.day, Model: (row) => row.model };
const BY_TENANT = { Tenant: (row) => link({ tenant: row.tenant || NO_TENANT }, "", row.tenant || NO_TENANT) };

const showFilters = keepInAddress(byId("spend-filter"));

// A cost that leaves out unpriced calls is marked as a lower bound.
function costOf(rows) {
  const unpriced = added(rows, (row) => row.unknown_cost);
  if (unpriced && unpriced === added(rows, (row) => row.calls)) return "unknown";
  return `${unpriced ? "≥ " : ""}${dollars(added(rows, (row) => row.cost))}`;
}

export async function loadSpending(place) {
  showFilters(place);
  const tenant = place.tenant?.trim();
  const whose = tenant === NO_TENANT ? { noTenant: true } : { tenant };
  const { days, tenants } = await get("dashboard/spend", { days: DAYS, ...whose });
  const title = tenant ? `${tenant} by day and model` : "By day and model";
  const tables = [table(`${title}, last ${DAYS} days (UTC)`, BY_DAY, days.toReversed())];
  const hasTenants = tenants.some((row) => row.tenant);
  if (hasTenants && !tenant) {
    const today = await get("dashboard/spend", { days: 1 });
    // Only the tenants that spent most have a row, but the totals are everyone's.
    tables.unshift(
      table("By tenant, today (UTC)", BY_TENANT, today.tenants, today.days),
      table(`By tenant, last ${DAYS} days`, BY_TENANT, tenants, days),
    );
  }
  return () => {
    if (hasTenants || tenant) byId("spend-filter").hidden = false;
    show(tables);
  };
}

// Leaves equal tables alone, which keeps the user's selection.
function show(tables) {
  const shown = byId("spend-tables");
  if (shown.textContent !== tables.map((each) => each.textContent).join("")) shown.replaceChildren(...tables);
}

function table(caption, names, rows, totalled = rows) {
  const line = (tag, labels, figures) =>
    element("tr", "", ...labels.map((label) => element(tag, "", label)), ...figures.map((figure) => element(tag, "number", figure)));
  const figuresOf = (some) => Object.values(FIGURES).map((figure) => figure(some));
  const head = line("th", Object.keys(names), Object.keys(FIGURES));
  const body = rows.map((row) => line("td", Object.values(names).map((name) => name(row)), figuresOf([row])));
  const total = line("th", ["Total"], figuresOf(totalled));
  total.firstChild.colSpan = Object.keys(names).length;
  const parts = [element("thead", "", head), element("tbody", "", ...body), element("tfoot", "", total)];
  return element("table", "", element("caption", "", caption), ...parts);
}
