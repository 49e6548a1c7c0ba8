// The runs that the server has told us of, and its clock, which may differ from the browser's.

export const runs = new Map();
export const RUN_IDS = /([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})/g;

let skew = 0;
let stoppedAt = null;

export const now = () => stoppedAt ?? performance.now() / 1000 + skew;
export const isLive = (run) => ["queued", "running", "waiting"].includes(run.status);
export const isGroup = (run) => run.session_key.includes(":group:");
export const nameOf = (run) => run.label || (isGroup(run) ? "Group: " : "") + (run.task || run.run_id.slice(0, 8));
export const nameFor = (id) => (runs.has(id) ? nameOf(runs.get(id)) : id.slice(0, 8));
export const comesAfter = (run) => Boolean(run.detail?.startsWith("after "));
export const detailOf = (run) => (comesAfter(run) ? run.detail.replace(RUN_IDS, nameFor) : run.detail);
export const endOf = (run) => (isLive(run) ? now() : run.last_activity);
export const runtimeOf = (run) => run.runtime + (run.status === "running" ? now() - run.seenAt : 0);

export function apply(update) {
  skew = update.now - performance.now() / 1000;
  stoppedAt = null;
  for (const id of update.gone) runs.delete(id);
  for (const run of update.runs) runs.set(run.run_id, { ...run, seenAt: update.now });
}

export function stopClock() {
  stoppedAt = now();
}
