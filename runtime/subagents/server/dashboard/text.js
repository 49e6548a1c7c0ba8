// Everything reaches the page through text nodes, so nothing that a child says is ever markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
export const button = (label, onclick, className = "") =>
  Object.assign(element("button", className, label), { type: "button", onclick });

// Gives `parent` one child for each item. A child that stays is not remade or moved, so it keeps
// its focus and whatever was typed in it.
export function showEach(parent, items, keyOf, make, fill = () => {}) {
  const keys = new Set(items.map(keyOf));
  for (const child of [...parent.children]) if (!keys.has(child.dataset.key)) child.remove();
  const kept = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  items.forEach((item, index) => {
    const child = kept.get(keyOf(item)) ?? make(item);
    child.dataset.key = keyOf(item);
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
    fill(child, item, index);
  });
}

// Leaves equal text alone, which keeps the user's selection and saves a layout.
export function write(node, text) {
  if (node.textContent !== String(text)) node.textContent = text;
}

export function duration(seconds) {
  if (seconds < 9.95) return `${Math.max(0, seconds).toFixed(1)}s`;
  const whole = Math.round(seconds);
  const minutes = Math.floor(whole / 60);
  const two = (number) => String(number % 60).padStart(2, "0");
  if (minutes >= 60) return `${Math.floor(minutes / 60)}h${two(minutes)}m`;
  return minutes ? `${minutes}m${two(whole)}s` : `${whole}s`;
}

export function dollars(usd) {
  if (usd > 0 && usd < 0.0001) return "<$0.0001";
  return `$${usd < 1 ? usd.toFixed(4).replace(/00$/, "") : usd.toFixed(2)}`;
}

export const price = (usd) => (usd === null ? "unknown" : dollars(usd));
export const count = new Intl.NumberFormat("en", { notation: "compact" }).format;
export const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");

const DATES = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
export const date = (seconds) => DATES.format(seconds * 1000);
