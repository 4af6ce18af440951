// Talking to the daemon. Addresses are relative, so that the page also works behind a proxy's prefix.

const TOKEN_KEY = "sidecar-token";
const LONGEST_TOKEN = 8000; // bytes; the daemon drops a request with a longer header
const REFUSALS = [400, 401, 431]; // a proxy may allow less, and answers 400 or 431
const SILENCE_MS = 15000; // the daemon sends a status every 5 s at the least
const ANSWER_MS = 30000;
const FIRST_PAUSE_MS = 500;
const LONGEST_PAUSE_MS = 5000;

/** A browser may refuse the page any storage. The token then lasts until the page is left. */
function stored(use) {
  try {
    return use();
  } catch {
    return null;
  }
}

let token = stored(() => sessionStorage.getItem(TOKEN_KEY) ?? localStorage.getItem(TOKEN_KEY));

export function hasToken() {
  return Boolean(token);
}

/** Why this text cannot be sent as a token, or null. */
export function tokenProblem(text) {
  if (!text) return "Enter the token.";
  if (/\p{Cc}/u.test(text)) return "A token has no control characters.";
  return new TextEncoder().encode(text).length > LONGEST_TOKEN ? "That is too long to be the token." : null;
}

export function setToken(value, remember = false) {
  token = value;
  stored(() => {
    for (const storage of [sessionStorage, localStorage]) storage.removeItem(TOKEN_KEY);
    if (value) (remember ? localStorage : sessionStorage).setItem(TOKEN_KEY, value);
  });
}

async function ask(path, signal) {
  const bytes = String.fromCharCode(...new TextEncoder().encode(token ?? "")); // a header holds bytes, not text
  const response = await fetch(path, { signal, headers: token ? { Authorization: `Bearer ${bytes}` } : {} });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  throw Object.assign(new Error(answer.error ?? `the daemon answered ${response.status}`), { status: response.status });
}

export async function getJson(path) {
  return (await ask(path, AbortSignal.timeout(ANSWER_MS))).json();
}

/** Reads `/events` with fetch, since EventSource cannot send the token. */
async function readEvents(onStatus) {
  const connection = new AbortController();
  let silence;
  const heard = () => {
    clearTimeout(silence);
    silence = setTimeout(() => connection.abort(), SILENCE_MS);
  };
  try {
    heard();
    const reader = (await ask("events", connection.signal)).body.pipeThrough(new TextDecoderStream()).getReader();
    let pending = "";
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      heard();
      const lines = (pending + chunk.value).split("\n");
      pending = lines.pop();
      const latest = lines.findLast((line) => line.startsWith("data:"));
      if (latest) onStatus(JSON.parse(latest.slice("data:".length)));
    }
  } finally {
    clearTimeout(silence);
    connection.abort();
  }
}

/** Follows the status and reconnects by itself. Returns only when the daemon wants a token, or another one. */
export async function follow(onStatus, onLost) {
  for (let pause = FIRST_PAUSE_MS; ; pause = Math.min(pause * 2, LONGEST_PAUSE_MS)) {
    try {
      await readEvents((status) => {
        pause = FIRST_PAUSE_MS;
        onStatus(status);
      });
      onLost(null);
    } catch (error) {
      if (error.status === 401 || (token && (tokenProblem(token) || REFUSALS.includes(error.status)))) return;
      onLost(error.status ? error.message : null);
    }
    await new Promise((resume) => setTimeout(resume, pause));
  }
}
