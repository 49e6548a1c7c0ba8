// A call's arguments, which the server has laid out as fields: real lines, or a diff.

import { clipped } from "./prose.js";
import { element } from "./text.js";

// Characters that hide, move or reorder text, and spaces that a shell doesn't take for one.
const HIDDEN = /((?![\n\t ])[\p{C}\p{Z}\p{DI}\u2800])/u;
// Prose needs joiners and odd spaces, so there only those that reorder it are spelled out.
export const REORDERING = /([\u202a-\u202e\u2066-\u2069])/u;
const CHANGES = { "-": "del", "+": "ins" };

// What is approved must be what is seen, so each hidden character is spelled out, and marked.
export function spelledOut(text, hidden = HIDDEN) {
  const parts = new DocumentFragment();
  text.split(hidden).forEach((part, n) => {
    parts.append(n % 2 ? element("mark", "", `\\u{${part.codePointAt(0).toString(16)}}`) : part);
  });
  return parts;
}

export function argumentList(fields, folder) {
  const list = element("dl", "arguments");
  if (folder) list.append(element("p", "small", "In ", element("code", "", spelledOut(folder))));
  for (const { name, text, is_diff: isDiff } of fields) {
    const value = clipped("pre", text, isDiff ? diffLines : text.includes("\n") ? plainLines : spelledOut);
    list.append(element("div", "", element("dt", "", spelledOut(name)), element("dd", "", value)));
  }
  return list;
}

// Each line is a block with its number or sign in the margin, so a wrapped line can't look like two.
function lines(text, tagOf) {
  const blocks = new DocumentFragment();
  for (const line of text.split(/(?<=\n)/)) blocks.append(element(tagOf(line), "code-line", spelledOut(line)));
  return blocks;
}

const plainLines = (text) => lines(text, () => "span");
const diffLines = (text) => lines(text, (line) => CHANGES[line[0]] ?? "span");
