// Everything reaches the page through text nodes, so nothing that a child says is ever markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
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

export const dollars = (usd) => `$${usd.toFixed(usd > 0 && usd < 0.01 ? 4 : 2)}`;
export const count = new Intl.NumberFormat("en", { notation: "compact" }).format;
