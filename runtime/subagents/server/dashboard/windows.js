// A browser allows six connections to a server, and a window that streams holds two. So only the
// two windows that were used last stream, which leaves room for every window's other requests.

const STREAMING_WINDOWS = 2;

const channel = new BroadcastChannel("windows");
const id = Math.random();
const usedSince = new Set();

export const mayStream = () => usedSince.size < STREAMING_WINDOWS;

function markUsed() {
  usedSince.clear();
  channel.postMessage({ id, isOpen: true });
}

channel.onmessage = ({ data }) => (data.isOpen ? usedSince.add(data.id) : usedSince.delete(data.id));
for (const name of ["focus", "pageshow", "pointerdown", "keydown"]) addEventListener(name, markUsed);
addEventListener("pagehide", () => channel.postMessage({ id, isOpen: false }));
markUsed();
