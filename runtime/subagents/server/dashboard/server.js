// Requests. The token leaves the page only in a header.

const PATIENCE_MS = 10_000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// Each tab keeps its own token. They share a mark of the last sign-out, so that a tab which was
// asleep signs out when it wakes.
const lastSignOut = () => localStorage.getItem("last sign-out") ?? "";

export const hasToken = () => Boolean(sessionStorage.getItem("token"));
export const whySignedOut = () => sessionStorage.getItem("why") ?? "";

export function keepToken(token) {
  sessionStorage.setItem("token", token.replace(/[^!-~]/g, ""));
  sessionStorage.setItem("signed in after", lastSignOut());
}

// Reloading is the one sure way to leave nothing of any run in the page.
export function signOut(why = "") {
  if (!hasToken()) return;
  sessionStorage.clear();
  sessionStorage.setItem("why", why);
  location.reload();
}

export function signOutEverywhere() {
  localStorage.setItem("last sign-out", Math.random());
  signOut();
}

export function followSignOut() {
  if ((sessionStorage.getItem("signed in after") ?? "") !== lastSignOut()) signOut();
}

export async function request(path, options) {
  const headers = { authorization: `Bearer ${sessionStorage.getItem("token")}` };
  const response = await fetch(path, { ...options, headers: { ...headers, ...options?.headers } });
  if (response.ok) return response;
  // A proxy's refusal isn't ours, and may not be JSON.
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `the server answered with status ${response.status}`;
  if (response.status === 401) signOut(`Refused: ${message}`);
  throw new Refusal(response.status, message);
}

async function call(path, options) {
  try {
    return await (await request(path, { signal: AbortSignal.timeout(PATIENCE_MS), ...options })).json();
  } catch (error) {
    throw error instanceof Refusal ? error : new Error("the server didn't answer");
  }
}

export function get(path, query = {}) {
  return call(`${path}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`);
}

export const post = (path, body = {}) => call(path, { method: "POST", body: JSON.stringify(body) });
export const pathOf = (kind, id, action) => `${kind}/${encodeURIComponent(id)}/${action}`;
