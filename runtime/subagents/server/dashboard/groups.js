// Groups with their progress, and one group's members.

import { act, confirmKill } from "./actions.js";
import { go, link } from "./address.js";
import { showRuns } from "./history.js";
import { isLive } from "./runs.js";
import { get, pathOf, post } from "./server.js";
import { button, byId, date, dotted, fromTemplate, price, showEach, write } from "./text.js";

const PAGE_MEMBERS = 50;
// In the order of the progress bar's parts.
const COUNTS = ["succeeded", "failed", "killed", "running", "queued"];

const nameOf = (group) => group.label ?? `Group ${group.group_id.slice(0, 8)}`;

byId("all-groups").onclick = () => go({ group: null, start: null });

export async function loadGroups(place) {
  if (!place.group) {
    const { groups } = await get("groups");
    return () => showGroups(groups, false);
  }
  const start = Number(place.start) || 0;
  const { group } = await get(`groups/${encodeURIComponent(place.group)}`);
  const { runs } = await get(pathOf("groups", place.group, "members"), { start, limit: PAGE_MEMBERS });
  return () => {
    showGroups([group], true);
    showRuns(byId("members"), runs);
    offerPage(byId("earlier-members"), start > 0, Math.max(0, start - PAGE_MEMBERS));
    offerPage(byId("later-members"), start + PAGE_MEMBERS < group.total, start + PAGE_MEMBERS);
  };
}

function offerPage(control, exists, start) {
  control.disabled = !exists;
  control.onclick = () => {
    byId("members").scrollTop = 0;
    go({ start });
  };
}

function showGroups(groups, withMembers) {
  byId("members").hidden = byId("member-pager").hidden = !withMembers;
  showEach(byId("group-list"), groups, (group) => group.group_id, makeCard, fillCard);
}

function makeCard(group) {
  const [card, id] = [fromTemplate("group"), group.group_id];
  const kill = () => act(card, async () => void (await post(pathOf("groups", id, "kill"))));
  const retry = () =>
    act(card, async () => {
      const started = await post(pathOf("groups", id, "retry"));
      go({ group: started.group.group_id, start: null });
    });
  card.querySelector(".label").append(link({ group: id, start: null }, "", nameOf(group)));
  card.querySelector(".actions").append(
    button("Kill", () => confirmKill("group", nameOf(group), kill), "danger"),
    button("", retry, "retry"),
    button("Results", () => go({ run: id }), "results"),
  );
  return card;
}

function fillCard(card, group) {
  const part = (name) => card.querySelector(`.${name}`);
  const unsuccessful = group.failed + group.killed;
  const counts = COUNTS.map((name) => group[name] && `${group[name]} ${name}`);
  card.dataset.status = group.status;
  write(part("state"), group.status);
  write(part("counts"), dotted(`${group.succeeded + unsuccessful} of ${group.total} ended`, ...counts));
  write(part("about"), dotted(date(group.created_at), group.tenant, `cost ${price(group.cost)}`));
  write(part("retry"), `Retry ${unsuccessful}`);
  COUNTS.forEach((name, index) => (part("progress").children[index].style.flex = group[name]));
  part("danger").hidden = !isLive(group);
  part("retry").hidden = isLive(group) || !unsuccessful;
  part("results").hidden = isLive(group);
}
