// The list of runs, newest first. Only the rows in view exist, so its length costs nothing.

import { endOf, isLive, isWorking, nameOf, now, runs, runtimeOf } from "./runs.js";
import { byId, dollars, duration, element, write } from "./text.js";

const ROW_PX = 42;
const SPARE_ROWS = 4;
const TICK_PX = 60;
const TICK_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400];
const VIEWS = {
  All: () => true,
  Running: isWorking,
  Queued: (run) => run.status === "queued",
  Done: (run) => run.status === "success",
  Failed: (run) => !isLive(run) && run.status !== "success",
};

const list = byId("runs");
const rows = new Map();
let view = "All";
let shown = [];
let selected = null;
let drawing = false;

const buttons = Object.keys(VIEWS).map((name) => {
  const button = element("button", "", name, element("b", ""));
  button.onclick = () => {
    view = name;
    refilter();
  };
  return button;
});
byId("views").append(...buttons);
byId("filter").oninput = refilter;
byId("span").onchange = list.onscroll = redraw;
new ResizeObserver(redraw).observe(list);

export const chooseView = (index) => buttons[index].click();
export const pageRows = () => Math.max(1, Math.floor(list.clientHeight / ROW_PX) - 1);

export function refresh() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matching = [...runs.values()].filter((run) => words.every((word) => matches(run, word)));
  const anchor = list.scrollTop > 0 ? Math.floor(list.scrollTop / ROW_PX) : -1;
  const anchorId = shown[anchor]?.run_id;
  shown = matching.filter(VIEWS[view]).sort((a, b) => b.created_at - a.created_at);
  byId("rows").style.height = `${shown.length * ROW_PX}px`;
  // New runs arrive at the top, and must not push away what is being read.
  const moved = indexOf(anchorId);
  if (moved >= 0 && moved !== anchor) list.scrollTop += (moved - anchor) * ROW_PX;

  Object.entries(VIEWS).forEach(([name, belongs], index) => {
    buttons[index].ariaPressed = name === view;
    write(buttons[index].lastChild, matching.filter(belongs).length);
  });
  const blank = runs.size ? "No run matches." : 'No runs yet. Try: subagents spawn "your task"';
  write(byId("no-runs"), shown.length ? "" : blank);
  redraw();
}

export function moveSelection(by) {
  const from = indexOf(selected);
  const index = Math.max(0, Math.min(shown.length - 1, from + by));
  if (!shown.length) return;
  const top = index * ROW_PX;
  list.scrollTop = Math.min(top, Math.max(list.scrollTop, top + ROW_PX - list.clientHeight));
  select(shown[index].run_id);
}

function select(id) {
  selected = id;
  list.dispatchEvent(new CustomEvent("chosen", { detail: id }));
  redraw();
}

function refilter() {
  list.scrollTop = 0;
  refresh();
}

const indexOf = (id) => shown.findIndex((run) => run.run_id === id);

function matches(run, word) {
  const fields = [run.label, run.task, run.run_id, run.model, run.requester, run.status];
  return fields.some((field) => field?.toLowerCase().includes(word));
}

export function redraw() {
  if (drawing) return;
  drawing = true;
  requestAnimationFrame(() => {
    drawing = false;
    draw();
  });
}

function draw() {
  const top = Math.floor(list.scrollTop / ROW_PX);
  const bottom = Math.ceil((list.scrollTop + list.clientHeight) / ROW_PX);
  const scale = drawAxis(shown.slice(top, bottom));
  const first = Math.max(0, top - SPARE_ROWS);
  const near = shown.slice(first, bottom + SPARE_ROWS);
  const wanted = new Set(near.map((run) => run.run_id));
  for (const [id, row] of rows) {
    if (!wanted.has(id)) {
      row.remove();
      rows.delete(id);
    }
  }
  let next = byId("rows").firstChild;
  near.forEach((run, offset) => {
    const row = rows.get(run.run_id) ?? makeRow(run);
    if (row === next) next = next.nextSibling;
    else byId("rows").insertBefore(row, next);
    fillRow(row, run, first + offset, scale);
  });
  if (wanted.has(selected)) list.setAttribute("aria-activedescendant", `run-${selected}`);
  else list.removeAttribute("aria-activedescendant");
}

// Returns the function from a time to its place on a track, in percent.
function drawAxis(inView) {
  const axis = byId("axis");
  const fixed = Number(byId("span").value);
  const end = fixed || !inView.length ? now() : Math.max(...inView.map(endOf));
  const needed = fixed || Math.max(5, ...inView.map((run) => end - run.created_at));
  const room = Math.max(1, axis.clientWidth / TICK_PX);
  const step = TICK_SECONDS.find((seconds) => needed / seconds <= room) ?? needed;
  // A whole number of steps, so that the grid stays still while time passes.
  const steps = Math.ceil(needed / step);
  const span = steps * step;
  if (axis.children.length !== steps) {
    axis.replaceChildren(...Array.from({ length: steps }, () => element("span", "")));
    list.style.setProperty("--tick", `${100 / steps}%`);
  }
  [...axis.children].forEach((tick, index) => {
    const ago = Math.round(now() - end + index * step);
    write(tick, ago ? `−${duration(ago).replace(/\.0|00[sm]$/, "")}` : "now");
  });
  return (time) => Math.max(-5, Math.min(105, 100 * (1 - (end - time) / span)));
}

function makeRow(run) {
  const row = byId("row").content.firstElementChild.cloneNode(true);
  row.id = `run-${run.run_id}`;
  row.onclick = () => select(run.run_id);
  rows.set(run.run_id, row);
  return row;
}

function fillRow(row, run, index, scale) {
  const part = (name) => row.querySelector(`.${name}`);
  const [end, runtime] = [endOf(run), runtimeOf(run)];
  row.style.top = `${index * ROW_PX}px`;
  row.dataset.status = run.status;
  row.ariaSelected = run.run_id === selected;
  row.ariaPosInSet = index + 1;
  row.ariaSetSize = shown.length;
  write(part("name"), nameOf(run));
  write(part("doing"), run.detail ?? [run.model, run.tool].filter(Boolean).join(" · "));
  write(part("state"), run.status);
  write(part("time"), run.status === "queued" ? "" : duration(runtime));
  write(part("cost"), run.cost ? dollars(run.cost) : "");
  place(part("wait"), scale(run.created_at), scale(end - runtime));
  place(part("work"), scale(end - runtime), scale(end));
}

function place(bar, from, to) {
  bar.style.right = `${100 - to}%`;
  bar.style.width = `${Math.max(0, to - from)}%`;
}
