// A group's results: each member's whole result in task order, and the table to download.

import { notify } from "./actions.js";
import { link } from "./address.js";
import { clipped } from "./prose.js";
import { get, pathOf, request } from "./server.js";
import { button, element } from "./text.js";

const KEPT_MS = 60_000;

// A plain link couldn't carry the token.
export async function download(id, format) {
  const response = await request(`${pathOf("groups", id, "results")}?format=${format}`);
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: `results-${id.slice(0, 8)}.${format}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEPT_MS);
}

// The group's own result is a digest for its parent model, which cuts the long ones.
export function resultsOf(id) {
  const [list, notice] = [element("div", ""), element("p", "notice")];
  let cursor = [];
  const more = button("Show more", async () => {
    more.disabled = true;
    try {
      const { page } = await get(`dashboard/${pathOf("groups", id, "results")}`, { cursor: cursor.join(".") });
      const { group } = await get(`groups/${page.original_id}`);
      list.append(...page.rows.map((row, index) => makeResult(row, list.children.length + index + 1)));
      cursor = page.cursor;
      more.hidden = !page.rows.length || list.children.length >= group.total;
      notify(notice, group.retried_by ? "Each task is shown at its latest try, over all the group's retries." : "");
    } catch (error) {
      notify(notice, `They can't be shown: ${error.message}`, true);
    }
    more.disabled = false;
  });
  more.click();
  return element("div", "member-results", notice, list, more);
}

function makeResult({ run_id, task, status, error, outcome }, number) {
  const name = link({ run: run_id }, "name", outcome?.label ?? task);
  const head = element("div", "line", element("span", "ordinal", number), name, element("span", "state", status));
  const result = element("article", "", head);
  result.dataset.status = status;
  if (error) result.append(element("p", "why", error));
  if (outcome?.result) result.append(clipped(outcome.output === null ? "div" : "pre", outcome.result));
  return result;
}
