// Shows how a request that changes something stands: pending, done, refused or unknown.

import { Refusal } from "./server.js";
import { byId, write } from "./text.js";

export function notify(notice, text, isProblem = false) {
  write(notice, text);
  notice.classList.toggle("problem", isProblem);
}

export function explain(error) {
  if (error instanceof Refusal && error.status < 500) return `Refused: ${error.message}`;
  return `Not confirmed: ${error.message}. It may still take effect, so check before you repeat it.`;
}

// Disables the buttons in `box` while `request` runs. What `request` gives is shown as a notice.
export async function act(box, request) {
  const [notice, buttons] = [box.querySelector(".notice"), box.querySelectorAll("button")];
  for (const button of buttons) button.disabled = true;
  notify(notice, "Sending…");
  try {
    notify(notice, (await request()) ?? "");
  } catch (error) {
    notify(notice, explain(error), true);
  }
  for (const button of buttons) button.disabled = false;
}

export function confirmKill(kind, name, kill) {
  write(byId("confirm-title"), `Kill this ${kind}?`);
  write(byId("kill-target"), name);
  byId("confirmed").onclick = () => {
    byId("confirm").close();
    kill();
  };
  byId("confirm").showModal();
}

byId("cancel-kill").onclick = () => byId("confirm").close();
