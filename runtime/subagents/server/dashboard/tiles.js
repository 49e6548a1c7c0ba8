// The supervisor's load.

import { MOST_LIVE_RUNS, comesAfter, isLive, runs } from "./runs.js";
import { get } from "./server.js";
import { byId, dollars, duration, element, sum, write } from "./text.js";

const TREND_SECONDS = 120;

let samples = [];

export function showLoad(load, now) {
  const all = [...runs.values()];
  const oldest = all.reduce((at, r) => (r.status === "queued" && !comesAfter(r) ? Math.min(at, r.created_at) : at), now);
  // `load.queued` also counts runs that are shown as waiting, so it is used only if the list is cut.
  const isCut = all.filter(isLive).length >= MOST_LIVE_RUNS;
  const queued = Math.max(isCut ? load.queued : 0, all.filter((run) => run.status === "queued").length);
  write(byId("running"), load.running);
  write(byId("slots"), `of ${load.max_concurrent} slots`);
  write(byId("queued"), queued);
  write(byId("oldest"), queued && oldest < now ? `for up to ${duration(now - oldest)}` : "");
  write(byId("pending"), `Uncollected results: ${load.pending_announces}`);
  byId("cooling").replaceChildren(
    ...Object.entries(load.cooling).map(([name, left]) =>
      element("li", "", element("div", "name", name), element("span", "", duration(left))),
    ),
  );
  document.title = load.running ? `(${load.running}) subagents` : "subagents";

  samples = [...samples.filter((sample) => sample.now > now - TREND_SECONDS), { ...load, queued, now }];
  drawTrend("running", load.max_concurrent, now);
  drawTrend("queued", Math.max(1, ...samples.map((sample) => sample.queued)), now);
}

export async function showSpend() {
  const { days } = await get("dashboard/spend", { days: 1 });
  const unpriced = sum(days.map((row) => row.unknown_cost));
  write(byId("spend"), unpriced && unpriced === sum(days.map((row) => row.calls)) ? "unknown" : dollars(sum(days.map((row) => row.cost))));
  write(byId("unpriced"), unpriced ? `and ${unpriced} unpriced ${unpriced === 1 ? "call" : "calls"}` : "");
}

function drawTrend(key, top, now) {
  const span = Math.max(10, now - samples[0].now);
  const x = (sample) => (120 * (1 - (now - sample.now) / span)).toFixed(1);
  const steps = samples.map((sample) => `H${x(sample)}V${(31 - (29 * sample[key]) / top).toFixed(1)}`);
  byId(`${key}-trend`).setAttribute("d", `M-1,31${steps.join("")}H121V31`);
}
