// Keeps the transcript at its end, or at the start of its outcome, until the reader scrolls away.

import { byId } from "./text.js";

const NEAR_PX = 24;

const log = byId("transcript");
let isFollowing = true;
let placedAt = 0;

function target() {
  const end = log.scrollHeight - log.clientHeight;
  return byId("outcome").hidden ? end : Math.min(end, byId("outcome").offsetTop);
}

function place() {
  if (!isFollowing) return;
  log.scrollTop = target();
  placedAt = log.scrollTop;
}

export function followAgain() {
  isFollowing = true;
  place();
}

log.onscroll = () => {
  if (isFollowing && log.scrollTop === placedAt) return;
  isFollowing = Math.abs(log.scrollTop - target()) < NEAR_PX;
};
// Whoever opens a tool call wants to read it where it is.
log.addEventListener("click", ({ target }) => target.closest("summary") && (isFollowing = false));

const sizes = new ResizeObserver(place);
for (const id of ["transcript", "story", "outcome"]) sizes.observe(byId(id));
