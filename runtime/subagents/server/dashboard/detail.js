// The selected run: its facts, its transcript, and steer and kill.

import { isLive, nameOf, now, runs, runtimeOf } from "./runs.js";
import { follow, post } from "./server.js";
import { byId, count, dollars, duration, element, write } from "./text.js";
import * as transcript from "./transcript.js";

// Holding an arrow key down shouldn't open a stream for every row that it passes.
const SETTLE_MS = 60;
const FACTS = {
  Model: (run) => run.model ?? "none",
  Time: (run) => duration(runtimeOf(run)),
  Tokens: ({ usage }) => (usage ? `${count(usage.input)} in, ${count(usage.output)} out` : "unknown"),
  Cost: (run) => (run.cost === null ? "unknown" : dollars(run.cost)),
  Requester: (run) => run.requester,
};

const message = byId("message");
const unsent = new Map();
let run = null;
let watching = new AbortController();

const cells = Object.entries(FACTS).map(([name, value]) => {
  const cell = element("dd", "");
  byId("facts").append(element("div", "", element("dt", "", name), cell));
  return [cell, value];
});

export function select(id) {
  if (id === run?.run_id) return;
  if (run) unsent.set(run.run_id, message.value);
  run = runs.get(id);
  message.value = unsent.get(id) ?? "";
  byId("selected").hidden = false;
  byId("nothing-selected").hidden = true;
  notify("");
  transcript.clear();
  showFacts();
  watch();
}

export const unwatch = () => watching.abort();

export function watch() {
  unwatch();
  if (!run) return;
  const { signal } = (watching = new AbortController());
  const path = `runs/${run.run_id}/transcript?follow=true`;
  const handlers = {
    open: transcript.clear,
    message: transcript.addMessage,
    text: (piece) => transcript.addText(piece, run.model),
    discard: transcript.discardDraft,
    run(info) {
      run = { ...info, seenAt: now() };
      showFacts();
      if (isLive(run)) return;
      byId("transcript").querySelector(".draft")?.classList.remove("draft");
      unwatch();
    },
  };
  setTimeout(() => follow(path, signal, handlers).catch(complain), SETTLE_MS);
}

export function showFacts() {
  if (!run) return;
  byId("selected").dataset.status = run.status;
  write(byId("name"), nameOf(run));
  write(byId("state"), run.status);
  write(byId("run-id"), run.run_id.slice(0, 8));
  write(byId("why"), run.detail ?? "");
  for (const [cell, value] of cells) write(cell, value(run));
  for (const control of [byId("steer"), byId("kill")]) {
    // Whatever is being typed stays, so that its next letters aren't taken for shortcuts.
    const typing = control.contains(message) && document.activeElement === message;
    if (!isLive(run) && !typing && control.contains(document.activeElement)) byId("runs").focus();
    control.hidden = !isLive(run) && !typing;
  }
}

function notify(text, isProblem = false) {
  write(byId("notice"), text);
  byId("notice").classList.toggle("problem", isProblem);
}

const complain = (error) => notify(error.message, true);

message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("steer").requestSubmit();
};

byId("steer").onsubmit = async (event) => {
  event.preventDefault();
  const [{ run_id: id }, text, interrupt] = [run, message.value, byId("interrupt").checked];
  if (!text.trim()) return;
  message.value = "";
  try {
    const { steered } = await post(`runs/${id}/steer`, { message: text, interrupt });
    if (!steered) throw new Error("the run had already ended.");
    if (id === run.run_id) notify(interrupt ? "Sent." : "Sent. It is read after the current step.");
  } catch (error) {
    if (id === run.run_id) message.value = text + message.value;
    else unsent.set(id, text);
    notify(`Not sent: ${error.message}`, true);
  }
};

export function askToKill() {
  if (!run || !isLive(run)) return;
  write(byId("doomed"), nameOf(run));
  byId("confirm").showModal();
}

byId("kill").onclick = askToKill;
byId("spare").onclick = () => byId("confirm").close();
byId("confirmed").onclick = async () => {
  byId("confirm").close();
  try {
    const { killed } = await post(`runs/${run.run_id}/kill`);
    notify(killed ? "" : "It had already ended.");
  } catch (error) {
    notify(`Not killed: ${error.message}`, true);
  }
};
