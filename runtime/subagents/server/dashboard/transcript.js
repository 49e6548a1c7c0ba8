// One run's messages, and the reply in flight.

import { byId, element } from "./text.js";

const FIRST_CHARS = 20_000;
const PREVIEW_CHARS = 200;

const log = byId("transcript");
const calls = new Map();
let draft = null;
let pinned = true;
let lastTop = 0;
let scrolling = false;

// Follow the end unless the reader has scrolled up from it.
log.onscroll = () => {
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 24) pinned = true;
  else if (log.scrollTop < lastTop) pinned = false;
  lastTop = log.scrollTop;
};

export function clear() {
  log.replaceChildren();
  calls.clear();
  [draft, pinned, lastTop] = [null, true, 0];
}

export function addMessage(message) {
  if (message.role === "tool") {
    const call = calls.get(message.call_id);
    call.dataset.status = message.is_error ? "failure" : "success";
    if (message.is_error) call.querySelector("b").append(" failed");
    call.append(clipped("pre", message.text));
  } else if (message.role === "user") {
    const speaker = message.steer ? "Steer" : log.firstChild ? "Message" : "Task";
    log.append(turn(message.steer ? "user steer" : "user", speaker, message.text));
  } else {
    discardDraft();
    const made = turn("assistant", message.model, message.text ?? "");
    made.append(...(message.calls ?? []).map(toolCall));
    log.append(made);
  }
  followEnd();
}

export function addText({ text, whole }, model) {
  draft ??= log.appendChild(turn(whole ? "draft" : "draft midway", model, ""));
  draft.lastChild.append(text);
  followEnd();
}

export function discardDraft() {
  draft?.remove();
  draft = null;
}

function turn(className, speaker, text) {
  return element("div", className, element("div", "speaker", speaker), clipped("div", text));
}

function toolCall({ id, name, arguments: given }) {
  const summary = element("summary", "", element("b", "", name), given.slice(0, PREVIEW_CHARS));
  const call = element("details", "", summary, clipped("pre", given));
  call.dataset.status = "running";
  calls.set(id, call);
  return call;
}

// Laying out megabytes of text would freeze the page, so the rest waits until it is asked for.
function clipped(tag, text) {
  const words = element(tag, "words", text.slice(0, FIRST_CHARS));
  if (text.length > FIRST_CHARS) {
    const more = element("button", "", `Show all ${text.length.toLocaleString("en")} characters`);
    more.onclick = () => {
      words.replaceChildren(text);
      log.focus();
    };
    words.append("\n", more);
  }
  return words;
}

function followEnd() {
  if (scrolling) return;
  scrolling = true;
  requestAnimationFrame(() => {
    scrolling = false;
    if (pinned) log.scrollTop = log.scrollHeight;
  });
}
