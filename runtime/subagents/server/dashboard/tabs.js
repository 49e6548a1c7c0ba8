// The views beside the selected run. All but the timeline are read again every few seconds.

import { address, link } from "./address.js";
import { loadGroups } from "./groups.js";
import { loadHistory } from "./history.js";
import { loadQuestions } from "./questions.js";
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
  questions: { title: "Questions" },
  groups: { title: "Groups", load: loadGroups },
  spending: { title: "Spend", load: loadSpending },
};
const FRESH_VIEW = { text: null, status: null, reason: null, before: null, group: null, start: null };

let latest = 0;
let nextRefresh = 0;

const viewOf = ({ view }) => (Object.hasOwn(VIEWS, view) ? view : "timeline");

for (const [name, view] of Object.entries(VIEWS)) {
  view.tab = link({ ...FRESH_VIEW, view: name === "timeline" ? null : name }, "", view.title);
  byId("tabs").append(view.tab);
}
const badge = VIEWS.questions.tab.appendChild(element("b", ""));

export function show(place) {
  for (const [name, { tab }] of Object.entries(VIEWS)) {
    tab.ariaCurrent = name === viewOf(place);
    byId(name).hidden = name !== viewOf(place);
  }
  loadView(place);
}

async function loadView(place) {
  const mine = ++latest;
  try {
    const draw = await VIEWS[viewOf(place)].load?.(place);
    if (mine !== latest) return;
    draw?.();
    write(byId("list-problem"), "");
  } catch (error) {
    if (mine === latest) write(byId("list-problem"), `This list is out of date: ${error.message}`);
  }
}

export async function keepFresh() {
  if (document.hidden || performance.now() < nextRefresh) return;
  nextRefresh = Infinity;
  const began = performance.now();
  // One at a time, to leave a connection free. The header tells of a server that doesn't answer.
  await loadQuestions().then((open) => write(badge, open), () => {});
  await showSpend().catch(() => {});
  await loadView(address());
  const rest = Math.min(LONGEST_REST_MS, REST_PER_READ * (performance.now() - began));
  nextRefresh = performance.now() + Math.max(REFRESH_MS, rest);
}
