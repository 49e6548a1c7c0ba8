// What the page shows is in its URL's fragment, so it can be reloaded, shared and gone back to.

import { element } from "./text.js";

const listeners = [];

export const address = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
export const onAddress = (listener) => listeners.push(listener);
export const announceAddress = () => listeners.forEach((listener) => listener(address()));

// The token is always left out. A sign-in link has it in the address until the page takes it.
export function urlWith(changes) {
  const ofAnotherRun = "run" in changes && { call: null };
  const parts = Object.entries({ ...address(), ...ofAnotherRun, ...changes, token: null }).filter(([, value]) => value);
  return parts.length ? `#${new URLSearchParams(parts)}` : location.pathname;
}

export function go(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", urlWith(changes));
  announceAddress();
}

export function link(changes, className, ...children) {
  const made = element("a", className, ...children);
  made.href = urlWith(changes);
  made.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes);
  };
  return made;
}

window.onhashchange = announceAddress;
