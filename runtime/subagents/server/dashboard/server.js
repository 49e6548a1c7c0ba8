// The token comes in the URL's fragment, which no request or referrer carries, and leaves only in
// a header. EventSource can't send one, so streams are read with fetch.

const RETRY_MS = 1000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => Boolean(sessionStorage.getItem("token"));
export const keepToken = (token) => sessionStorage.setItem("token", token.trim());

export function takeTokenFromUrl() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token === null) return;
  keepToken(token.replace(/[^!-~]/g, ""));
  history.replaceState(null, "", location.pathname);
}

async function request(path, options) {
  const headers = { authorization: `Bearer ${sessionStorage.getItem("token")}` };
  const response = await fetch(path, { headers, ...options });
  if (response.ok) return response;
  throw new Refusal(response.status, (await response.json()).error.message);
}

export async function post(path, body = {}) {
  return (await request(path, { method: "POST", body: JSON.stringify(body) })).json();
}

// Calls `on[name](data)` for each event, until `signal` aborts. Each connection begins with
// `on.open()` and the whole state again. Rejects if the server refuses.
export async function follow(path, signal, on) {
  while (!signal.aborted) {
    let response;
    try {
      response = await request(path, { signal });
    } catch (error) {
      if (error instanceof Refusal && error.status < 500) throw error;
    }
    if (response && !signal.aborted) {
      on.open();
      for await (const [name, data] of events(response)) {
        if (!signal.aborted) on[name](data);
      }
    }
    if (signal.aborted) return;
    on.lost?.();
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let name;
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("event: ")) name = line.slice("event: ".length);
      if (line.startsWith("data: ")) yield [name, JSON.parse(line.slice("data: ".length))];
    }
  }
}
