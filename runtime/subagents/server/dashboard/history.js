// Searching all stored runs, a page at a time.

import { address, go, link } from "./address.js";
import { detailOf, nameOf } from "./runs.js";
import { get } from "./server.js";
import { byId, date, dollars, dotted, duration, element, showEach, write } from "./text.js";

const PAGE_RUNS = 50;
const TYPING_MS = 200;

const form = byId("search");
let typing = null;

function search() {
  clearTimeout(typing);
  typing = null;
  go({ ...Object.fromEntries(new FormData(form)), before: null }, { replace: true });
}

form.oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(search, TYPING_MS);
};
form.onsubmit = (event) => {
  event.preventDefault();
  search();
};

function turnTo(before) {
  byId("found").scrollTop = 0;
  go({ before });
}

export async function loadHistory(place) {
  if (!typing) for (const field of form.elements) field.value = place[field.name] ?? "";
  const { text, status, reason, before } = place;
  const { runs, next } = await get("search", { text, status, reason, before, limit: PAGE_RUNS });
  return () => {
    showRuns(byId("found"), runs);
    Object.assign(byId("newest"), { disabled: !before, onclick: () => turnTo(null) });
    Object.assign(byId("older"), { disabled: !next, onclick: () => turnTo(next) });
  };
}

export function showRuns(list, runs) {
  showEach(list, runs, (run) => run.run_id, makeItem, fillItem);
}

function makeItem(run) {
  const head = element("span", "line", element("span", "name", nameOf(run)), element("span", "state"));
  return link({ run: run.run_id }, "item", head, element("span", "doing"));
}

function fillItem(item, run) {
  const figures = [run.runtime && duration(run.runtime), run.cost && dollars(run.cost)];
  item.dataset.status = run.status;
  item.ariaCurrent = run.run_id === address().run;
  write(item.querySelector(".state"), run.status);
  write(item.querySelector(".doing"), dotted(date(run.created_at), run.tenant, ...figures, detailOf(run)));
}
