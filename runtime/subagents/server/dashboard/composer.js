// The box that steers a live run, or continues an ended one.

import { explain, notify } from "./actions.js";
import { go } from "./address.js";
import { pathOf, post } from "./server.js";
import { byId, write } from "./text.js";
import { countSteers } from "./transcript.js";

const MODES = {
  Steer: { hint: "Give it a new instruction", send: steer },
  Continue: { hint: "Continue this session with a new message", send: continueSession },
};

const [form, message] = [byId("composer"), byId("message")];
// By run: what has been typed and not yet accepted, and what came of sending it.
const boxes = new Map();
let current = null;

export function openComposer(id) {
  if (!boxes.has(id)) boxes.set(id, { id, text: "", mode: null, offered: null, isSending: false, problem: "" });
  current = boxes.get(id);
  byId("interrupt").checked = false;
  draw();
}

// `mode` is what the run can take now, or null for nothing.
export function offer(mode) {
  if (current.offered === mode) return;
  // A steer that hasn't arrived by the run's end never will.
  if (current.offered === "Steer") current.problem = "";
  current.offered = mode;
  // Text that was typed as a steer must not silently become a message that starts a new run.
  if (!current.text && !current.isSending) current.mode = mode;
  draw();
}

// Clears the warning about a steer whose request got no answer, once the steer shows in the run.
export function confirmSteer() {
  const { unconfirmed, text } = current;
  if (!unconfirmed || countSteers(unconfirmed.text) <= unconfirmed.before) return;
  Object.assign(current, { unconfirmed: null, problem: "" });
  if (text === unconfirmed.text) Object.assign(current, { text: "", mode: current.offered });
  draw();
}

export function quoteInMessage(text) {
  current.text = `You had written this much when you were stopped:\n\n${text}\n\n${current.text}`;
  draw();
  message.focus();
}

function draw() {
  const { text, mode, isSending, problem } = current;
  if (!mode && form.contains(document.activeElement)) byId("runs").focus();
  form.hidden = !mode;
  if (message.value !== text) message.value = text;
  Object.assign(message, { ariaLabel: mode, placeholder: MODES[mode]?.hint ?? "", readOnly: isSending });
  byId("interrupting").hidden = mode !== "Steer";
  write(byId("send"), mode ?? "");
  notify(byId("notice"), isSending ? "Sending…" : problem, !isSending);
}

async function steer(box) {
  const body = { message: box.text, interrupt: byId("interrupt").checked };
  if ((await post(pathOf("runs", box.id, "steer"), body)).steered) box.text = "";
  else box.problem = "Not sent: the run had already ended.";
}

async function continueSession(box) {
  const { run } = await post(pathOf("runs", box.id, "send"), { message: box.text });
  box.text = "";
  if (box === current) go({ run: run.run_id });
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const box = current;
  if (!box.text.trim() || box.isSending) return;
  const sent = { text: box.text, before: countSteers(box.text) };
  Object.assign(box, { isSending: true, problem: "", unconfirmed: null });
  draw();
  try {
    await MODES[box.mode].send(box);
    box.mode = box.offered ?? (box.text ? box.mode : null);
    if (box === current) byId("interrupt").checked = false;
  } catch (error) {
    box.problem = explain(error);
    if (box.mode === "Steer") box.unconfirmed = sent;
  }
  box.isSending = false;
  if (box !== current) return;
  draw();
  confirmSteer();
};

message.oninput = () => {
  Object.assign(current, { text: message.value, problem: "" });
  if (!current.text) current.mode = current.offered;
  draw();
};

message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};
