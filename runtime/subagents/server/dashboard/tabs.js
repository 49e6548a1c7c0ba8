// The views beside the selected run. All but the timeline are read again every few seconds.

import { address, link, urlWith } from "./address.js";
import { loadGroups } from "./groups.js";
import { loadHistory } from "./history.js";
import { showPauses } from "./pauses.js";
import { countQuestions, loadQuestions } from "./questions.js";
import { Refusal } from "./server.js";
import { loadSpending } from "./spending.js";
import { byId, element, write } from "./text.js";
import { showSpend } from "./tiles.js";

const REFRESH_MS = 2000;
// Reads that are slow are made less often, so a large store spends little of its time on them.
const REST_PER_READ = 5;
const LONGEST_REST_MS = 15_000;
// A view's `load` reads what it needs, and gives the function that draws it.
const VIEWS = {
  timeline: { title: "Recent" },
  history: { title: "History", load: loadHistory },
  questions: { title: "Questions", load: loadQuestions },
  groups: { title: "Groups", load: loadGroups },
  spending: { title: "Spend", load: loadSpending },
};
const FRESH_VIEW = { text: null, status: null, reason: null, tenant: null, metadata: null, before: null, group: null, start: null };

let latest = 0;
let nextRefresh = 0;

const viewOf = ({ view, group }) => (Object.hasOwn(VIEWS, view) ? view : group ? "groups" : "timeline");
const opening = (name) => ({ ...FRESH_VIEW, view: name === "timeline" ? null : name });

for (const [name, view] of Object.entries(VIEWS)) {
  view.tab = link(opening(name), "", view.title);
  byId("tabs").append(view.tab);
}
const badge = VIEWS.questions.tab.appendChild(element("b", ""));

export function show(place) {
  for (const [name, { tab }] of Object.entries(VIEWS)) {
    tab.href = urlWith(opening(name));
    tab.ariaCurrent = name === viewOf(place);
    byId(name).hidden = name !== viewOf(place);
  }
  loadView(place);
}

async function loadView(place) {
  const [mine, name] = [++latest, viewOf(place)];
  try {
    const draw = await VIEWS[name].load?.(place);
    if (mine !== latest) return;
    byId(name).classList.remove("refused");
    write(byId("list-problem"), "");
    draw?.();
  } catch (error) {
    if (mine !== latest) return;
    // After a refusal, what is on the page is gone, or belongs to another address.
    const isRefused = error instanceof Refusal && error.status < 500;
    if (isRefused) byId(name).classList.add("refused");
    write(byId("list-problem"), `${isRefused ? "It can't be shown" : "This list is out of date"}: ${error.message}`);
  }
}

export async function keepFresh() {
  if (document.hidden || performance.now() < nextRefresh) return;
  nextRefresh = Infinity;
  const began = performance.now();
  // One at a time, to leave a connection free. Failures are ignored, as the header shows a lost server.
  await countQuestions().then((open) => write(badge, open), () => {});
  await showPauses().catch(() => {});
  await showSpend().catch(() => {});
  await loadView(address());
  const rest = Math.min(LONGEST_REST_MS, REST_PER_READ * (performance.now() - began));
  nextRefresh = performance.now() + Math.max(REFRESH_MS, rest);
}
