// Signing in, the connection, the theme and the keyboard.

import * as detail from "./detail.js";
import { apply, isLive, runs, stopClock } from "./runs.js";
import { follow, hasToken, keepToken, takeTokenFromUrl } from "./server.js";
import { byId, write } from "./text.js";
import { showLoad } from "./tiles.js";
import * as timeline from "./timeline.js";

const FEED = "runs?follow=true&recentMinutes=1440&limit=5000";
const BUSY_TICK_MS = 100;

const list = byId("runs");
const main = document.querySelector("main");
const root = document.documentElement;
let connection = new AbortController();

function connect() {
  connection.abort();
  detail.unwatch();
  // A browser allows six connections to a server, and each tab that is looking takes two.
  if (document.hidden) return;
  if (!hasToken()) return askForToken("");
  connection = new AbortController();
  let fresh;
  follow(FEED, connection.signal, {
    open: () => (fresh = true),
    runs(update) {
      if (fresh) runs.clear();
      apply(update);
      showLoad(update.load, update.now);
      showConnection("Live");
      if (main.hidden) enter();
      if (fresh || update.runs.length || update.gone.length) timeline.refresh();
      else timeline.redraw();
      fresh = false;
    },
    lost() {
      stopClock();
      showConnection("Reconnecting");
    },
  }).catch((refusal) => askForToken(`Refused: ${refusal.message}`));
  detail.watch();
}

function enter() {
  [main.hidden, byId("sign-in").hidden] = [false, true];
  list.focus();
}

function askForToken(why) {
  [main.hidden, byId("sign-in").hidden] = [true, false];
  showConnection("Signed out");
  write(byId("refused"), why);
  byId("token").focus();
}

function showConnection(state) {
  write(byId("connection"), state);
  byId("connection").classList.toggle("live", state === "Live");
  document.body.classList.toggle("offline", state !== "Live");
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  keepToken(byId("token").value);
  byId("token").value = "";
  connect();
};

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const chosen = (root.style.colorScheme || system) === "dark" ? "light" : "dark";
  root.style.colorScheme = chosen === system ? "" : chosen;
  localStorage.setItem("theme", root.style.colorScheme);
}

const showKeys = () => byId("keys").showModal();

function move(by) {
  list.focus();
  timeline.moveSelection(by);
}

const LIST_KEYS = {
  ArrowDown: () => move(1),
  ArrowUp: () => move(-1),
  PageDown: () => move(timeline.pageRows()),
  PageUp: () => move(-timeline.pageRows()),
  Home: () => move(-Infinity),
  End: () => move(Infinity),
  Enter() {
    move(0);
    byId("transcript").focus();
  },
};
const FILTER_KEYS = { ArrowDown: () => move(0), Enter: () => move(0) };
const PAGE_KEYS = {
  j: () => move(1),
  k: () => move(-1),
  s: () => byId("message").focus(),
  x: detail.askToKill,
  t: switchTheme,
  "/": () => byId("filter").select(),
  "?": showKeys,
  ...Object.fromEntries([1, 2, 3, 4, 5].map((n) => [n, () => timeline.chooseView(n - 1)])),
};

function actionFor({ key, target }) {
  if (key === "Escape") return () => list.focus();
  if (target === byId("filter")) return FILTER_KEYS[key];
  if (target.matches("textarea, select")) return undefined;
  return PAGE_KEYS[key] ?? (target === list || target === document.body ? LIST_KEYS[key] : undefined);
}

document.onkeydown = (event) => {
  const modified = event.ctrlKey || event.metaKey || event.altKey || event.isComposing;
  if (modified || main.hidden || document.querySelector("dialog[open]")) return;
  const action = actionFor(event);
  if (!action) return;
  event.preventDefault();
  action();
};

byId("theme").onclick = switchTheme;
byId("help").onclick = showKeys;
byId("close-keys").onclick = () => byId("keys").close();
list.addEventListener("chosen", (event) => detail.select(event.detail));
document.onvisibilitychange = connect;
window.onhashchange = start;

setInterval(() => {
  detail.showFacts();
  if ([...runs.values()].some(isLive)) timeline.redraw();
}, BUSY_TICK_MS);

function start() {
  takeTokenFromUrl();
  connect();
}

root.style.colorScheme = localStorage.getItem("theme") ?? "";
start();
